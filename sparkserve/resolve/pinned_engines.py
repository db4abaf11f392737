"""Keeps plans on the engine releases that are pinned, whatever else gets installed."""

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from sparkserve.core.checkpoint import WeightFormat
from sparkserve.core.engine import Engine
from sparkserve.core.errors import SparkserveError
from sparkserve.core.finding import Finding
from sparkserve.core.machine import Machine
from sparkserve.core.options import Options
from sparkserve.core.plan import Facts
from sparkserve.core.planned import PlanInputs
from sparkserve.core.project import Project
from sparkserve.core.release import Install
from sparkserve.engines import registry
from sparkserve.engines.installed import find, releases
from sparkserve.resolve import engines, machines
from sparkserve.resolve.engines import Choice
from sparkserve.store import ledger, pins
from sparkserve.store.pins import EnginePin

_PUBLISHED = re.compile(r"\d+(\.\d+)+(rc\d+)?(\.post\d+)?|[a-z][1-9]\d*")  # not a nightly, or a build from source


def list_choices(
    options: Options, machine: Machine, inputs: PlanInputs, weight_format: WeightFormat = "safetensors"
) -> list[Choice]:
    """Return the engine releases that a plan may use: the pinned ones, even where they are not installed."""
    pinned = load_pins(options.project)
    pinned |= {name: replace(pinned.get(name) or EnginePin(v), release=v) for name, v in inputs.releases.items()}
    if names_release(options) or not pinned:
        return engines.list_choices(options, machine, weight_format)

    def choose(engine: Engine) -> Choice | None:
        is_firm = engine.name in inputs.releases or engine.name in pins.load_engines(options.project.lock)
        return _choose_release(engine, pinned[engine.name], machine, is_firm) if engine.name in pinned else None

    candidates = engines.list_candidates(options, weight_format)
    usual = [each for each in candidates if options.engine or each.name in _list_usual(each, pinned)]
    return list(filter(None, map(choose, usual))) or [
        choose(engine) or (engine, release) for engine, release in engines.list_choices(options, machine, weight_format)
    ]


def load_pins(project: Project) -> dict[str, EnginePin]:
    """Return the engines' pins. The lock outranks the remembered ones, also in which engines plans may use."""
    locked = pins.load_engines(project.lock)
    found = pins.load_engines(pins.locate_remembered_engines())
    for name, engine in registry.load_engines().items():
        if name in found and _list_usual(engine, locked):
            found[name] = replace(found[name], on_request=True)
    return found | {
        name: replace(pin, path=found[name].path if name in found else None) for name, pin in locked.items()
    }


def names_release(options: Options) -> bool:
    """Return True if the options choose their own release, so that they ignore any pin."""
    return bool(options.image or options.engine_path or options.engine_version)


def name_release(version: str) -> str:
    """Return a version without its build's label, since another machine needs another build."""
    return version.partition("+")[0]


def find_install(engine: Engine, pin: EnginePin, machine: Machine) -> Install | None:
    def list_installs() -> Iterator[Install | None]:
        yield from find.list_installs(engine)
        yield find.find_at(engine, Path(pin.path), "its pin") if pin.path else None

    same = (each for each in list_installs() if each and name_release(each.version) == pin.release)
    return next((each for each in same if engines.suits_machine(engine, each, machine)), None)


def list_pinned_installs(project: Project) -> list[Install]:
    """Return the installs that pins hold this machine's plans to."""
    pinned, known = load_pins(project), registry.load_engines()
    try:
        machine = machines.describe_machine(Options(project=project))
    except SparkserveError:  # the driver does not answer
        return []
    return [found for name in pinned if name in known and (found := find_install(known[name], pinned[name], machine))]


def find_pinned_release(facts: Facts, options: Options) -> str | None:
    """Return the plan's release, if a pin chose it."""
    pin = None if names_release(options) else load_pins(options.project).get(facts.engine.name)
    return pin.release if pin and pin.release == name_release(facts.release.version) else None


def explain_pin(facts: Facts, options: Options) -> str | None:
    if not find_pinned_release(facts, options):
        return None
    where = "by sparkserve.lock" if facts.engine.name in pins.load_engines(options.project.lock) else "on this machine"
    return f"Pinned {where}; `sparkserve engine upgrade` moves it."


def find_pin_kind(install: Install, project: Project) -> Literal["locked", "remembered"] | None:
    pin = load_pins(project).get(install.engine)
    if not pin or pin.release != name_release(install.version):
        return None
    return "locked" if install.engine in pins.load_engines(project.lock) else "remembered"


