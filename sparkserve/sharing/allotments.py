"""What a gateway's models are given of the machine."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from sparkserve.core.entry_kinds import PeerEntry, ProgramEntry
from sparkserve.core.errors import SparkserveError
from sparkserve.core.machine import Machine
from sparkserve.core.options import Options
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
    def options(self) -> Options:
        return self.alone.options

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
class ProgramShare:
    """The GPUs and memory of a `command` entry. Its size is per GPU."""

    entry: ProgramEntry
    gpus: tuple[int, ...]
    awake_bytes: int
    basis: Literal["declared", "measured", "unmeasured", "alone"]

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def options(self) -> Options:
        return self.entry.options

    @property
    def least_bytes(self) -> int:
        return self.awake_bytes if self.basis == "declared" else min(self.awake_bytes, self.entry.peak_bytes or 1)

    @property
    def is_to_be_measured(self) -> bool:
        """True if one run can show what it needs. What is done in an interface differs from run to run."""
        is_unknown = self.basis == "alone" and not self.entry.options.memory and not self.entry.interface_port
        return is_unknown or self.basis == "unmeasured"

    @property
    def resident(self) -> bool:
        return self.entry.options.resident

    @property
    def ttl(self) -> int | None:
        return None if self.resident else self.entry.options.ttl or None


@dataclass(frozen=True)
class Division:
    """One machine, divided among a gateway's models."""

    allotments: Mapping[str, Allotment]
    room: Mapping[int, int]  # the bytes that models may take, by GPU
    faults: Mapping[str, SparkserveError] = field(default_factory=dict)  # by the name of an entry that is left out
    programs: Mapping[str, ProgramShare] = field(default_factory=dict)
    peers: Mapping[str, PeerEntry] = field(default_factory=dict)
    machine: Machine | None = None  # None if nothing runs here

    @property
    def is_empty(self) -> bool:
        return not (self.allotments or self.programs or self.peers)

    @property
    def tenants(self) -> list[Allotment | ProgramShare]:
        """The entries that take this machine's memory."""
        return [*self.allotments.values(), *self.programs.values()]

    def sum_resident_bytes(self) -> dict[int, int]:
        """Return the bytes that the residents hold, by GPU."""
        residents = [each for each in self.tenants if each.resident]
        return {gpu: sum(each.awake_bytes for each in residents if gpu in each.gpus) for gpu in self.room}
