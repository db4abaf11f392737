"""One stream's decode rate as `bench` and `tune` measured it, in a file for each checkpoint, GPU and engine release."""

from pathlib import Path

from msgspec import Struct

from sparkserve import disk
from sparkserve.core.plan import Facts
from sparkserve.store import formats, lessons

_VERSION = 1


class Rate(Struct, frozen=True):
    tok_s: float
    low: float  # of the slowest round
    high: float
    load: str  # in words


class _Rates(Struct, frozen=True):
    by_setup: dict[str, Rate] = {}
    version: int = _VERSION


def locate_file(facts: Facts) -> Path:
    return disk.locate_state_folder() / "rates" / lessons.locate_file(facts).name


def read(facts: Facts) -> dict[str, Rate]:
    return formats.read_state(locate_file(facts), _Rates, _VERSION).by_setup


def add(facts: Facts, setup: str, rate: Rate) -> None:
    formats.write_state(locate_file(facts), _Rates(read(facts) | {setup: rate}))
