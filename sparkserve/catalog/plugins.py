"""Entry points. The built-in engines and emitters are registered like anyone else's."""

import functools
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sparkserve.core.errors import warn
from sparkserve.core.finding import Finding


@functools.cache
def _read_entry_points() -> dict[str, dict[str, str]]:
    """Return the targets of sparkserve's entry points, by group and name.

    importlib.metadata would double the start-up time in an environment as large as an engine's, so this reads the files
    directly.
    """
    groups: dict[str, dict[str, str]] = {}
    for folder in dict.fromkeys([*sys.path, str(Path(__file__).parents[2])]):
        for file in sorted(Path(folder).glob("*-info/entry_points.txt")):
            group = ""
            for line in file.read_text(errors="replace").splitlines():
                name, equals, target = (part.strip() for part in line.partition("="))
                if name.startswith("["):
                    group = name.strip("[]")
                elif equals and group.startswith("sparkserve."):
                    groups.setdefault(group.removeprefix("sparkserve."), {}).setdefault(name, target)
    return groups


def list_names(group: str) -> list[str]:
    return list(_read_entry_points().get(group, {}))


@functools.cache
def load(group: str, name: str, prepare: Callable[[Any], Any] = lambda found: found) -> Any | None:
    """Import what an entry point names. A broken one gives a warning and None, and stops nothing else."""
    target = _read_entry_points()[group][name].partition("[")[0].strip()
    try:
        return prepare(pkgutil.resolve_name(target))
    except (Exception, SystemExit) as error:
        message = f"The plug-in {name} ({target}) is broken and was skipped: {error!r}."
        warn(Finding("warning", "plugin", message, "Upgrade or uninstall it."))
        return None
