"""Chooses who is evicted when a model needs memory that others hold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sparkserve.sharing.allotments import Allotment


@dataclass(frozen=True)
class Eviction:
    name: str
    stops: bool  # otherwise it sleeps


def fits_beside(room: Mapping[int, int], newcomer: Allotment, others: Sequence[tuple[Allotment, int]]) -> bool:
    """Each of the others comes with the bytes that it holds."""
    return all(
        newcomer.awake_bytes + sum(held for seat, held in others if gpu in seat.gpus) <= room.get(gpu, 0)
        for gpu in newcomer.gpus
    )


def choose_evictions(
    room: Mapping[int, int], newcomer: Allotment, awake: Sequence[Allotment], asleep: Sequence[Allotment]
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
