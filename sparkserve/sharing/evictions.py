"""Chooses which loaded models must leave so that another fits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """The memory that a model takes on each of its GPUs."""

    name: str
    gpus: tuple[int, ...]
    awake_bytes: int
    asleep_bytes: int = 0
    can_sleep: bool = False


def subtract_memory(room: Mapping[int, int], taken: Sequence[tuple[Footprint, int]]) -> dict[int, int]:
    """Return the bytes left on each GPU once each of these models takes the bytes given with it."""
    return {gpu: size - sum(count for model, count in taken if gpu in model.gpus) for gpu, size in room.items()}


def choose_evictions(
    room: Mapping[int, int], newcomer: Footprint, awake: Sequence[Footprint], asleep: Sequence[Footprint]
) -> dict[str, bool]:
    """Return the models to evict, each with True if it must stop and False if sleep frees enough.

    A stop costs more than a sleep, and the earlier a model is in its list, the sooner it is evicted.
    """
    spare = {gpu: room.get(gpu, 0) - newcomer.awake_bytes for gpu in newcomer.gpus}

    def reserve(model: Footprint, count: int) -> bool:
        shared = spare.keys() & model.gpus
        if fits := all(spare[gpu] >= count for gpu in shared):
            spare.update({gpu: spare[gpu] - count for gpu in shared})
        return fits

    evictions = {}
    for model in reversed([*asleep, *awake]):
        if model.can_sleep and not reserve(model, model.asleep_bytes):
            evictions[model.name] = True
    for model in reversed(awake):
        reserved = model.asleep_bytes if model.can_sleep else 0
        if model.name not in evictions and not reserve(model, model.awake_bytes - reserved):
            evictions[model.name] = not model.can_sleep
    return evictions
