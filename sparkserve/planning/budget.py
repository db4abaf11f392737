"""How much memory a plan takes: most of a discrete GPU, but only what it needs of memory shared with the host."""

from collections.abc import Iterator
from dataclasses import replace

from sparkserve.core.finding import Finding
from sparkserve.core.grant import Grant
from sparkserve.core.plan import POLICY, Decision, Facts, Memory, Plan, Request
from sparkserve.core.settings import Settings
from sparkserve.core.units import GIB, plural, size
from sparkserve.planning import rules, tasks

TYPICAL_CONTEXT = 32768
TYPICAL_USERS = 4

_DISCRETE_SHARE = 0.92
_DISCRETE_MOST = 0.95
_DISCRETE_MARGIN_BYTES = GIB // 2  # for an engine whose sizes are known beforehand
UNIFIED_SHARE = 0.85
# Such a request is over once it has been read, so the pool holds only the longest one and the batch in hand.
_ONE_PASS_TASKS = ("embed", "rerank", "classify")
_TYPICAL_BATCH = 8192
_MOST_SLEEPING_POOL_BYTES = 32 * GIB  # on GB10, a wake worked with 37 GiB and crashed with 78 (vllm#50011)
_POOL_SLACK = 1.25
_COMPILER_BYTES = 6 * GIB
_ROUNDING_BYTES = GIB // 4


def size_wanted_pool(facts: Facts, request: Request, effective: Settings, memory: Memory) -> int:
    """Return the pool for the users' requests at full length, or with no users, for one such or four typical ones."""
    if facts.checkpoint.is_encoder:  # none, or the one batch that the engine insists on
        return memory.request_bytes * (effective.kv_cache_tokens or 0) // (effective.context or 1)
    sequences = (effective.sequences or 1) * memory.sequence_bytes
    if request.users:
        return request.users * memory.request_bytes
    if facts.checkpoint.task in _ONE_PASS_TASKS:
        context = effective.context or 1
        return memory.request_bytes * (context + (effective.batched_tokens or _TYPICAL_BATCH)) // context
    is_capped = not facts.machine.gpus or facts.checkpoint.task != "generate"
    context = min(TYPICAL_CONTEXT, effective.context or 1) if is_capped else TYPICAL_CONTEXT
    typical = tasks.estimate_memory(facts, replace(effective, context=context), 0).request_bytes
    return max(memory.request_bytes, TYPICAL_USERS * typical, sequences)


