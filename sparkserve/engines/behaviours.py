"""Things that an engine does only from some release on, and how its source shows them.

An installed engine is planned by its source, so that a nightly or a fork gets its own arithmetic. Any other release
goes by its number.
"""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from msgspec import Struct

from sparkserve.core.release import Release, parse_version


class Behaviour(Struct, frozen=True):
    """One change in what an engine does, known by its first release and by a pattern in its source."""

    name: str
    since: str  # the first release that has it
    files: tuple[str, ...]  # patterns, inside the package
    has: str = ""  # a pattern that those files hold once it is there
    lacks: str = ""  # one that they no longer hold

    def holds(self, release: Release) -> bool:
        """Return True if a release has this behaviour: by its source if that was read, or else by its number."""
        shown = release.table.behaviours
        return release.base >= parse_version(self.since) if shown is None else self.name in shown


def read_behaviours(package: Path, known: Iterable[Behaviour]) -> tuple[str, ...] | None:
    """Return the names of the behaviours that an engine's source shows, or None if we do not know its layout."""
    texts = {behaviour: _read_files(package, behaviour.files) for behaviour in known}
    shown = (
        behaviour.name
        for behaviour, text in texts.items()
        if re.search(behaviour.has, text) and not (behaviour.lacks and re.search(behaviour.lacks, text))
    )
    return tuple(shown) if any(texts.values()) else None


def read_defaults(package: Path, files: Iterable[str], patterns: Mapping[str, str]) -> dict[str, float]:
    """Return the defaults in an engine's source: for each setting, the number that its pattern captures."""
    text = _read_files(package, files)
    return {setting: float(match[1]) for setting, pattern in patterns.items() if (match := re.search(pattern, text))}


def _read_files(package: Path, patterns: Iterable[str]) -> str:
    paths = (path for pattern in patterns for path in sorted(package.glob(pattern)))
    return "\n".join(path.read_text(encoding="utf-8", errors="replace") for path in paths)
