"""How much memory a plan takes: most of a discrete GPU, but only what it needs of memory shared with the host."""

import math
from collections.abc import Iterator
from dataclasses import replace

from sparkserve.core.finding import Finding
from sparkserve.core.plan import Decision, Facts, Memory, Plan, Request
from sparkserve.core.settings import Settings
from sparkserve.core.units import GIB, MIB, plural, round_up, size
from sparkserve.planning import rules, tasks

POLICY = "default policy"
TYPICAL_CONTEXT = 32768
TYPICAL_USERS = 4

_DISCRETE_SHARE = 0.92
_DISCRETE_MOST = 0.95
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


def claim_memory(facts: Facts, request: Request, effective: Settings, probe: Memory, digits: int) -> Decision | None:
    """Return the setting that gives the engine its amount of memory. `probe` is an estimate at any amount."""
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

    if not machine.gpus:
        pool = min(limit, need if takes_only_need else limit) - fixed + probe.outside_bytes
        value = max(round_up(pool - 64 * MIB + 1, 64 * MIB), 64 * MIB)
        return Decision("kv_cache_bytes", value, why, POLICY)
    scale = 10**digits
    # An idle GPU reports a few MiB in use, which should not cost it a whole step.
    steps = math.floor(limit / base * scale + (1e-6 if machine.shares_host_memory else scale / 2000))
    if takes_only_need:
        steps = min(steps, math.ceil((need - probe.outside_bytes) / base * scale))
    fraction = min(max(steps, 1), scale) / scale
    return Decision("memory_fraction", fraction, f"{why} A fraction of {engine.fraction_of}.", POLICY)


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
    return bool(facts.engine.flag_for(setting, facts.release.table))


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
