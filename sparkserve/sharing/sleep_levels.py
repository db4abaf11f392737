"""How each model gives way: sleep where that is safe, and a stop elsewhere. And what a swap then costs."""

from dataclasses import dataclass

from sparkserve.core.plan import Plan
from sparkserve.core.planned import PlannedModel
from sparkserve.core.sleep import SleepMethod
from sparkserve.core.units import GIB, size
from sparkserve.sharing.allotments import Allotment, find_sleep_method
from sparkserve.sharing.memory_shares import PROCESS_BYTES
from sparkserve.store import starts

# docs/performance.md gives the measurements behind these.
_SLEEPER_BYTES = 2 * GIB
_PINNED_COPIES = 1.5  # PyTorch rounds each block of pinned memory up to a power of two
_STOP_SECONDS = 3
_START_SECONDS = 30
_LOAD_SECONDS_PER_GIB = {"discrete": 0.7, "unified": 9}


@dataclass(frozen=True)
class SwapCost:
    leave_seconds: float
    return_seconds: float  # once it has been started before


def choose_level(model: PlannedModel, host_bytes: int) -> tuple[int, str]:
    """The level and the reason for it. `host_bytes` is the RAM that other sleepers leave."""
    plan, asked, machine = model.plan, model.options.sleep_level, model.plan.facts.machine
    if model.options.resident:
        return 0, "It is resident."
    if asked == 0:
        return 0, "You asked for a stop."
    if not machine.gpus:
        return 0, "Only an engine on a GPU can sleep."
    if machine.unified and asked != 2:
        return (
            0,
            "On unified memory, level 1 frees no weights and can freeze the host. sleep_level = 2 is untried there.",
        )
    if "expandable_segments:True" in "".join(plan.env.values()):
        return 0, "Sleep does not work with PyTorch's expandable segments."
    light, deep = find_sleep_method(model, 1) if asked != 2 else None, find_sleep_method(model, 2)
    wanted, why = measure_host_bytes(plan), "You asked for level 2."
    if light and deep and not asked and _sum_seconds(deep) < _sum_seconds(light):
        return 2, f"{plan.facts.engine.title} reads its weights again sooner than it copies them to RAM and back."
    if light and wanted <= host_bytes:
        return 1, f"Asleep, its weights wait in {size(wanted)} of the host's RAM."
    if light:
        why = f"Level 1 would take {size(wanted)} of RAM, and {size(max(host_bytes, 0))} is left."
    return (2, why) if deep else (0, f"{plan.facts.engine_label} cannot wake it whole from sleep here.")


def _sum_seconds(method: SleepMethod) -> float:
    return method.sleep_seconds_per_gib + method.wake_seconds_per_gib


def measure_host_bytes(plan: Plan) -> int:
    return int(_PINNED_COPIES * plan.memory.weights_bytes * plan.settings.gpus)


def measure_asleep_bytes(plan: Plan, level: int) -> int:
    """The CUDA context and graphs stay; on unified memory, so do the engine's processes."""
    if not level:
        return 0
    return _SLEEPER_BYTES + (PROCESS_BYTES if plan.facts.machine.unified else 0)


def estimate_cost(seat: Allotment, *, stops: bool = False) -> SwapCost:
    plan = seat.model.plan
    gib, is_unified = plan.memory.weights_bytes / GIB, plan.facts.machine.unified
    loading = gib * _LOAD_SECONDS_PER_GIB["unified" if is_unified else "discrete"]
    if not stops and (method := find_sleep_method(seat.model, seat.level)):
        waking = loading if is_unified else gib * method.wake_seconds_per_gib
        return SwapCost(0.1 + gib * method.sleep_seconds_per_gib, 0.1 + waking)
    earlier = () if seat.model.options.hardware else starts.read(plan.facts)
    return SwapCost(_STOP_SECONDS, earlier[-1].seconds if earlier else _START_SECONDS + loading)
