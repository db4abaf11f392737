"""Gives each model of a gateway a seat: its GPUs, a plan within its share of them, and a way to sleep."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from sparkserve.core.command import LOOPBACK, is_loopback
from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.core.machine import Machine
from sparkserve.core.planned import DEFAULT_INPUTS, IDLE, PlanInputs, PlannedModel
from sparkserve.core.units import MIB, size
from sparkserve.placement import nodes, sites
from sparkserve.planning import fit, policy
from sparkserve.resolve import entries, lineup, plans
from sparkserve.sharing import memory_shares, sleep_levels
from sparkserve.sharing.allotments import Allotment, Division, find_sleep_method
from sparkserve.sharing.division import Claim, divide_gpu
from sparkserve.sharing.evictions import fits_beside
from sparkserve.sharing.memory_shares import Need
from sparkserve.store import servers


def plan_division(
    names: Sequence[str],
    values: Mapping[str, Any],
    inputs: PlanInputs = DEFAULT_INPUTS,
    running: Mapping[str, Allotment] | None = None,
) -> Division:
    """No names means those of sparkserve.toml. A running model keeps its seat unless its entry has changed.

    An entry that cannot be served is listed among the faults, and stops no other.
    """
    models: list[PlannedModel] = []
    faults: dict[str, SparkserveError] = {}
    for name in entries.choose_names(names):
        try:
            models.append(_plan_alone(name, values, inputs, models))
        except SparkserveError as error:
            faults[name] = error
            if seat := (running or {}).get(name):
                models.append(seat.alone)
    seating = _arrange_seats(models, running or {}) if models else Division({}, {})
    return replace(seating, faults=faults | dict(seating.faults))


def preview_division(names: Sequence[str], values: Mapping[str, Any]) -> Division:
    """While a gateway runs, the memory that its engines hold would be a new one's to give out."""
    seating = plan_division(names, values, IDLE if servers.find_gateway() else DEFAULT_INPUTS)
    if mistakes := [
        error for error in seating.faults.values() if isinstance(error, InputError) and not seating.allotments
    ]:
        raise mistakes[0]
    return seating


def share_with_residents(models: Sequence[PlannedModel]) -> list[PlannedModel]:
    """For a program that keeps the residents loaded, and runs one of the others at a time."""
    seating = _arrange_seats(models, {}, one_at_a_time=True)
    if seating.faults:
        raise next(iter(seating.faults.values()))
    planned = []
    for seat in seating.allotments.values():
        # It may start at any time, so it is planned for the least memory that can then be free.
        near = [
            other for other in seating.allotments.values() if other is not seat and set(other.gpus) & set(seat.gpus)
        ]
        held = sum(other.awake_bytes for other in near if other.resident)
        if seat.resident:
            held += max((other.awake_bytes for other in near if not other.resident), default=0)
        left = replace(seat.model.options, free_memory=max(seat.model.plan.facts.machine.free_bytes - held, MIB))
        planned.append(replace(seat.model, plan=memory_shares.cap_pool(plans.replan(seat.model, options=left).plan)))
    return planned


