"""Seats, and which of them can be taken at once. Nothing here plans or starts anything."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from sparkserve.core.errors import SparkserveError
from sparkserve.core.planned import PlannedModel
from sparkserve.core.sleep import SleepMethod


@dataclass(frozen=True)
class Allotment:
    """A model as a gateway runs it. Sizes are per GPU."""

    model: PlannedModel  # within its share, and with the flags that let it sleep
    alone: PlannedModel  # as its entry describes it
    gpus: tuple[int, ...]
    awake_bytes: int
    asleep_bytes: int
    level: int  # of its sleep; at 0 it is stopped instead
    sleep_reason: str

    @property
    def name(self) -> str:
        return self.alone.name

    @property
    def resident(self) -> bool:
        return self.alone.options.resident

    @property
    def ttl(self) -> int | None:
        return None if self.resident else self.alone.options.ttl or None


@dataclass(frozen=True)
class Division:
    allotments: Mapping[str, Allotment]
    room: Mapping[int, int]  # the bytes that models may take, by GPU
    faults: Mapping[str, SparkserveError] = field(default_factory=dict)  # by the name of an entry that has no seat


def find_sleep_method(model: PlannedModel, level: int) -> SleepMethod | None:
    find = model.plan.facts.engine.traits.find_sleep_method
    return find(model.plan, level) if find and level else None
