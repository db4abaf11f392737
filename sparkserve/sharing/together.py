"""Divides one machine's memory among models that are to run at once.

Each model gets what it cannot do without. The rest is KV cache, shared out so that all reach the same context. The
ordinary planner then plans each within its share, and its verdict is the one that counts.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from sparkserve.core.finding import Finding, sort_findings
from sparkserve.core.plan import Plan
from sparkserve.core.planned import PlannedModel
from sparkserve.core.units import MIB, size
from sparkserve.placement import nodes
from sparkserve.planning import fit, policy
from sparkserve.resolve import lineup, plans
from sparkserve.sharing import memory_shares
from sparkserve.sharing.memory_shares import Need


def plan_lineup(names: Sequence[str], values: Mapping[str, Any], *, at_once: bool) -> lineup.Lineup:
    """What `plan` shows: one model, which may span machines, or several that share this one."""
    alone = lineup.plan_entries(names, values)
    if nodes.is_spread(alone.models, at_once) or len(alone.models) == 1:
        return alone
    return replace(alone, models=divide_memory(alone.models))


def divide_memory(models: Sequence[PlannedModel], *, any_order: bool = False) -> list[PlannedModel]:
    """Plan each for the memory that those before it leave; with `any_order`, for what all the others leave."""
    if len(models) < 2 or any(model.plan.verdict == "no" for model in models):
        return list(models)
    machine = memory_shares.find_common_machine(models)
    needs = [memory_shares.measure_need(model) for model in models]
    free = {gpu.index: gpu.free_bytes for gpu in machine.gpus} or {0: machine.free_bytes}
    places = memory_shares.assign_gpus(models, needs, machine, free)
    shares = [need.most for need in needs]
    rooms = {gpu: memory_shares.measure_room(machine, free[gpu], sum(gpu in place for place in places)) for gpu in free}
    for gpu, room in rooms.items():
        here = [number for number, place in enumerate(places) if gpu in place]
        for number, share in zip(
            here, memory_shares.divide_room([needs[number] for number in here], room), strict=True
        ):
            shares[number] = min(shares[number], share)

    divided: list[PlannedModel] = []
    taken = list(shares)
    for number, (model, need, place) in enumerate(zip(models, needs, places, strict=True)):
        others = [other for other in range(len(models) if any_order else number) if other != number]
        extra = memory_shares.PROCESS_BYTES if machine.unified else 0
        left = min(free[gpu] - sum(taken[other] + extra for other in others if gpu in places[other]) for gpu in place)
        options = memory_shares.confine_options(model.options, machine, place, shares[number] if need.lean else None)
        inputs = replace(model.inputs, shares_memory=options.memory != model.options.memory)
        alone_in_rest = replace(options, free_memory=max(left, MIB))
        plan = memory_shares.cap_pool(plans.replan(model, options=alone_in_rest, inputs=inputs).plan)
        if policy.judge_memory(plan) == "no":
            gpu = min(place, key=rooms.__getitem__)
            here = [number for number, other in enumerate(places) if gpu in other]
            plan = _refuse_plan(plan, {models[number].name: needs[number] for number in here}, rooms[gpu])
        else:
            taken[number] = plan.memory.used_bytes
        divided.append(PlannedModel(plan, options, inputs))
    return divided


def replan_in_turn(model: PlannedModel) -> PlannedModel:
    """Once the models before it are running, plan its share for the memory that they really left."""
    if model.options.hardware or model.options.free_memory is not None:
        return model
    return replace(model, plan=memory_shares.cap_pool(plans.replan(model).plan))


def _refuse_plan(plan: Plan, needs: dict[str, Need], room: int) -> Plan:
    least = {name: need.fixed + need.request(policy.LADDER[0]) for name, need in needs.items()}
    parts = ", ".join(f"{name} {size(count)}" for name, count in least.items())
    message = (
        f"These models do not fit this {plan.facts.machine.name} together. They need at least "
        f"{size(sum(least.values()))} ({parts}); {size(max(room, 0))} is safe to use."
    )
    fix = "Leave one out, ask for less context or memory, or let them take turns: sparkserve serve"
    rest = [finding for finding in plan.findings if finding.code not in fit.CODES]
    return replace(plan, findings=sort_findings([Finding("error", fit.NOT_TOGETHER, message, fix), *rest]))
