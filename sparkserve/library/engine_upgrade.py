"""Installs another release of an engine beside the pinned one, compares the plans, and moves the pin."""

import contextlib
import itertools
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from sparkserve.catalog import profiles
from sparkserve.checkpoint import adapter
from sparkserve.core.checkpoint import WeightFormat
from sparkserve.core.engine import Engine
from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.core.finding import Finding
from sparkserve.core.machine import Machine
from sparkserve.core.options import Options
from sparkserve.core.plan import Plan
from sparkserve.core.planned import DEFAULT_INPUTS, PlanInputs, PlannedModel
from sparkserve.core.project import Project
from sparkserve.core.release import Install, parse_version
from sparkserve.engines import registry
from sparkserve.engines.installed import install, releases
from sparkserve.library import selection
from sparkserve.library.pin_moves import list_losses
from sparkserve.library.selection import SelectedModel
from sparkserve.placement import sites
from sparkserve.resolve import engines, machines, pinned_engines, plans
from sparkserve.resolve.snapshots.pinned import load_checkpoint
from sparkserve.store import ledger, pins
from sparkserve.store.pins import EnginePin

Say = Callable[[str], None]


@dataclass(frozen=True)
class PlanChange:
    name: str
    before: Plan | None = None  # None where it cannot be planned
    after: Plan | None = None
    dropped: tuple[str, ...] = ()  # flags with their values, and variables
    added: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()  # the warnings and errors that are new

    @property
    def breaks(self) -> bool:
        """Return True if the model could start before, and cannot now.

        A flag that a release has dropped is only a warning in a plan, but the engine will not start with it.
        """
        if not self.before or self.before.verdict == "no":
            return False
        return not self.after or self.after.verdict == "no" or any(f.code == "unknown-flag" for f in self.findings)

    @property
    def is_worse(self) -> bool:
        return bool(self.before and self.after and list_losses(self.before, self.after))


@dataclass(frozen=True)
class Upgrade:
    engine: Engine
    old: str | None  # None if no release was in use
    new: str
    machine: Machine
    changes: Sequence[PlanChange] = ()
    old_install: Install | None = None


def prepare_upgrade(
    name: str | None, version: str | None, overrides: Options, say: Say, *, undo: bool, force: bool = False
) -> Upgrade:
    """Install the new release and compare each entry's plans, without moving the pin.

    For another machine than this one, nothing is installed.
    """
    machine = machines.describe_machine(overrides)
    engine = registry.find_engine(name) if name else _choose_engine(machine, overrides)
    pin = pinned_engines.load_pins(overrides.project).get(engine.name)
    here = [pinned_engines.name_release(each.version) for each in engines.list_suitable(engine, machine)]
    old = pin.release if pin else next(iter(here), None)
    if undo and not (version := pin.previous if pin else None):
        message = f"The pin of {engine.title} has not been moved, so there is nothing to undo."
        raise InputError(message, f"Name a release: sparkserve engine upgrade {engine.name}==VERSION", code="no-undo")
    unfit = [
        release for release in dict.fromkeys(filter(None, (old, *here))) if _check_driver(engine, release, machine)
    ]
    runnable = [release for release in here if release not in unfit]
    newest = max([*runnable, releases.choose_default(engine, machine)], key=parse_version)
    new = pinned_engines.name_release(install.check_version(engine, version or newest))

    def is_stay(release: str) -> bool:
        if version or old in unfit:  # then an older release is a move too
            return release == old
        return old is not None and parse_version(release) <= parse_version(old)

    def is_barred(release: str) -> bool:
        return not (force or undo or machine.driver_assumed) and bool(_check_driver(engine, release, machine))

    if not is_stay(new) and new not in here and machine.detected and not is_barred(new):
        new = _install_release(engine, version, machine, say)
    if old and is_stay(new):
        return Upgrade(engine, old, old, machine)
    if is_barred(new):  # of a release with no table, only its install tells
        fault = _check_driver(engine, new, machine)[0]
        fix = f"{fault.fix} To move the pin all the same, add --force."
        raise SparkserveError(f"{fault.message} So the pin stays.", fix, code=fault.code)
    changes = [_compare_plans(model, engine, old, new) for model in _select_models(overrides)]
    return Upgrade(
        engine,
        old,
        new,
        machine,
        changes,
        pinned_engines.find_install(engine, EnginePin(old), machine) if old else None,
    )


def drop_unused_pin(name: str | None, overrides: Options) -> tuple[Engine, Path] | None:
    """Undo an engine's first pin, which has no release to go back to, unless a model follows it.

    Return the engine and the file that had the pin. With no name, it must be the only pin.
    """
    pinned = pinned_engines.load_pins(overrides.project)
    named = [registry.find_engine(each) for each in ([name] if name else pinned)]
    if len(named) != 1 or (engine := named[0]).name not in pinned or pinned[engine.name].previous:
        return None
    models = _select_models(overrides)
    if engine in _list_followed(models, machines.describe_machine(overrides)):
        return None
    is_locked = engine.name in pins.load_engines(overrides.project.lock)
    path = overrides.project.lock if is_locked else pins.locate_remembered_engines()
    pins.remove(path, engines=[engine.name])
    return engine, path


def move_pin(upgrade: Upgrade, project: Project) -> Path:
    """Pin the new release, and return the file: the lock, unless there is neither a lock nor a config."""
    engine, machine = upgrade.engine, upgrade.machine
    if is_locked := project.config.exists() or project.lock.exists():
        pinned_engines.lock_releases(machine, project)
    path = project.lock if is_locked else pins.locate_remembered_engines()
    before = pinned_engines.load_pins(project).get(engine.name)
    found = None if is_locked else pinned_engines.find_install(engine, EnginePin(upgrade.new), machine)
    on_request = before.on_request if before else not engine.traits.abilities.production
    pin = EnginePin(upgrade.new, upgrade.old, on_request, str(found.executable) if found else None)
    pins.save_engines(path, {engine.name: pin}, move=True)
    return path