def explain_unused(engine: Engine, install: Install, project: Project) -> list[Finding]:
    """Return a note if pins keep plans away from a release that has just been installed."""
    pinned = load_pins(project)
    pin = pinned.get(engine.name)
    if pin and pin.release != name_release(install.version):
        fix = f"To see what would change, and to move them, run: {_spell_move(engine, install.version)}"
        return [Finding("note", "engine-pinned", f"Plans stay on {engine.title} {pin.release}, which is pinned.", fix)]
    usual = _list_usual(engine, pinned)
    if usual and engine.name not in usual:
        fix = f'To use it, add --engine {engine.name}, or engine = "{engine.name}" in sparkserve.toml.'
        return [Finding("note", "engine-pinned", f"Plans stay on {' and '.join(usual)}, as pinned.", fix)]
    return []


def check_pin(facts: Facts, options: Options) -> list[Finding]:
    """Return a finding if the pinned release is not installed here."""
    engine, pin = facts.engine, None if names_release(options) else load_pins(options.project).get(facts.engine.name)
    if not pin or not facts.machine.detected:
        return []
    if pin.release != name_release(facts.release.version):
        if find_install(engine, pin, facts.machine):
            return []  # another release is on trial
        message = f"{engine.title} {pin.release} is pinned, but is not installed here."
        fix = (
            f"This plan is for {facts.release.version}. To pin that, run: {_spell_move(engine, facts.release.version)}"
        )
        return [Finding("warning", "engine-not-pinned", message, fix)]
    if facts.release.install:
        return []
    other = next(iter(engines.list_suitable(engine, facts.machine)), None)
    fix = f"`up` offers to install it, or run: {facts.install_command}"
    fix += f"\nTo move to {other.version}, which is here, run: {_spell_move(engine, other.version)}" if other else ""
    return [Finding("note", "engine-missing", f"{facts.engine_label} is pinned, and is not installed.", fix)]


def remember_releases(machine: Machine) -> None:
    """Keep this user's plans on the engines that they get now."""
    path = pins.locate_remembered_engines()
    if new := _propose_pins(pins.load_engines(path), machine):
        pins.save_engines(path, new, move=False)


def remember_start(facts: Facts, options: Options) -> None:
    lock = options.project.lock
    if facts.machine.detected and not names_release(options) and facts.engine.name not in pins.load_engines(lock):
        remember_releases(facts.machine)
        ledger.note_pin_user(make_key(facts.engine.name), lock)


def install_beside(engine: Engine, version: str | None, machine: Machine, say: Callable[[str], None]) -> Install:
    """Install a release after pinning those that are here, so that it changes no plan."""
    from sparkserve.engines.installed import install

    remember_releases(machine)
    return install.install_engine(engine, version, machine, say)


def lock_releases(machine: Machine, project: Project) -> dict[str, EnginePin]:
    """Write to the lock the releases that plans get now. Returns those that it lacked."""
    lock, pinned = project.lock, load_pins(project)
    pinned |= _propose_pins(pinned, machine)
    new = {name: replace(pin, path=None) for name, pin in pinned.items() if name not in pins.load_engines(lock)}
    if new:
        pins.save_engines(lock, new, move=False)
    return new


def make_key(engine_name: str) -> str:
    """Return an engine pin's key in the ledger, which also has models' pins by name."""
    return f"engine:{engine_name}"


def _choose_release(engine: Engine, pin: EnginePin, machine: Machine, is_firm: bool) -> Choice | None:
    """Return the pinned release of an engine, or None if the pin cannot hold on this machine."""
    if install := find_install(engine, pin, machine):
        return engine, releases.describe_install(engine, install)
    can_install = engines.can_install(engine, machine) and _PUBLISHED.fullmatch(pin.release)
    # Nobody asked for a pin that is only remembered. It says nothing of a machine that is only planned for,
    # and it must not stop the starts of a user who has replaced the engine with pip.
    applies = is_firm or (machine.detected and not engines.list_suitable(engine, machine))
    return (engine, releases.describe_version(engine, pin.release)) if can_install and applies else None


def _propose_pins(pinned: Mapping[str, EnginePin], machine: Machine) -> dict[str, EnginePin]:
    """Return pins for the installed engines that have none. The demo engine never keeps a real one out."""
    proposed = {}
    for name, engine in registry.load_engines().items():
        if name not in pinned and (installs := engines.list_suitable(engine, machine)):
            on_request = bool(_list_usual(engine, pinned)) or not engine.traits.abilities.production
            proposed[name] = EnginePin(name_release(installs[0].version), None, on_request, str(installs[0].executable))
    return proposed


def _list_usual(engine: Engine, pinned: Mapping[str, EnginePin]) -> list[str]:
    """List the pinned engines that plans get unasked, among those that load the same checkpoints as this one."""
    return [name for name in registry.list_rivals(engine) if name in pinned and not pinned[name].on_request]


def _spell_move(engine: Engine, version: str) -> str:
    return f"sparkserve engine upgrade {engine.name}=={name_release(version)}"
