"""Allots GPUs, memory and a sleep level to models that take turns, and plans each within what it is given."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from sparkserve.core.errors import SparkserveError
from sparkserve.core.machine import Machine
from sparkserve.core.plan import Share
from sparkserve.core.planned import PlannedModel
from sparkserve.core.preloads import SPARE_BYTES
from sparkserve.core.units import MIB, size
from sparkserve.planning import fit, kept_kv, policy
from sparkserve.resolve import plans
from sparkserve.sharing import division, needs, room, sleep_levels
from sparkserve.sharing.allotments import Allotment, Division
from sparkserve.sharing.division import Claim, Portion
from sparkserve.sharing.needs import Need


def allot_memory(
    models: Sequence[PlannedModel],
    running: Mapping[str, Allotment] | None = None,
    earlier: Mapping[str, Allotment] | None = None,
    taken: Mapping[int, int] | None = None,
) -> Division:
    """Divide the machine among models that were each planned alone, and plan each once more within its share.

    A running model keeps its allotment unless its entry has changed. An earlier allotment is taken over without
    planning where the model, its share and its sleep level are as they were. `taken` is as for `divide_machine`.
    """
    if not models:
        return Division({}, {})
    machine = _leave_room_for_spare(room.find_common_machine(models), models)
    kept = {m.name: old for m in models if (old := (running or {}).get(m.name)) and _is_same_launch(old.alone, m)}
    levels, host_bytes = _choose_levels(models, kept, machine)
    kv_ram = _grant_kv_ram([model for model in models if model.name not in kept and levels[model.name][0]], host_bytes)
    claims = [_make_claim(model, levels[model.name][0], kept.get(model.name)) for model in models]
    allotments = {}
    for claim, portion in zip(claims, division.divide_machine(claims, machine, "swapping", taken), strict=True):
        name = claim.model.name
        if name in kept:
            allotments[name] = replace(kept[name], alone=claim.model)
        else:
            granted = replace(portion, share=replace(portion.share, kv_ram_bytes=kv_ram.get(name, 0)))
            allotments[name] = _allot_portion(claim, granted, *levels[name], (earlier or {}).get(name))
    return _refuse_misfits(allotments, machine, first=kept)


def shrink_allotment(allotment: Allotment, awake_bytes: int) -> Allotment:
    """Plan an allotment again so that it takes at most `awake_bytes`. Raises if the model cannot start with so few."""
    if awake_bytes >= allotment.awake_bytes:
        return allotment
    model, machine = allotment.model, allotment.model.plan.facts.machine
    if awake_bytes >= allotment.least_bytes:
        share = replace(model.inputs.share or Share(None), memory_bytes=awake_bytes - _measure_margin(machine))
        smaller = _with_plan(allotment, plans.replan(model, inputs=replace(model.inputs, share=share)))
        if policy.judge_memory(smaller.model.plan) != "no" and smaller.awake_bytes <= awake_bytes:
            return smaller
    least = f"It needs at least {size(allotment.least_bytes)}."
    message = f"{allotment.name} does not fit in the {size(max(awake_bytes, 0))} that is left. {least}"
    raise SparkserveError(message, "Free some of the GPU's memory, or ask for less context.", code=fit.NOT_TOGETHER)


def share_with_residents(models: Sequence[PlannedModel]) -> list[PlannedModel]:
    """Plan models for a program, such as llama-swap, that keeps the residents loaded and runs one other at a time."""
    machine = room.find_common_machine(models)
    claims = [Claim(model, needs.measure_need(model)) for model in models]
    pairs = list(zip(claims, division.divide_machine(claims, machine, "one at a time"), strict=True))
    left, extra = room.list_free_bytes(machine), room.measure_process_bytes(machine)
    largest_other = dict.fromkeys(left, 0)
    for claim, portion in pairs:
        for gpu in portion.gpus:
            if claim.model.options.resident:
                left[gpu] -= portion.memory_bytes + extra
            else:
                largest_other[gpu] = max(largest_other[gpu], portion.memory_bytes + extra)
    allotments = {}
    for claim, portion in pairs:
        # It may start at any time, so it is planned for the least memory that can then be free.
        own, is_resident = portion.memory_bytes + extra, claim.model.options.resident
        free = min(left[gpu] + own - largest_other[gpu] if is_resident else left[gpu] for gpu in portion.gpus)
        share = replace(portion.share, free_bytes=max(free, MIB))
        allotments[claim.model.name] = _allot_portion(claim, replace(portion, share=share), 0, "")
    if faults := _refuse_misfits(allotments, machine, first={}).faults:
        raise next(iter(faults.values()))
    return [each.model for each in allotments.values()]


def describe_launch(model: PlannedModel) -> object:
    """Return all of an entry that its running engine depends on: not the keys that only the gateway acts on."""
    facts = model.plan.facts
    snapshots = facts.checkpoint.snapshot, *(each.snapshot for each in facts.adapters)
    options = replace(model.options, ttl=None, aliases=(), resident=False)
    return options, facts.engine_label, [(each.folder, each.commit) for each in snapshots]


def _leave_room_for_spare(machine: Machine, models: Sequence[PlannedModel]) -> Machine:
    """Return the machine less the RAM of the gateway's spare process, if a model can have one."""
    if not any(not each.options.image and each.plan.facts.engine.preloads(each.plan) for each in models):
        return machine
    if machine.shares_host_memory:
        return machine.with_memory(free=machine.free_bytes - SPARE_BYTES)
    return replace(machine, host_free_bytes=machine.host_free_bytes - SPARE_BYTES)


