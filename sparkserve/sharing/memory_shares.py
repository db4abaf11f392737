"""The arithmetic of sharing a machine: what each model needs, how much room there is, and who gets what."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sparkserve.core.errors import InputError
from sparkserve.core.machine import VISIBLE, Machine
from sparkserve.core.options import Options
from sparkserve.core.plan import Decision, Plan
from sparkserve.core.planned import PlannedModel
from sparkserve.core.units import GIB, MIB
from sparkserve.planning import budget, policy
from sparkserve.resolve import machines, plans

_DISCRETE_SHARE = 0.94  # above a lone plan's share, since each model's own already allows for its error
PROCESS_BYTES = 4 * GIB  # of unified memory, for each engine's own processes; a profile allows for the first's
ROUNDING_BYTES = 128 * MIB


@dataclass(frozen=True)
class Need:
    fixed: int  # all but the KV pool
    most: int  # what it would take alone
    lean: Plan | None = None  # None where the amount is settled, by the user or for want of a KV pool
    users: int = 1
    context_is_asked: bool = False
    more_state: int = 0  # for the users beyond the first few

    def request(self, context: int) -> int:
        if not self.lean:
            return 0
        facts, settings = self.lean.facts, self.lean.effective
        context = settings.context or 1 if self.context_is_asked else min(context, settings.context or 1)
        return facts.engine.estimate(facts, replace(settings, context=context), 0).request_bytes

    def pool(self, context: int) -> int:
        return self.users * self.request(context) + self.more_state


def cap_pool(plan: Plan) -> Plan:
    """Where an engine's fraction is of free memory, a limit in tokens holds its pool to the model's share."""
    tokens = int(plan.memory.max_concurrency * (plan.effective.context or 0))
    has_flag = plan.facts.engine.flag_for("kv_cache_tokens", plan.facts.release.table)
    if not tokens or not has_flag or plan.settings.kv_cache_tokens:
        return plan
    why = "With more memory free than planned, the fraction alone would take the other models' share."
    decisions = (*plan.decisions, Decision("kv_cache_tokens", tokens, why, budget.POLICY))
    return replace(plan, settings=replace(plan.settings, kv_cache_tokens=tokens), decisions=decisions)


def find_common_machine(models: Sequence[PlannedModel]) -> Machine:
    described = {(m.options.hardware, m.options.total_memory, m.options.free_memory) for m in models}
    if len(described) > 1 or len({bool(model.plan.facts.machine.gpus) for model in models}) > 1:
        fix = "Give them the same hardware, total_memory and free_memory, and engines for the same device."
        raise InputError("These models are planned for different machines, so they cannot be together.", fix)
    widest = max((model.plan.facts.machine for model in models), key=lambda machine: len(machine.gpus))
    if not (widest.detected and widest.gpus):
        return widest
    return machines.describe_machine(replace(models[0].options, env={}), models[0].inputs)


def measure_need(model: PlannedModel) -> Need:
    options, plan, given = model.options, model.plan, model.plan.given.settings
    alone = plan.memory.used_bytes
    is_sized = isinstance(options.memory, int) or given.memory_fraction or given.kv_cache_bytes
    if is_sized or not plan.memory.request_bytes or not plan.facts.engine.traits.abilities.sized_pool:
        return Need(alone, alone)
    # The policy adds a draft, and state for many sequences, only where there is room. Neither counts as a need.
    if plan.settings.speculation and not options.draft and not given.speculation:
        plan = plans.replan(model, options=replace(options, draft="off")).plan
    memory, sequences = plan.memory, plan.effective.sequences or 1
    users, slot = options.users or 1, memory.state_bytes // (sequences + 1)
    few = given.sequences or min(options.users or budget.TYPICAL_USERS, budget.TYPICAL_USERS)
    state = (few + 1) * slot + few * memory.sequence_bytes
    fixed = memory.weights_bytes + memory.overhead_bytes + state + memory.error_bytes + ROUNDING_BYTES
    is_asked = bool(options.context or given.context)
    return Need(fixed, alone + ROUNDING_BYTES, plan, users, is_asked, max(users - few, 0) * slot)


def assign_gpus(
    models: Sequence[PlannedModel], needs: list[Need], machine: Machine, free: dict[int, int]
) -> list[list[int]]:
    """The GPUs of each. The largest model goes first, to the emptiest."""
    left, places = dict(free), [[gpu.index for gpu in model.plan.facts.machine.gpus] or [0] for model in models]
    movable = [machine.detected and VISIBLE not in model.options.env for model in models]
    for number in sorted(range(len(models)), key=lambda number: (movable[number], -needs[number].fixed)):
        if movable[number]:
            places[number] = sorted(sorted(left, key=lambda gpu: -left[gpu])[: len(places[number])])
        for gpu in places[number]:
            left[gpu] -= needs[number].fixed + needs[number].pool(budget.TYPICAL_CONTEXT)
    return places


def measure_room(machine: Machine, free: int, engines: int) -> int:
    if not machine.shares_host_memory:
        return int(_DISCRETE_SHARE * free)
    processes = PROCESS_BYTES * (engines - 1) if machine.unified else 0
    return min(
        int(budget.UNIFIED_SHARE * machine.total_bytes), free - machine.host_reserve_bytes - processes - GIB // 4
    )


def divide_room(needs: list[Need], room: int) -> list[int]:
    spare = room - sum(need.fixed for need in needs)
    reachable = (rung for rung in reversed(policy.LADDER) if sum(need.pool(rung) for need in needs) <= spare)
    context = next(reachable, policy.LADDER[0])
    pools = {number: need.pool(context) for number, need in enumerate(needs) if need.lean}
    shares = [need.fixed for need in needs]
    # Start with the models that reach their cap first, so that what they leave goes to the others.
    for number in sorted(pools, key=lambda number: (needs[number].most - needs[number].fixed) / pools[number]):
        part = min(spare * pools[number] // sum(pools.values()), needs[number].most - needs[number].fixed)
        shares[number] = max(shares[number] + part, MIB)
        spare -= part
        del pools[number]
    return shares


def confine_options(options: Options, machine: Machine, place: list[int], share: int | None) -> Options:
    options = replace(options, memory=share or options.memory)
    if not machine.detected or len(machine.gpus) < 2:
        return options
    devices = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", VISIBLE: ",".join(map(str, place))}
    return replace(options, gpus=len(place), env=devices | dict(options.env))
