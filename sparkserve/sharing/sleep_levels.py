"""Chooses how each model frees its memory: by sleep where that is safe, and elsewhere by a stop."""

from sparkserve.core.plan import Plan
from sparkserve.core.planned import PlannedModel
from sparkserve.core.sleep import SleepMethod
from sparkserve.core.units import GIB, size
from sparkserve.sharing import room

# docs/performance.md gives the measurements behind these.
_SLEEPER_BYTES = 2 * GIB
_PINNED_COPIES = 1.5  # PyTorch rounds each block of pinned memory up to a power of two


def choose_level(model: PlannedModel, host_bytes: int) -> tuple[int, str]:
    """Return the sleep level and the reason for it. `host_bytes` is the RAM that other sleepers leave."""
    plan, asked, machine = model.plan, model.options.sleep_level, model.plan.facts.machine
    if model.options.resident:
        return 0, "It is resident."
    if asked == 0:
        return 0, "You asked for a stop."
    if model.options.hosts:
        return 0, f"It runs on {', '.join(model.options.hosts)}, and is stopped on all of them."
    if never_sleeps(plan):
        return 0, f"{plan.facts.engine.title} cannot be put to sleep."
    if not machine.gpus:
        return 0, "Only an engine on a GPU can sleep."
    if machine.unified and asked != 2:
        return (
            0,
            "On unified memory, level 1 frees no weights and can freeze the host. sleep_level = 2 is untried there.",
        )
    if "expandable_segments:True" in "".join(plan.env.values()):
        return 0, "Sleep does not work with PyTorch's expandable segments."
    light, deep = _find_method(plan, 1) if asked != 2 else None, _find_method(plan, 2)
    wanted, why = measure_host_bytes(plan), "You asked for level 2."
    if light and deep and not asked and _sum_seconds(deep) < _sum_seconds(light):
        return 2, f"{plan.facts.engine.title} reads its weights again sooner than it copies them to RAM and back."
    if light and wanted <= host_bytes:
        return 1, f"Asleep, its weights wait in {size(wanted)} of the host's RAM."
    if light:
        why = f"Level 1 would take {size(wanted)} of RAM, and {size(max(host_bytes, 0))} is left."
    return (2, why) if deep else (0, f"{plan.facts.engine_label} cannot wake it whole from sleep here.")


def never_sleeps(plan: Plan) -> bool:
    """Return True if the engine has no sleep on any machine. The demo engine only stands in for one that has."""
    traits = plan.facts.engine.traits
    return traits.abilities.production and not traits.find_sleep_method


def _find_method(plan: Plan, level: int) -> SleepMethod | None:
    find = plan.facts.engine.traits.find_sleep_method
    return find(plan, level) if find else None


def _sum_seconds(method: SleepMethod) -> float:
    return method.sleep_seconds_per_gib + method.wake_seconds_per_gib


def measure_host_bytes(plan: Plan) -> int:
    """Return the RAM that a model's weights take while it sleeps at level 1."""
    return int(_PINNED_COPIES * plan.memory.weights_bytes * plan.settings.gpus)


def measure_asleep_bytes(plan: Plan, level: int) -> int:
    """Return what a sleeping engine keeps: its CUDA context and graphs, and on unified memory all its RAM."""
    machine = plan.facts.machine
    kept_kv = plan.settings.kv_ram_bytes or 0 if machine.unified else 0
    return _SLEEPER_BYTES + room.measure_process_bytes(machine) + kept_kv if level else 0
