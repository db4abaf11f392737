"""How long the latest starts took, in a file for each checkpoint, GPU and engine release."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import msgspec

from sparkserve import disk
from sparkserve.core.plan import Facts
from sparkserve.store import formats, lessons

_VERSION = 1
_KEPT = 20


@dataclass(frozen=True)
class Start:
    settings: str  # a digest of those that decide what is compiled
    phases: dict[str, float]  # seconds, in order

    @property
    def seconds(self) -> float:
        return sum(self.phases.values())


@dataclass(frozen=True)
class _History:
    starts: tuple[Start, ...] = ()
    version: int = _VERSION


def read(facts: Facts) -> tuple[Start, ...]:
    """The newest last. A damaged file only costs what it knew."""
    with contextlib.suppress(OSError, msgspec.DecodeError):
        document = msgspec.json.decode(_path(facts).read_bytes(), type=dict)
        formats.require_known(document, _VERSION, _path(facts))
        return msgspec.convert(document, _History).starts
    return ()


def add(facts: Facts, start: Start) -> None:
    disk.write(_path(facts), msgspec.json.encode(_History((*read(facts), start)[-_KEPT:])), 0o600)


def _path(facts: Facts) -> Path:
    return disk.state_folder() / "starts" / lessons.path_of(facts).name