def _arrange_seats(
    models: Sequence[PlannedModel], running: Mapping[str, Allotment], *, one_at_a_time: bool = False
) -> Division:
    """With `one_at_a_time`, another program does the swapping: it stops each model before it starts the next."""
    machine = memory_shares.find_common_machine(models)
    kept = {m.name: seat for m in models if (seat := running.get(m.name)) and is_same_launch(seat.alone, m)}
    needs = [_settle_need(kept[m.name]) if m.name in kept else memory_shares.measure_need(m) for m in models]
    free = {gpu.index: gpu.free_bytes for gpu in machine.gpus} or {0: machine.free_bytes}
    places = memory_shares.assign_gpus(models, needs, machine, free)
    places = [list(kept[m.name].gpus) if m.name in kept else place for m, place in zip(models, places, strict=True)]
    levels = [(0, "") for _ in models] if one_at_a_time else _choose_levels(models, kept, machine)
    asleep = [sleep_levels.measure_asleep_bytes(m.plan, level) for m, (level, _) in zip(models, levels, strict=True)]

    # A seat includes its engine's processes. The room already allows for one engine's, so that is added back.
    extra = memory_shares.PROCESS_BYTES if machine.unified else 0
    room = {gpu: memory_shares.measure_room(machine, free[gpu], 1) + extra for gpu in free}
    shares = [need.most for need in needs]
    for gpu in room:
        here = [number for number, place in enumerate(places) if gpu in place]
        claims = [Claim(models[number], needs[number], asleep[number]) for number in here]
        found = divide_gpu(claims, room[gpu], extra, one_at_a_time=one_at_a_time)
        for number, share in zip(here, found, strict=True):
            shares[number] = min(shares[number], share)

    seats = {}
    for number, model in enumerate(models):
        if model.name in kept:
            seats[model.name] = replace(kept[model.name], alone=model)
            continue
        placed = _confine_model(model, machine, places[number], shares[number] if needs[number].lean else None)
        placed = _enable_sleep(placed, levels[number][0])
        awake = placed.plan.memory.used_bytes + extra
        seats[model.name] = Allotment(placed, model, tuple(places[number]), awake, asleep[number], *levels[number])
    # The engines round their fractions, and a model alone may take what `up` would give it.
    if not machine.shares_host_memory:
        room = {gpu: room[gpu] + max(free[gpu] - room[gpu], 0) // 2 for gpu in room}
    return _refuse_misfits(Division(seats, room), first=list(kept))


def is_same_launch(old: PlannedModel, new: PlannedModel) -> bool:
    """Whether a running engine is still what an entry asks for. The gateway alone acts on the keys left out."""

    def describe(model: PlannedModel) -> tuple[object, ...]:
        facts = model.plan.facts
        snapshots = facts.checkpoint.snapshot, *(each.snapshot for each in facts.adapters)
        options = replace(model.options, ttl=None, aliases=(), resident=False)
        return options, facts.engine_label, [(each.folder, each.commit) for each in snapshots]

    return describe(old) == describe(new)


def list_model_names(model: PlannedModel) -> dict[str, str | None]:
    """The names that a request may use. An adapter's comes with the name that the engine knows it by."""
    plan = model.plan
    typed = [value for each in plan.given.arguments if each.flag == plan.flags.served_name for value in each.values]
    own = [model.name, *model.options.aliases, *typed, *([] if model.options.name else [plan.facts.checkpoint.name])]
    pattern = plan.facts.engine.traits.adapters.request_name
    served = sites.place_locally(model).served_name
    return dict.fromkeys(own) | {
        name: pattern.format(model=served, adapter=name) for name in plan.settings.adapters or ()
    }


def _plan_alone(
    name: str, values: Mapping[str, Any], inputs: PlanInputs, earlier: Sequence[PlannedModel]
) -> PlannedModel:
    (model,) = lineup.plan_models([name], values, inputs)
    lineup.require_fit([model], force=False)
    if nodes.count_nodes(model.plan) > 1:
        raise InputError(f"{model.name} spans several machines.", "Serve it by itself: sparkserve up MODEL --hosts")
    for other in earlier:
        if shared := list_model_names(model).keys() & list_model_names(other).keys():
            message = f"{other.name} already answers to {min(shared)}."
            raise InputError(message, "Give each model its own name and aliases.", code="name-taken")
    if earlier:
        memory_shares.find_common_machine([earlier[0], model])
    return _drop_address(model)


def _drop_address(model: PlannedModel) -> PlannedModel:
    """The gateway gives the engine its address, so that nothing else can reach it."""
    plan = model.plan
    kept = sites.drop_host_and_port(plan).given.arguments
    options = replace(model.options, host=None, port=None, args=tuple(word for each in kept for word in each.words))
    is_changed = len(kept) < len(plan.given.arguments)
    model = plans.replan(model, options=options) if is_changed else replace(model, options=options)
    if not is_loopback(model.plan.given.value(plan.flags.host) or LOOPBACK):
        raise InputError(f"The engine's config file would put {model.name} on the network.", "Take its host out.")
    return model


def _settle_need(seat: Allotment) -> Need:
    used = seat.model.plan.memory.used_bytes
    return Need(used, used)


def _choose_levels(
    models: Sequence[PlannedModel], kept: Mapping[str, Allotment], machine: Machine
) -> list[tuple[int, str]]:
    host = machine.host_free_bytes - machine.host_total_bytes // 10 - len(models) * memory_shares.PROCESS_BYTES
    host -= sum(sleep_levels.measure_host_bytes(seat.model.plan) for seat in kept.values() if seat.level == 1)
    levels = []
    for model in models:
        if seat := kept.get(model.name):
            levels.append((seat.level, seat.sleep_reason))
            continue
        levels.append(sleep_levels.choose_level(model, host))
        if levels[-1][0] == 1:
            host -= sleep_levels.measure_host_bytes(model.plan)
    return levels


def _confine_model(model: PlannedModel, machine: Machine, place: list[int], share: int | None) -> PlannedModel:
    options = memory_shares.confine_options(model.options, machine, place, share)
    inputs = replace(model.inputs, shares_memory=options.memory != model.options.memory)
    return plans.replan(model, options=options, inputs=inputs)


def _enable_sleep(model: PlannedModel, level: int) -> PlannedModel:
    if not (method := find_sleep_method(model, level)):
        return model
    options = replace(model.options, args=(*model.options.args, *method.flags), env={**model.options.env, **method.env})
    return plans.replan(model, options=options, inputs=replace(model.inputs, sleeps=True))


def _refuse_misfits(seating: Division, first: Sequence[str]) -> Division:
    """Every seat must fit beside the residents. Where residents clash, those in `first` and then the earlier win."""
    admitted: dict[str, Allotment] = {}
    faults = {}
    for seat in sorted(seating.allotments.values(), key=lambda seat: (not seat.resident, seat.name not in first)):
        residents = [(other, other.awake_bytes) for other in admitted.values() if other.resident]
        has_room = not residents or fits_beside(seating.room, seat, residents)
        if has_room and policy.judge_memory(seat.model.plan) != "no":
            admitted[seat.name] = seat
            continue
        rivals = [other for other in seating.allotments.values() if other.resident and other is not seat]
        held = ", ".join(f"{other.name} {size(other.awake_bytes)}" for other in rivals) or "none"
        message = f"{seat.name} does not fit beside the resident models ({held})."
        fix = "Give a resident less context or memory, or take `resident` off one."
        faults[seat.name] = SparkserveError(message, fix, code=fit.NOT_TOGETHER)
    return Division({name: seat for name, seat in seating.allotments.items() if name in admitted}, seating.room, faults)