def list_next_steps(upgrade: Upgrade) -> Iterator[Finding]:
    """Yield what is left to do after a move: a driver to update, and files that name the old release."""
    yield from _check_driver(upgrade.engine, upgrade.new, upgrade.machine)
    old = upgrade.old_install
    for path in ledger.list_emitted_with(str(old.executable.parent)) if old else ():
        message = f"{path} still names {upgrade.engine.title} {upgrade.old}."
        yield Finding("note", "stale-output", message, "Run the same emit again.")


def _check_driver(engine: Engine, version: str, machine: Machine) -> list[Finding]:
    found = pinned_engines.find_install(engine, EnginePin(version), machine)
    release = releases.describe_build(engine, found) if found else releases.describe_version(engine, version)
    return list(releases.check_driver(engine, release, machine, "warning"))


def _choose_engine(machine: Machine, overrides: Options) -> Engine:
    """Return the engine that plans get, if an entry uses it. The demo engine counts only once it is here."""
    bare, pinned = Options(project=overrides.project), pinned_engines.load_pins(overrides.project)
    groups = (pinned_engines.list_choices(bare, machine, DEFAULT_INPUTS, each) for each in get_args(WeightFormat))
    usual = [engine for group in groups for engine, _ in group]
    here = [engine for engine in usual if engine.name in pinned or engines.list_suitable(engine, machine)]
    choices = here or usual[:1]
    if entries := selection.select_entries(overrides):
        followed = _list_followed(entries, machine)
        choices = [engine for engine in choices if engine in followed] or followed
    if not choices:
        fix = "Change engine_path, engine_version or image in sparkserve.toml, or name the engine to pin."
        raise InputError("Every entry names its own engine, so there is no pin to move.", fix, code="no-upgrade")
    if len(choices) > 1:
        names = " or ".join(engine.name for engine in choices)
        raise InputError("Plans choose among several engines.", f"Name the one to upgrade: {names}.")
    engine = choices[0]
    is_here = engine.name in pinned or engines.list_suitable(engine, machine)
    if not (engine.traits.abilities.production or is_here):
        fix = "Install one with `sparkserve engine install`, or name the one to pin."
        raise InputError("No engine is installed or pinned, so there is none to upgrade.", fix, code="no-upgrade")
    return engine


def _list_followed(models: Sequence[SelectedModel], machine: Machine) -> list[Engine]:
    """Return the engines whose pins these models would follow."""
    following = (model for model in models if not pinned_engines.names_release(model.options))
    choices = (pinned_engines.list_choices(m.options, machine, DEFAULT_INPUTS, _read_format(m)) for m in following)
    return list({engine.name: engine for engine, _ in itertools.chain.from_iterable(choices)}.values())


def _read_format(model: SelectedModel) -> WeightFormat:
    with contextlib.suppress(SparkserveError):  # the comparison of its plans will tell
        return load_checkpoint(model.model, model.options, profiles.load_rulebook()).snapshot.format
    return "safetensors"


def _install_release(engine: Engine, version: str | None, machine: Machine, say: Say) -> str:
    """Install a release, and return its version. With no GPU it refuses, since the index has no CPU builds."""
    if not engines.can_install(engine, machine):
        message = f"No NVIDIA GPU is visible, and no CPU build of that release of {engine.title} was found."
        fix = "Put one on PATH, and run this again. To pin for another machine, add --hardware."
        raise SparkserveError(message, fix, code="no-gpu")
    return pinned_engines.name_release(pinned_engines.install_beside(engine, version, machine, say).version)


def _select_models(overrides: Options) -> list[SelectedModel]:
    """Return every entry, or with no entries every pinned model."""
    if found := selection.select_entries(overrides):
        return found
    pinned = pins.load(overrides.project.lock) or pins.load(pins.locate_remembered())
    models = [name for name, pin in pinned.items() if not adapter.is_adapter(pin.files)]
    return selection.select_models([], overrides, models) if models else []


def _compare_plans(model: SelectedModel, engine: Engine, old: str | None, new: str) -> PlanChange:
    """Compare a model's plans under two releases, on an idle machine since it may be running now."""

    def plan_with(release: str) -> PlannedModel:
        if model.error:
            raise model.error
        return plans.plan_model(model.model, model.options, PlanInputs(idle=True, releases={engine.name: release}))

    before = None
    with contextlib.suppress(SparkserveError):
        before = plan_with(old) if old else None
    try:
        after = plan_with(new)
    except SparkserveError as error:
        return PlanChange(model.name, before.plan if before else None, findings=(error.finding(level="warning"),))
    was, now = _list_arguments(before or after), _list_arguments(after)
    known = {finding.code for finding in before.plan.findings} if before else set()
    return PlanChange(
        model.name,
        before.plan if before else None,
        after.plan,
        tuple(each for each in was if each not in now),
        tuple(each for each in now if each not in was),
        tuple(each for each in after.plan.findings if each.level != "note" and each.code not in known),
    )


def _list_arguments(model: PlannedModel) -> list[str]:
    """Return the variables of a model's command, and each flag with its values."""
    command, groups = sites.build_commands([model])[0], list[list[str]]()
    for word in itertools.dropwhile(lambda word: not word.startswith("--"), command.shown_argv):
        if word.startswith("--"):
            groups.append([])
        groups[-1].append(word)
    return [*(f"{name}={shlex.quote(value)}" for name, value in command.shown_env.items()), *map(shlex.join, groups)]
