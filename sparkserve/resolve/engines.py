"""The engine releases that a plan may be made for."""

import os
from dataclasses import replace

from sparkserve.core.engine import Engine
from sparkserve.core.errors import InputError
from sparkserve.core.machine import Machine
from sparkserve.core.options import Options
from sparkserve.core.release import Install, Release, label_build, parse_version
from sparkserve.engines import registry
from sparkserve.engines.installed import find, images, releases

Choice = tuple[Engine, Release]


def list_choices(options: Options, machine: Machine) -> list[Choice]:
    """List the installed engines that suit the machine, the preferred first, or else the one to install."""
    engines = [registry.find_engine(options.engine)] if options.engine else list(registry.load_engines().values())
    production = [engine for engine in engines if engine.traits.abilities.production]
    real = production or engines
    if options.image:
        return [_find_in_image(real, images.check_name(options.image), options.engine_version, machine)]
    if options.engine_path:
        return [_find_at_path(engines, options, machine)]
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


def _describe_named(engine: Engine, version: str) -> Release:
    return releases.describe_version(engine, version.removeprefix("v"))


def list_suitable(engine: Engine, machine: Machine) -> list[Install]:
    return [install for install in find.list_installs(engine) if suits_machine(engine, install, machine)]


def _find_version(engine: Engine, version: str, machine: Machine) -> Release:
    for install in list_suitable(engine, machine):
        if parse_version(install.version) == parse_version(version):
            return releases.describe_install(engine, install)
    return _describe_named(engine, version)


def _find_in_image(engines: list[Engine], image: str, version: str | None, machine: Machine) -> Choice:
    if tagged := images.read_tagged_version(image):
        engines = [engine for engine in engines if engine.name in image.rpartition("/")[2]]
        if version and parse_version(version) != parse_version(tagged):
            raise InputError(f"{image} holds release {tagged}, not {version}.", "Leave out --engine-version.")
    for engine in sorted(engines, key=lambda engine: engine.name not in image):
        if release := images.find_release(engine, image, version and version.removeprefix("v"), machine):
            return engine, release
    message = f"The image {image} does not hold the engine that is wanted."
    raise InputError(message, "Give an image of vLLM or SGLang, and an --engine that matches it.", code="no-engine")


def _find_at_path(engines: list[Engine], options: Options, machine: Machine) -> Choice:
    assert options.engine_path
    for engine in engines:
        if install := find.find_at(engine, options.project.folder / os.path.expanduser(options.engine_path)):
            if options.engine_version:  # for a build that misreports itself
                install = replace(install, version=label_build(options.engine_version, cpu=install.cpu_only))
            release = releases.describe_install(engine, install)
            stands_in = install.cpu_only and machine.gpus
            return engine, replace(release, packages=engine.usual_packages) if stands_in else release
    raise InputError(
        f"{options.engine_path} holds no working {options.engine or 'engine'}.",
        "Give the engine's executable or its environment's folder. See what is found with: sparkserve engine list",
        code="no-engine",
    )
