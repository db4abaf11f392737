"""The engine releases that a plan may be made for."""

import os
from dataclasses import replace

from sparkserve.core.checkpoint import WeightFormat
from sparkserve.core.engine import Engine
from sparkserve.core.errors import InputError
from sparkserve.core.machine import Machine
from sparkserve.core.options import Options
from sparkserve.core.release import Install, Release, label_build, parse_version
from sparkserve.engines import registry
from sparkserve.engines.installed import find, images, releases

Choice = tuple[Engine, Release]


def list_candidates(options: Options, weight_format: WeightFormat) -> list[Engine]:
    """List the engine that the options name, or else those that load a format."""
    if options.engine:
        return [registry.find_engine(options.engine)]
    return [engine for engine in registry.load_engines().values() if engine.weight_format == weight_format]


def require_format(engine: Engine, weight_format: WeightFormat) -> None:
    """Refuse an engine that the user chose, if it is for another format of checkpoint."""
    if engine.weight_format != weight_format:
        loaders = " or ".join(e.title for e in registry.list_production_engines() if e.weight_format == weight_format)
        message = f"This checkpoint is in the {weight_format} format, and {engine.title} is for {engine.weight_format}."
        fix = f"Leave out --engine, --engine-path and --image to use {loaders}, or give a {engine.weight_format} build."
        raise InputError(message, fix, code="no-engine")


def list_choices(options: Options, machine: Machine, weight_format: WeightFormat = "safetensors") -> list[Choice]:
    """List the installed engines that suit the machine, the preferred first, or else the one to install."""
    engines = list_candidates(options, weight_format)
    production = [engine for engine in engines if engine.traits.abilities.production]
    real = production or engines
    if options.image:
        return [_find_in_image(real, images.check_name(options.image), options.engine_version, machine)]
    if options.engine_path:
        others = [] if options.engine else [each for each in registry.load_engines().values() if each not in engines]
        return [_find_at_path([*engines, *others], options, machine)]
    if options.engine_version:
        return [(real[0], _find_version(real[0], options.engine_version, machine))]
    demo = [] if machine.gpus else [engine for engine in engines if engine not in production]
    for group in (real, demo):
        found = [(engine, install) for engine in group if (install := next(iter(list_suitable(engine, machine)), None))]
        if found:
            return [(engine, releases.describe_install(engine, install)) for engine, install in found]
    engine = (demo or real)[0]
    return [(engine, _describe_named(engine, releases.choose_default(engine, machine)))]


def find_first_release(engine: Engine, release: Release, architecture: str) -> str | None:
    if architecture in release.table.architectures:
        return None
    later = (version for version in releases.list_versions(engine) if parse_version(version) > release.base)
    return next((v for v in later if architecture in releases.load_table(engine, v).architectures), None)


def is_too_old(engine: Engine, release: Release, architecture: str) -> bool:
    """Return True if the oldest table that is not older than the release lacks the architecture."""
    if architecture in release.table.architectures:
        return False
    version = next((each for each in releases.list_versions(engine) if parse_version(each) >= release.base), None)
    return version is not None and architecture not in releases.load_table(engine, version).architectures


def suits_machine(engine: Engine, install: Install, machine: Machine) -> bool:
    """Return True if plans may use the install. For a profile, it must run on the machine's usual driver."""
    if not engine.traits.abilities.any_device and install.cpu_only == bool(machine.gpus):
        return False
    return not (machine.driver_assumed and releases.find_shortfall(engine, install, machine))


def can_install(engine: Engine, machine: Machine) -> bool:
    """Return True if sparkserve can install a build for the machine. PyPI's builds of a real engine need a GPU."""
    return bool(machine.gpus or engine.traits.abilities.any_device or engine.packaging)


def _describe_named(engine: Engine, version: str) -> Release:
    return releases.describe_version(engine, engine.spell_release(version))


def list_suitable(engine: Engine, machine: Machine) -> list[Install]:
    return [install for install in find.list_installs(engine) if suits_machine(engine, install, machine)]


def _find_version(engine: Engine, version: str, machine: Machine) -> Release:
    for install in list_suitable(engine, machine):
        if parse_version(install.version) == parse_version(version):
            return releases.describe_install(engine, install)
    return _describe_named(engine, version)


def _find_in_image(engines: list[Engine], image: str, version: str | None, machine: Machine) -> Choice:
    if official := images.find_official_engine(image):
        engines = [engine for engine in engines if engine.name == official.name]
    if (tagged := images.read_tagged_version(image)) and version and parse_version(version) != parse_version(tagged):
        raise InputError(f"{image} holds release {tagged}, not {version}.", "Leave out --engine-version.")
    for engine in sorted(engines, key=lambda engine: engine.name not in image):
        if release := images.find_release(engine, image, version and engine.spell_release(version), machine):
            return engine, release
    message = f"The image {image} does not hold the engine that is wanted."
    fix = "Give an image of an engine that loads this model, and an --engine that matches it."
    raise InputError(message, fix, code="no-engine")


def _find_at_path(engines: list[Engine], options: Options, machine: Machine) -> Choice:
    assert options.engine_path
    for engine in engines:
        if install := find.find_at(engine, options.project.folder / os.path.expanduser(options.engine_path)):
            if options.engine_version:  # for a build that misreports itself
                version = engine.spell_release(options.engine_version)
                install = replace(install, version=label_build(version, cpu=install.cpu_only))
            release = releases.describe_install(engine, install)
            stands_in = install.cpu_only and machine.gpus
            return engine, replace(release, packages=engine.usual_packages) if stands_in else release
    raise InputError(
        f"{options.engine_path} holds no working {options.engine or 'engine'}.",
        "Give the engine's executable or its environment's folder. See what is found with: sparkserve engine list",
        code="no-engine",
    )
