"""A program that a file starts, and what is shared while one file is read."""

import os
import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from sparkserve import disk
from sparkserve.core.engine import Engine
from sparkserve.core.errors import InputError
from sparkserve.launchfiles.shell.caveats import Caveat, Caveats, Kind, Place

LARGEST_FILE = 2**20
DEEPEST_NESTING = 50
LONGEST_VALUE = 100_000
_MOST_STEPS = 100_000


@dataclass(frozen=True)
class ContainerRun:
    image: str | None  # None for one that is already running
    mounts: Mapping[str, str] = field(default_factory=dict)  # the host's path, by the container's
    options: tuple[tuple[str, str], ...] = ()  # as `docker run` spells them
    version: str | None = None  # of the engine, where the file installs it

    @property
    def has_host_network(self) -> bool:
        return ("--network", "host") in self.options


@dataclass(frozen=True)
class Call:
    """A program with its arguments. Any of its texts may hold the stand-ins of unknowns.py."""

    words: tuple[str, ...]
    env: Mapping[str, str]  # what the file sets
    inherited: Mapping[str, str]
    folder: str
    place: Place = field(default_factory=Place)
    caveats: Caveats = frozenset()
    stdin: str | None = None
    container: ContainerRun | None = None
    word_places: Mapping[str, Place] = field(default_factory=dict)  # of those that a script spells out
    wrappers: tuple[str, ...] = ()  # the programs that start it and change how or where it runs

    def add_caveat(self, kind: Kind, text: str, fix: str = "", word: str | None = None) -> "Call":
        """Return the call with a caveat at the line of `word` if that is known, or else where the command starts."""
        place = self.word_places.get(word, self.place) if word else self.place
        return replace(self, caveats=self.caveats | {Caveat(place, kind, text, fix)})

    def on_host(self, path: str) -> str:
        """Return the host's path for a path inside the container's mounts. Any other path is unchanged."""
        mounts = self.container.mounts if self.container else {}
        whole = PurePosixPath(self.folder if path.startswith(".") else "", path)
        for inside in sorted(mounts, key=len, reverse=True):
            if whole.is_relative_to(inside):
                return path if is_volume_name(mounts[inside]) else str(mounts[inside] / whole.relative_to(inside))
        return path


@dataclass(frozen=True)
class Invocation:
    """A call that starts an engine, or sparkserve itself."""

    engine: Engine | None  # None for sparkserve itself
    launcher: tuple[str, ...]
    call: Call  # its words are those after the launcher
    name: str | None = None  # the argument that makes a script choose it
    is_spread: bool = False  # its launcher puts one GPU on each machine

    @property
    def identity(self) -> Hashable:
        """Return a key that is equal for two launches where the file only repeats a command."""
        image = self.call.container and self.call.container.image
        return self.launcher, self.call.words, frozenset(self.call.env.items()), image


@dataclass
class Reading:
    """What all the shells and wrappers of one file share."""

    home: Path  # the file's folder
    start: Callable[[Call, "Reading"], list[Invocation]]  # finds the launches of a call
    is_eager: bool = False  # nothing was launched as the script stands, so any way to a launch will do
    written: dict[str, str] = field(default_factory=dict)  # the text of files that the script writes, by path
    containers: dict[str, Call] = field(default_factory=dict)  # those that it starts, by name
    typed: list[str] = field(default_factory=list)  # the keys that it sends to a terminal multiplexer
    choices: list[str] = field(default_factory=list)  # the first arguments that it offers
    other_commands: list[tuple[str, ...]] = field(default_factory=list)
    unread: list[Caveat] = field(default_factory=list)  # where a launch may be that could not be read
    secrets: set[str] = field(default_factory=set)
    is_hub_down: bool = False
    steps: int = 0
    depth: int = 0

    def spend(self, steps: int = 1) -> None:
        """Count steps of work, and raise InputError if the file has taken too many."""
        self.steps += steps
        if self.steps > _MOST_STEPS:
            raise explain_limit(f"takes more than {_MOST_STEPS:,} steps to read")

    def locate_file(self, name: str, call: Call) -> str:
        """Return the path where the call would find a file, or else the one beside the launch file."""
        name = call.on_host(name)
        places = [os.path.normpath(Path(folder, name)) for folder in (call.folder, self.home)]
        return next((path for path in places if path in self.written or os.path.exists(path)), places[0])

    def read_file(self, path: str) -> str | None:
        """Return a file's text, or None unless it is an ordinary text file of a size that a script may have."""
        if path in self.written:
            return self.written[path]
        if not os.path.isfile(path):
            return None
        self.spend(100)
        try:
            return disk.read_text(Path(path)) if Path(path).stat().st_size <= LARGEST_FILE else None
        except InputError:
            return None


def is_volume_name(source: str) -> bool:
    """Return True if a mount's source is a named Docker volume, and so no path on the host."""
    return bool(re.fullmatch(r"\w[\w.-]*", source, re.ASCII))


def explain_limit(excess: str) -> InputError:
    return InputError(
        f"The file {excess}, which is the limit.", "Give only the part that starts the engine.", code="limit"
    )


def require_short(length: int) -> None:
    if length > LONGEST_VALUE:
        raise explain_limit(f"has a value of more than {LONGEST_VALUE:,} characters")


def require_shallow(depth: int) -> None:
    if depth > DEEPEST_NESTING:
        raise explain_limit(f"nests more than {DEEPEST_NESTING} deep")
