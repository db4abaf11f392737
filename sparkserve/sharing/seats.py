"""Seats, and which of them can be taken at once. Nothing here plans or starts anything."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from sparkserve.core.errors import SparkserveError
from sparkserve.core.planned import PlannedModel
from sparkserve.core.sleep import SleepMethod


@dataclass(frozen=True)
class Seat:
    """A model as a gateway runs it. Sizes are per GPU."""

    model: PlannedModel  # within its share, and with the flags that let it sleep
    alone: PlannedModel  # as its entry describes it
    gpus: tuple[int, ...]
    awake_bytes: int
    asleep_bytes: int
    level: int  # of its sleep; at 0 it is stopped instead
    why_level: str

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
class Seating:
    seats: Mapping[str, Seat]
    room: Mapping[int, int]  # the bytes that models may take, by GPU
    faults: Mapping[str, SparkserveError] = field(default_factory=dict)  # by the name of an entry that has no seat


@dataclass(frozen=True)
class Eviction:
    name: str
    stops: bool  # otherwise it sleeps


def find_sleep_method(model: PlannedModel, level: int) -> SleepMethod | None:
    find = model.plan.facts.engine.traits.find_sleep_method
    return find(model.plan, level) if find and level else None


def fits_beside(room: Mapping[int, int], newcomer: Seat, others: Sequence[tuple[Seat, int]]) -> bool:
    """Each of the others comes with the bytes that it holds."""
    return all(
        newcomer.awake_bytes + sum(held for seat, held in others if gpu in seat.gpus) <= room.get(gpu, 0)
        for gpu in newcomer.gpus
    )


def choose_evictions(
    room: Mapping[int, int], newcomer: Seat, awake: Sequence[Seat], asleep: Sequence[Seat]
) -> list[Eviction]:
    """The fewest steps that make room. Of each list, the first gives way first; a resident never does."""
    steps = [Eviction(seat.name, not seat.level) for seat in awake if not seat.resident]
    # What sleepers leave on the GPU can itself be too much.
    steps += [Eviction(seat.name, True) for seat in (*asleep, *awake) if seat.level and not seat.resident]

    def makes_room(taken: Sequence[Eviction]) -> bool:
        held = {seat.name: seat.awake_bytes for seat in awake} | {seat.name: seat.asleep_bytes for seat in asleep}
        seats = {seat.name: seat for seat in (*awake, *asleep)}
        held |= {step.name: 0 if step.stops else seats[step.name].asleep_bytes for step in taken}
        return fits_beside(room, newcomer, [(seats[name], count) for name, count in held.items()])

    if makes_room(steps):
        # Drop every step that is not needed, beginning with those that cost most.
        for step in steps[::-1]:
            if makes_room(fewer := [each for each in steps if each != step]):
                steps = fewer
    return list({step.name: step for step in steps}.values())  # a model's stop replaces its sleep
