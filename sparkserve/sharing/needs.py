"""Measures the memory that a model needs, from the plan that it has alone."""

from dataclasses import dataclass, replace

from sparkserve.core.plan import Plan, Request
from sparkserve.core.planned import PlannedModel
from sparkserve.core.units import MIB
from sparkserve.planning import budget, policy
from sparkserve.resolve import plans

_ROUNDING_BYTES = 128 * MIB


@dataclass(frozen=True)
class Need:
    """The memory that a model needs on each of its GPUs, in bytes."""

    fixed: int  # all but the KV pool
    most: int  # what it would take alone
    base_plan: Plan | None = (
        None  # with no optional draft; None where the user, or the want of a pool, fixes the amount
    )
    users: int = 1
    context_is_asked: bool = False
    more_state: int = 0  # for the users beyond the first few
    movable: int = 0  # of `fixed`, the weights that its plan can leave in the host's RAM

    @property
    def least(self) -> int:
        """The bytes for one request of the shortest context that the model may be given."""
        return self.fixed + self.size_request(policy.LADDER[0])

    def size_request(self, context: int) -> int:
        """Return the pool for one request of this context, or of the one that the user asked for."""
        if not self.base_plan:
            return 0
        facts, settings = self.base_plan.facts, self.base_plan.effective
        context = settings.context or 1 if self.context_is_asked else min(context, settings.context or 1)
        return facts.engine.estimate(facts, replace(settings, context=context), 0).request_bytes

    def size_pool(self, context: int) -> int:
        """Return the pool for all the model's users at this context."""
        return self.users * self.size_request(context) + self.more_state


def measure_need(model: PlannedModel) -> Need:
    options, plan, given = model.options, model.plan, model.plan.given.settings
    alone = plan.memory.used_bytes
    is_sized = isinstance(options.memory, int) or given.memory_fraction or given.kv_cache_bytes
    is_sized = is_sized or (given.kv_cache_tokens and plan.facts.engine.traits.abilities.exact_sizes)
    if is_sized or not plan.memory.request_bytes or not plan.facts.engine.traits.abilities.sized_pool:
        return Need(alone, alone)
    # The policy adds a draft, and state for many sequences, only where there is room. Neither counts as a need.
    if plan.settings.speculation and not options.draft and not given.speculation:
        # A draft that a tuning, a lesson or a rule chose leaves no plan without it.
        plan = plan.without_draft or plans.replan(model, options=replace(options, draft="off")).plan
    memory, sequences = plan.memory, plan.effective.sequences or 1
    users, slot = options.users or 1, memory.state_bytes // (sequences + 1)
    few = given.sequences or min(options.users or budget.TYPICAL_USERS, budget.TYPICAL_USERS)
    state = (few + 1) * slot + few * memory.sequence_bytes
    fixed = memory.weights_bytes + memory.overhead_bytes + state + memory.error_bytes + _ROUNDING_BYTES
    fixed -= budget.measure_loader_bytes(plan) + memory.optional_bytes
    is_asked = bool(options.context or given.context)
    can_offload = plan.settings.gpu_layers and given.gpu_layers is None and not plan.facts.machine.shares_host_memory
    movable = memory.weights_bytes if can_offload else 0
    return Need(fixed, alone + _ROUNDING_BYTES, plan, users, is_asked, max(users - few, 0) * slot, movable)


def limit_to_wanted_pool(model: PlannedModel, need: Need) -> Need:
    """Lower the most that a model takes to its full context and a pool for its users, where alone it fills the GPU."""
    plan, options, memory = model.plan, model.options, model.plan.memory
    if not need.base_plan or (options.memory == "max" and options.resident):
        return need
    pool = budget.size_wanted_pool(plan.facts, Request(users=options.users), plan.effective, memory)
    wanted = memory.used_bytes - max(memory.kv_bytes, 0) + pool + memory.error_bytes - budget.measure_loader_bytes(plan)
    return replace(need, most=min(need.most, max(wanted, need.fixed) + _ROUNDING_BYTES))
