"""Gathers the facts and the user's flags that planning and checking both start from."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from sparkserve.core.checkpoint import Checkpoint
from sparkserve.core.engine import Engine
from sparkserve.core.finding import Finding
from sparkserve.core.machine import Machine
from sparkserve.core.plan import Facts
from sparkserve.core.project import Project
from sparkserve.core.release import Release
from sparkserve.core.rules import Rulebook
from sparkserve.core.settings import Given
from sparkserve.core.units import join_first
from sparkserve.engines import registry
from sparkserve.engines.installed import releases
from sparkserve.hardware import named
from sparkserve.resolve import engines


def collect_facts(
    checkpoint: Checkpoint, machine: Machine, choice: engines.Choice, rulebook: Rulebook, project: Project
) -> Facts:
    engine, release = choice
    shortfall = release.build.find_shortfall(machine)
    return Facts(
        checkpoint=checkpoint,
        machine=machine,
        engine=engine,
        release=release,
        rulebook=rulebook,
        project=project,
        library_model_types=releases.list_library_model_types(release) if checkpoint.own_code else (),
        first_release=engines.find_first_release(engine, release, checkpoint.architecture),
        is_too_old=engines.is_too_old(engine, release, checkpoint.architecture),
        runnable_release=next(releases.list_runnable(engine, machine), None) if shortfall else None,
        gpu_is_known=not machine.gpus or named.find_chip(machine.sm) is not None,
    )


def read_given(engine: Engine, release: Release, words: Sequence[str], env: Mapping[str, str], folder: Path) -> Given:
    """Read the user's flags, with those of the engine's own config file, which count towards memory too."""
    typed = engine.read(words, env, release.table)
    flag = engine.traits.flags.config_file
    if not flag or not (path := typed.value(flag)):
        return typed
    from sparkserve.engines import config_file  # most plans need no YAML

    return engine.read(words, env, release.table, config_file.read_words(folder / path))


def list_inherited_variables(rulebook: Rulebook, engine: Engine) -> dict[str, str]:
    """Return the variables of the user's shell that the engine will see and that a plan might set."""
    if engine.traits.variables.flag_prefix:
        return {}  # those are all for Python engines, and it is not handed its own
    ours = {"MAX_JOBS", *(name for rule in rulebook.rules for name in rule.env)} - {"HF_HUB_OFFLINE"}
    prefixes = tuple(filter(None, (traits.variables.prefix for traits in registry.list_traits())))
    return {name: value for name, value in os.environ.items() if name in ours or name.startswith(prefixes)}


def explain_withheld_variables(engine: Engine, given: Given) -> list[Finding]:
    """Return a note on the shell's variables that stand for flags, and that a start keeps from the engine."""
    prefix = engine.traits.variables.flag_prefix
    names = sorted(name for name in os.environ if prefix and name.startswith(prefix) and name not in given.env)
    if not names:
        return []
    message = f"The plan leaves out this shell's {join_first(names)}, and so does a start by sparkserve."
    return [Finding("note", "variable-left-out", message, f"To use one, add: --env {names[0]}")]
