"""Keeps other sites' web pages from a server that has no key, or says that only a key can."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sparkserve.core.command import Command
from sparkserve.core.finding import Finding, Level
from sparkserve.core.plan import Plan
from sparkserve.engines import middleware
from sparkserve.placement import other_sites

GUARD_FOLDER = Path(other_sites.__file__).parent
NO_PAGES = "[]"

_GUARD = GUARD_FOLDER / "origin_guard.py"
_BARE_PYTHON = ("-I", "-S")
_SYSTEM_PYTHON = "/usr/bin/python3"


def needs_guard(plan: Plan, image: str | None) -> bool:
    """Return True if the engine would answer any page, and the guard can hold its port instead."""
    return plan.facts.release.lacks(plan.flags.origins) and not _find_obstacle(plan, image)


def check_key_needed(plan: Plan, image: str | None, level: Level, fix: str) -> list[Finding]:
    """Return a finding if the engine would answer any page, and the guard cannot stand before it."""
    if not (plan.facts.release.lacks(plan.flags.origins) and (obstacle := _find_obstacle(plan, image))):
        return []
    message = (
        f"{plan.facts.engine_label} needs an API key {obstacle}. Without one, any web page could use it, "
        "and test guesses about your prompts."
    )
    return [Finding(level, "open-to-pages", message, fix)]


def _find_obstacle(plan: Plan, image: str | None) -> str | None:
    """Return what rules out the guard, which needs Python and reads only plain HTTP."""
    return "in a container" if image else "under TLS" if plan.given.value(plan.flags.certificate) else None


def refuse_pages(plan: Plan, command: Command, image: str | None, *, is_emitted: bool = False) -> Command:
    """Return the command of a server that has no key, with its flag or the guard if it would answer any page.

    An emitted command must outlast this install, so it runs a copy of the guard, on the system's Python.
    """
    traits, release = plan.facts.engine.traits.keys, plan.facts.release
    if needs_guard(plan, image):
        python = _SYSTEM_PYTHON if is_emitted and os.path.exists(_SYSTEM_PYTHON) else sys.executable
        script = middleware.install(_GUARD) if is_emitted else _GUARD
        return replace(command, argv=(python, *_BARE_PYTHON, str(script), *command.argv))
    is_open = release.may_predate(traits.open_to_pages_before)
    if not is_open or traits.pages_flag not in release.table.flags or plan.given.value(traits.pages_flag):
        return command
    return replace(command, argv=(*command.argv, traits.pages_flag, NO_PAGES))


def count_guard_words(words: Sequence[str]) -> int:
    """Return how many of the words after `python` only put the guard before a command."""
    length = len(_BARE_PYTHON) + 1
    return length if words[length:] and Path(words[length - 1]).name == _GUARD.name else 0
