"""The public functions. They take the command line's options as keywords, and return what `--json` prints."""

import os
from collections.abc import Sequence
from typing import Any

from sparkserve.core.errors import SparkserveError
from sparkserve.resolve import checks, entries, nodes, plans, reports, sites, spread
from sparkserve.resolve.lineup import Member
from sparkserve.resolve.options import Options

__all__ = ["SparkserveError", "check", "plan"]


def plan(model: str | os.PathLike[str], **options: Any) -> dict[str, Any]:
    """Plan a launch. `args` lists flags for the engine, and `env` maps its variables."""
    name, parsed = entries.resolve(os.fspath(model), options)
    made = plans.plan(name, parsed)
    if nodes.is_spread([made], together=False):
        return spread.fields(Member(parsed, made))
    return reports.of_plan(made, made.facts.engine.command(made, sites.local(made, parsed)))


def check(command: str | Sequence[str], **options: Any) -> dict[str, Any]:
    """Judge an engine's command: a list of words, one line of shell, or the path of a script."""
    words = [command] if isinstance(command, str) else command
    return reports.of_check(checks.check(words, Options.parse(options)))
