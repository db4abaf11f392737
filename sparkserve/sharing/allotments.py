"""What a gateway's models are given of the machine."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from sparkserve.core.errors import SparkserveError
from sparkserve.core.planned import PlannedModel
from sparkserve.sharing.evictions import Footprint


@dataclass(frozen=True)
class Allotment:
    """A model's GPUs, memory and way to sleep behind a gateway. Sizes are per GPU, and include its processes."""

    model: PlannedModel  # planned within its share, and able to sleep
    alone: PlannedModel  # planned as its entry describes it, with the machine to itself
    gpus: tuple[int, ...]
    awake_bytes: int
    least_bytes: int  # with which it can start at all
    asleep_bytes: int
    level: int  # of its sleep; at 0 it is stopped instead
    sleep_reason: str

    @property
    def name(self) -> str:
        return self.alone.name

    @property
    def footprint(self) -> Footprint:
        sizes = {"awake_bytes": self.awake_bytes, "asleep_bytes": self.asleep_bytes}
        return Footprint(name=self.name, gpus=self.gpus, can_sleep=bool(self.level), **sizes)

    @property
    def resident(self) -> bool:
        return self.alone.options.resident

    @property
    def ttl(self) -> int | None:
        return None if self.resident else self.alone.options.ttl or None


@dataclass(frozen=True)
class Division:
    """One machine, divided among a gateway's models."""

    allotments: Mapping[str, Allotment]
    room: Mapping[int, int]  # the bytes that models may take, by GPU
    faults: Mapping[str, SparkserveError] = field(default_factory=dict)  # by the name of an entry that is left out

    def sum_resident_bytes(self) -> dict[int, int]:
        """Return the bytes that the residents hold, by GPU."""
        residents = [each for each in self.allotments.values() if each.resident]
        return {gpu: sum(each.awake_bytes for each in residents if gpu in each.gpus) for gpu in self.room}