def _is_same_launch(old: PlannedModel, new: PlannedModel) -> bool:
    return describe_launch(old) == describe_launch(new)


def _choose_levels(
    models: Sequence[PlannedModel], kept: Mapping[str, Allotment], machine: Machine
) -> tuple[dict[str, tuple[int, str]], int]:
    """Return each model's sleep level and the reason, and the RAM that is left. The running come first."""
    host = machine.host_free_bytes - machine.host_total_bytes // 10 - len(models) * room.PROCESS_BYTES
    host -= sum(sleep_levels.measure_host_bytes(each.model.plan) for each in kept.values() if each.level == 1)
    host -= sum((kept[m.name].model if m.name in kept else m).plan.settings.kv_ram_bytes or 0 for m in models)
    host -= _sum_host_bytes([kept[m.name].model if m.name in kept else m for m in models])
    levels = {name: (each.level, each.sleep_reason) for name, each in kept.items()}
    for model in (model for model in models if model.name not in kept):
        levels[model.name] = sleep_levels.choose_level(model, host)
        if levels[model.name][0] == 1:
            host -= sleep_levels.measure_host_bytes(model.plan)
    return levels, host


def _sum_host_bytes(models: Sequence[PlannedModel]) -> int:
    """Return the RAM that awake models hold beside a discrete GPU: every resident's, and the largest other's."""
    residents = sum(each.plan.memory.host_bytes for each in models if each.options.resident)
    return residents + max((each.plan.memory.host_bytes for each in models if not each.options.resident), default=0)


def _grant_kv_ram(sleepers: Sequence[PlannedModel], host_bytes: int) -> dict[str, int]:
    """Give the RAM that the sleepers' weights leave to those that hold conversations, in order, for their KV."""
    granted = {}
    for model in sleepers:
        options, plan = model.options, model.plan
        is_wanted = options.workload in ("chat", "code") and options.keep_kv is None
        if is_wanted and not plan.facts.machine.unified and not kept_kv.find_obstacle(plan):
            granted[model.name] = kept_kv.size_ram(plan, host_bytes)
            host_bytes -= granted[model.name]
    return granted


def _make_claim(model: PlannedModel, level: int, running: Allotment | None) -> Claim:
    asleep = sleep_levels.measure_asleep_bytes(model.plan, level)
    if not running:
        return Claim(model, needs.measure_need(model), asleep)
    used = running.model.plan.memory.used_bytes
    return Claim(model, Need(used, used), asleep, running.gpus)


def _allot_portion(
    claim: Claim, portion: Portion, level: int, reason: str, earlier: Allotment | None = None
) -> Allotment:
    alone = claim.model
    inputs = replace(alone.inputs, share=portion.share, sleep_level=level)
    if earlier and earlier.model.inputs == inputs and _is_planned_alike(earlier.alone, alone):
        model = earlier.model
    else:
        model = plans.replan(alone, inputs=inputs)
    least = claim.need.least + _measure_margin(alone.plan.facts.machine)
    return _with_plan(Allotment(model, alone, portion.gpus, 0, least, claim.asleep_bytes, level, reason), model)


def _with_plan(allotment: Allotment, model: PlannedModel) -> Allotment:
    """Return the allotment with another plan, and with the sizes and the sleep level that follow from it."""
    plan = model.plan
    awake = plan.memory.used_bytes + room.measure_process_bytes(plan.facts.machine)
    allotment = replace(allotment, model=model, awake_bytes=awake, least_bytes=min(allotment.least_bytes, awake))
    if allotment.level and not plan.sleep:
        reason = f"{plan.facts.engine_label} cannot wake it whole from sleep with the settings that its share needs."
        return replace(allotment, asleep_bytes=0, level=0, sleep_reason=reason)
    return allotment


def _is_planned_alike(old: PlannedModel, new: PlannedModel) -> bool:
    def describe(model: PlannedModel) -> tuple[object, ...]:
        plan = model.plan
        return model.options, plan.settings, plan.env, plan.memory, plan.facts.release.install, plan.findings

    return _is_same_launch(old, new) and describe(old) == describe(new)


def _measure_margin(machine: Machine) -> int:
    """Return the most that an engine takes beyond its share: its processes, and a fraction that is rounded up."""
    return room.measure_process_bytes(machine) + machine.total_bytes // 2000


def _refuse_misfits(allotments: Mapping[str, Allotment], machine: Machine, first: Mapping[str, Allotment]) -> Division:
    """Leave out those that do not fit beside the residents. Of residents, those in `first` and then the earlier win."""
    rooms = room.measure_room_by_gpu(machine, room.list_free_bytes(machine))
    left, has_residents, faults = dict(rooms), False, {}
    residents = [each for each in allotments.values() if each.resident]
    for each in sorted(allotments.values(), key=lambda each: (not each.resident, each.name not in first)):
        has_room = not has_residents or all(each.awake_bytes <= left[gpu] for gpu in each.gpus)
        if not has_room or policy.judge_memory(each.model.plan) == "no":
            held = ", ".join(f"{other.name} {size(other.awake_bytes)}" for other in residents if other is not each)
            message = f"{each.name} does not fit beside the resident models ({held or 'none'})."
            fix = "Give a resident less context or memory, or take `resident` off one."
            faults[each.name] = SparkserveError(message, fix, code=fit.NOT_TOGETHER)
        elif each.resident:
            has_residents = True
            left |= {gpu: left[gpu] - each.awake_bytes for gpu in each.gpus}
    return Division({name: each for name, each in allotments.items() if name not in faults}, rooms, faults)
