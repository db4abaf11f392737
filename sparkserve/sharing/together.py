"""Plans models that are to run at once. Each is planned within its share, and that verdict is the one that counts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from sparkserve.core.finding import Finding
from sparkserve.core.machine import Machine
from sparkserve.core.options import Options
from sparkserve.core.planned import PlannedModel
from sparkserve.core.units import MIB, size
from sparkserve.placement import nodes
from sparkserve.planning import fit
from sparkserve.resolve import lineup, plans

if TYPE_CHECKING:
    from sparkserve.sharing.division import Claim


def plan_lineup(names: Sequence[str], overrides: Options, *, at_once: bool) -> lineup.Lineup:
    """Plan what `plan` shows: one model, which may span machines, or several that share this one."""
    alone = lineup.plan_entries(names, overrides)
    if nodes.is_spread(alone.models, at_once) or len(alone.models) == 1:
        return alone
    return replace(alone, models=divide_memory(alone.models))


def divide_memory(models: Sequence[PlannedModel], *, any_order: bool = False) -> list[PlannedModel]:
    """Plan each for the memory that those before it leave; with `any_order`, for what all the others leave."""
    if len(models) < 2 or any(model.plan.verdict == "no" for model in models):
        return list(models)
    from sparkserve.sharing import division, needs, room  # the plan of one model need not load them

    machine = room.find_common_machine(models)
    claims = [division.Claim(model, needs.measure_need(model)) for model in models]
    portions = division.divide_machine(claims, machine, "together")
    free, extra = room.list_free_bytes(machine), room.measure_process_bytes(machine)
    on_gpu = {gpu: [c for c, portion in zip(claims, portions, strict=True) if gpu in portion.gpus] for gpu in free}
    rooms = {gpu: room.measure_room(machine, free[gpu], len(on_gpu[gpu])) for gpu in free}
    refusals = {gpu: _explain_refusal(machine, on_gpu[gpu], rooms[gpu]) for gpu in free}
    left = dict(free)

    def take(gpus: Sequence[int], count: int) -> None:
        left.update({gpu: left[gpu] - count for gpu in gpus})

    for portion in portions if any_order else ():
        take(portion.gpus, portion.memory_bytes + extra)
    divided = []
    for model, portion in zip(models, portions, strict=True):
        if any_order:
            take(portion.gpus, -portion.memory_bytes - extra)
        share = replace(
            portion.share,
            free_bytes=max(min(left[gpu] for gpu in portion.gpus), MIB),
            refusal=refusals[min(portion.gpus, key=rooms.__getitem__)],
        )
        divided.append(placed := plans.replan(model, inputs=replace(model.inputs, share=share)))
        is_refused = share.refusal in placed.plan.findings
        take(portion.gpus, (portion.memory_bytes if is_refused else placed.plan.memory.used_bytes) + extra)
    return divided


def replan_in_turn(model: PlannedModel) -> PlannedModel:
    """Once the models before it are running, plan its share for the memory that they really left."""
    if not model.inputs.share or model.options.hardware or model.options.free_memory is not None:
        return model
    share = replace(model.inputs.share, free_bytes=None, refusal=None)
    return plans.replan(model, inputs=replace(model.inputs, share=share))


def _explain_refusal(machine: Machine, claims: Sequence["Claim"], room_bytes: int) -> Finding:
    least = {claim.model.name: claim.need.least for claim in claims}
    parts = ", ".join(f"{name} {size(count)}" for name, count in least.items())
    message = (
        f"These models do not fit this {machine.name} together. They need at least "
        f"{size(sum(least.values()))} ({parts}); {size(max(room_bytes, 0))} is safe to use."
    )
    fix = "Leave one out, ask for less context or memory, or let them take turns: sparkserve serve"
    return Finding("error", fit.NOT_TOGETHER, message, fix)