def grant_memory(facts: Facts, request: Request, effective: Settings, probe: Memory, digits: int) -> Grant | None:
    """Return the memory that the engine may take, or None if no flag limits it. `probe` is any estimate of it."""
    machine, engine = facts.machine, facts.engine
    if not _can_limit_memory(facts):
        return None
    base, free = engine.fraction_base(machine), machine.free_bytes
    fixed = probe.weights_bytes + probe.overhead_bytes + probe.state_bytes
    need = fixed + int(size_wanted_pool(facts, request, effective, probe) * _POOL_SLACK) + probe.error_bytes
    amount = request.share_bytes or request.memory
    if isinstance(amount, int):
        limit = amount - probe.outside_bytes
        opening = "Its share beside the other models is" if request.share_bytes else "You asked for"
        why = f"{opening} {size(amount)}."
        if request.given.settings.kv_cache_bytes:
            why = "Only for the check at start-up, since your flag sizes the KV pool."
    elif machine.shares_host_memory:
        limit = int(min(UNIFIED_SHARE * machine.total_bytes, free - machine.host_reserve_bytes)) - probe.outside_bytes
        why = f"The most that is safe: the host keeps at least {size(free - limit - probe.outside_bytes)}."
    elif engine.traits.abilities.exact_sizes:
        limit = free - _DISCRETE_MARGIN_BYTES
        why = f"All but {size(_DISCRETE_MARGIN_BYTES)} of the {size(free)} that is free."
    else:
        share = _DISCRETE_MOST if request.memory == "max" else _DISCRETE_SHARE
        usable = min(base, free)
        limit = int(min(share * usable, free - probe.outside_bytes - GIB // 4))
        why = f"{limit / usable:.0%} of the {size(free)} that is free."
    is_encoder = facts.checkpoint.is_encoder
    takes_only_need = (
        (machine.shares_host_memory or is_encoder) and amount is None and need - probe.outside_bytes < limit
    )
    if takes_only_need:
        why = _explain_need(facts, request)

    most = fixed + _MOST_SLEEPING_POOL_BYTES - probe.outside_bytes
    if machine.unified and request.sleep_level and most < (need - probe.outside_bytes if takes_only_need else limit):
        limit, takes_only_need = most, False
        why = f"A pool of {size(_MOST_SLEEPING_POOL_BYTES)}, since waking a larger one has crashed on unified memory."
    return Grant(limit, why, probe, need - probe.outside_bytes if takes_only_need else None, digits)


def cut_to_grant(request: Request, plan: Plan, grant: Grant | None) -> Memory | None:
    """Return the estimate with the pool that a grant has room for, where exact sizes exceed it, so that it is refused.

    Sizes that the user typed are held only to an amount that was asked for, and otherwise to what is free.
    """
    memory, given = plan.memory, request.given.settings
    if not grant or not plan.facts.engine.traits.abilities.exact_sizes:
        return None
    is_firm = request.share_bytes or isinstance(request.memory, int) or given.kv_cache_tokens is None
    excess = memory.used_bytes - memory.outside_bytes - grant.limit_bytes
    if not is_firm or excess <= 0:
        return None
    pool = memory.kv_bytes - excess
    return replace(memory, kv_bytes=pool, request_bytes=max(memory.request_bytes, memory.kv_bytes))


def measure_loader_bytes(plan: Plan) -> int:
    """Return the memory that a plan spends on a loader which the user did not ask for, and so could do without."""
    if not plan.settings.load_format or plan.given.settings.load_format:
        return 0
    matching = rules.list_matching(plan.facts, plan.given, plan.effective)
    return rules.sum_overhead([rule for rule in matching if "load_format" in rule.when])


def cap_pool(plan: Plan) -> Decision | None:
    """Return a limit in tokens that holds the pool to its estimate, for an engine whose fraction is of free memory."""
    tokens = int(plan.memory.max_concurrency * (plan.effective.context or 0))
    has_flag = plan.facts.engine.flag_for("kv_cache_tokens", plan.facts.release.table)
    if not tokens or not has_flag or plan.settings.kv_cache_tokens:
        return None
    why = "With more memory free than planned, the fraction alone would take the other models' share."
    return Decision("kv_cache_tokens", tokens, why, POLICY)


def check_asked_memory(request: Request, plan: Plan) -> Iterator[Finding]:
    """Refuse a --memory that the plan cannot keep to."""
    asked, given, memory = request.memory, request.given.settings, plan.memory
    if not isinstance(asked, int):
        return
    option = f"--memory {size(asked)}"
    if not _can_limit_memory(plan.facts):
        message = f"{option} cannot be kept to: here {plan.facts.engine_label} has no flag that limits its memory."
        yield Finding("error", "bad-memory", message, "Leave --memory out. A shorter --context takes less.")
    elif given.memory_fraction or given.kv_cache_bytes:
        message = f"{option} is left out, since your flags after -- give the engine {size(memory.used_bytes)}."
        yield Finding("warning", "memory-unused", message, "Give only one of the two.")
    elif plan.verdict == "no":  # its own finding says why
        return
    elif asked > memory.total_bytes:
        message = f"{option} is more than the {size(memory.total_bytes)} of this {plan.facts.machine.name}."
        yield Finding("error", "bad-memory", message, "Ask for less, or use --memory max.")
    elif memory.used_bytes > asked + _ROUNDING_BYTES:
        message = f"{option} cannot be kept to: the engine would take {size(memory.used_bytes)}."
        yield Finding("error", "bad-memory", message, "Ask for at least that, or leave --memory out.")


def _can_limit_memory(facts: Facts) -> bool:
    setting = "memory_fraction" if facts.machine.gpus else "kv_cache_bytes"
    return facts.engine.traits.abilities.exact_sizes or bool(facts.engine.flag_for(setting, facts.release.table))


def _explain_need(facts: Facts, request: Request) -> str:
    """Say why a plan takes only what it needs. No size is given, since the amount is rounded afterwards."""
    if facts.checkpoint.is_encoder:
        return "Only what it needs, since an encoder has no KV cache."
    if request.users:
        load = plural(request.users, "full request")
    elif facts.checkpoint.task in _ONE_PASS_TASKS:
        load = "one full request and a batch"
    else:
        load = f"one full request or {TYPICAL_USERS} typical ones"
    return f"Only what it needs for {load}, with a margin, since the host shares it."


def limit_compilers(facts: Facts, memory: Memory) -> Decision:
    jobs = min(max((facts.machine.free_bytes - memory.weights_bytes) // _COMPILER_BYTES, 1), 4)
    why = "A first start compiles kernels beside the loaded weights, and each compiler takes up to 8 GiB."
    return Decision("MAX_JOBS", str(jobs), why, "https://github.com/flashinfer-ai/flashinfer/issues/3634")
