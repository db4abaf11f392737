"""What starts and benchmarks on this machine showed: lessons, start times and decode rates.

Each kind has a folder, with a file for each checkpoint, GPU and engine release.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import Struct

from sparkserve import disk
from sparkserve.core.lesson import VERSION, Lesson
from sparkserve.core.plan import Facts
from sparkserve.store import formats

_STARTS_VERSION = 1
_RATES_VERSION = 1
_KEPT_STARTS = 20


@dataclass(frozen=True)
class Start:
    """How long one start took."""

    settings: str  # a digest of those that decide what is compiled
    phases: dict[str, float]  # seconds, in order

    @property
    def seconds(self) -> float:
        return sum(self.phases.values())


class Rate(Struct, frozen=True):
    """One stream's decode rate, as `bench` or `tune` measured it."""

    tok_s: float
    low: float  # of the slowest round
    high: float
    load: str  # in words


@dataclass(frozen=True)
class _Starts:
    """The stored file of start times."""

    starts: tuple[Start, ...] = ()
    version: int = _STARTS_VERSION


class _Rates(Struct, frozen=True):
    by_setup: dict[str, Rate] = {}
    version: int = _RATES_VERSION


def locate_lesson(facts: Facts) -> Path:
    return _locate_file("lessons", facts)


def read_lesson(facts: Facts) -> Lesson:
    return formats.read_state(locate_lesson(facts), Lesson, VERSION)


def write_lesson(facts: Facts, lesson: Lesson) -> None:
    about = f"{facts.checkpoint.snapshot.label} on {facts.machine.name} with {facts.engine_label}"
    formats.write_state(locate_lesson(facts), replace(lesson, about=about))


def read_starts(facts: Facts) -> tuple[Start, ...]:
    """Return the latest starts, the newest last."""
    return formats.read_state(_locate_file("starts", facts), _Starts, _STARTS_VERSION).starts


def add_start(facts: Facts, start: Start) -> None:
    formats.write_state(_locate_file("starts", facts), _Starts((*read_starts(facts), start)[-_KEPT_STARTS:]))


def read_rates(facts: Facts) -> dict[str, Rate]:
    """Return the measured rates, by a digest of the settings."""
    return formats.read_state(_locate_file("rates", facts), _Rates, _RATES_VERSION).by_setup


def add_rate(facts: Facts, setup: str, rate: Rate) -> None:
    formats.write_state(_locate_file("rates", facts), _Rates(read_rates(facts) | {setup: rate}))


def _locate_file(kind: str, facts: Facts) -> Path:
    snapshot, gpus = facts.checkpoint.snapshot, facts.machine.gpus
    # A folder's contents can change under the same name.
    sizes = sorted((name, file.size) for name, file in snapshot.files.items())
    revision = (snapshot.commit, snapshot.gguf_parts) if snapshot.quant else snapshot.commit
    checkpoint = revision or (str(snapshot.folder), sizes, facts.checkpoint.config)
    key = checkpoint, gpus[0].name if gpus else "CPU", facts.engine.name, facts.release.version
    return disk.locate_state_folder() / kind / f"{disk.digest_key(key)}.json"
