"""An engine release: its version, what it accepts, and where it is installed."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from sparkserve.core.build import Build
from sparkserve.core.errors import InputError
from sparkserve.core.finding import Level
from sparkserve.core.table import Table

Version = tuple[int, ...]


@cache
def parse_version(text: str) -> Version:
    """Parse a version into the numbers of its release: 0.20.2rc1.dev53 counts as 0.20.2, and b9222 as 9222.0.0."""
    match = re.match(r"[a-z]?(\d{1,9})(?:\.(\d{1,9}))?(?:\.(\d{1,9}))?", text.strip())
    if not match:
        raise InputError(f"{text!r} is not a version.", "Give one such as 0.25.1.")
    return tuple(int(part or 0) for part in match.groups())


def is_source_build(text: str) -> bool:
    """Return True for 0.1.dev or 0.0.0, which a build from a checkout without tags calls itself whatever it holds."""
    return parse_version(text) == (0, 0, 0) or bool(re.match(r"0\.1\.dev", text))


def label_build(version: str, *, cpu: bool) -> str:
    """Return a version with +cpu added if the build is for the CPU."""
    return f"{version}+cpu" if cpu else version


@dataclass(frozen=True)
class Install:
    """An engine that was found on this machine."""

    engine: str
    version: str
    executable: Path
    python: Path | None  # None for an engine that is not a Python package
    package: Path  # what its table is read from: the folder of its source, or else its executable
    packages: Mapping[str, str] = field(repr=False)  # all that its environment holds, with versions
    found_by: str = ""

    @property
    def cpu_only(self) -> bool:
        return "cpu" in self.version.partition("+")[2] or f"{self.engine}-cpu" in self.packages


@dataclass(frozen=True)
class Release:
    """The engine release that a plan is for, installed or not."""

    version: str  # as the engine or the user gave it
    base: Version  # what rules and arithmetic go by
    table: Table = field(repr=False)
    exact: bool = True  # the table is this release's own, and not just the nearest
    packages: frozenset[str] = field(default=frozenset(), repr=False)
    install: Install | None = None
    assumed: bool = False  # it is in an image that is not here, whose tag does not give it
    build: Build = field(default=Build(), repr=False)
    build_known: bool = False  # read from its own binaries or wheel, and not from those of an earlier release

    @property
    def refusal_level(self) -> Level:
        """Return the level for something that the table lacks: an error only if the table is this release's own."""
        return "error" if self.exact else "warning"

    @property
    def guessed(self) -> bool:
        """Return True if the release is a guess, since a source build's version says nothing."""
        return is_source_build(self.version)

    def lacks(self, flag: str) -> bool:
        """Return True if the engine has a name for a flag, and this release does not have it."""
        return bool(flag) and flag not in self.table.flags

    def may_predate(self, version: Version) -> bool:
        """Return True if this release is older than a version, or if its age is not known."""
        return self.base < version or self.assumed or self.guessed
