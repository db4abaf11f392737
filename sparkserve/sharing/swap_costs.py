"""Estimates which models can be awake together, and how long a swap between the others takes."""

from dataclasses import dataclass

from sparkserve.core.units import GIB
from sparkserve.engines.loading import DIRECT_FORMAT
from sparkserve.sharing.allotments import Allotment, Division, ProgramShare
from sparkserve.store import history

# docs/performance.md gives the measurements behind these.
_STOP_SECONDS = 3
_START_SECONDS = 30
_SPARE_START_SECONDS = 10  # where no process has to import the engine
_PROGRAM_START_SECONDS = 2  # where the engine is no Python package
_SECONDS_PER_GIB = 0.7
# These follow owners' reports from GB10, which engines/loading.py cites.
_MAPPED_SECONDS_PER_GIB = 9
_UNIFIED_SECONDS_PER_GIB = {"eager": 4, DIRECT_FORMAT: 2, "dio": 0.2}  # the last from llama.cpp#18012


@dataclass(frozen=True)
class SwapCost:
    leave_seconds: float
    return_seconds: float  # once it has been started before


@dataclass(frozen=True)
class Swaps:
    """How one model stands to each of the others."""

    beside: tuple[str, ...]  # each of these can be awake with it
    swap_seconds: dict[str, float]  # by the model that is evicted for it, once both have been started before


def estimate_cost(allotment: Allotment, *, stops: bool = False) -> SwapCost:
    """Return the time that a model takes to leave and to come back: by its sleep, unless it has none or `stops`."""
    return SwapCost(_estimate_leaving(allotment, stops=stops), _estimate_return(allotment, stops=stops))


def estimate_swaps(division: Division, allotment: Allotment) -> Swaps:
    """Return the models that fit beside this one, and the time of a swap to it from each of the rest."""
    left = {gpu: division.room[gpu] - held for gpu, held in division.sum_resident_bytes().items()}

    def fits(newcomer: Allotment | ProgramShare, other: Allotment | ProgramShare, held: int) -> bool:
        return all(newcomer.awake_bytes + held <= left[gpu] for gpu in newcomer.gpus if gpu in other.gpus)

    returns = {stops: _estimate_return(allotment, stops=stops) for stops in (False, True)}
    beside, swaps = [], {}
    for name, other in division.allotments.items():
        if other is allotment:
            continue
        if allotment.resident or other.resident or fits(allotment, other, other.awake_bytes):
            beside.append(name)
            continue
        # What a sleeper leaves on the GPU can itself be too much, and then it is stopped.
        leaving = _estimate_leaving(other, stops=not fits(allotment, other, other.asleep_bytes))
        swaps[name] = round(leaving + returns[not fits(other, allotment, allotment.asleep_bytes)], 1)
    for share in division.programs.values():
        if allotment.resident or share.resident or fits(allotment, share, share.awake_bytes):
            beside.append(share.name)
        else:
            swaps[share.name] = round(_STOP_SECONDS + returns[not fits(share, allotment, allotment.asleep_bytes)], 1)
    return Swaps(tuple(beside), swaps)


def _estimate_leaving(allotment: Allotment, *, stops: bool) -> float:
    plan = allotment.model.plan
    if stops or not allotment.level or not plan.sleep:
        return _STOP_SECONDS
    return 0.1 + plan.memory.weights_bytes / GIB * plan.sleep.sleep_seconds_per_gib


def _estimate_return(allotment: Allotment, *, stops: bool) -> float:
    plan = allotment.model.plan
    gib, is_unified = plan.memory.weights_bytes / GIB, plan.facts.machine.unified
    sleep = None if stops or not allotment.level else plan.sleep
    if sleep and not is_unified:
        return 0.1 + gib * sleep.wake_seconds_per_gib
    loader = plan.settings.load_format or plan.settings.load_strategy or ""
    loading = gib * (_UNIFIED_SECONDS_PER_GIB.get(loader, _MAPPED_SECONDS_PER_GIB) if is_unified else _SECONDS_PER_GIB)
    earlier = () if allotment.model.options.hardware else history.read_starts(plan.facts)
    if sleep:
        return 0.1 + (earlier[-1].phases.get("loading weights", loading) if earlier else loading)
    if earlier:  # one that filled the compile caches says little of the next
        return min(start.seconds for start in earlier[-2:])
    if plan.facts.engine.packaging:
        return _PROGRAM_START_SECONDS + loading
    preloads = None if allotment.model.options.image else plan.facts.engine.preloads(plan)
    return (_SPARE_START_SECONDS if preloads and preloads.forks else _START_SECONDS) + loading
