"""Keeps the decode rate that was measured with a plan, and finds it again for a plan that would run as fast."""

from sparkserve import disk
from sparkserve.core.plan import Plan
from sparkserve.store import rates
from sparkserve.store.rates import Rate

# These size the memory or read the answers, and leave one stream's rate as it is.
_WITHOUT_BEARING = {
    *("context", "sequences", "batched_tokens", "graph_batch", "prefix_caching", "text_only", "load_format"),
    *("memory_fraction", "kv_cache_bytes", "kv_cache_tokens", "state_slots", "state_ratio", "window_ratio"),
    *("load_strategy", "load_options", "tool_parser", "reasoning_parser", "effort_map", "chat_template"),
}


def recall_rate(plan: Plan) -> Rate | None:
    known = rates.read(plan.facts) if plan.facts.machine.detected else {}
    return known.get(_digest_setup(plan)) if known else None


def record_rate(plan: Plan, rate: Rate) -> None:
    rates.add(plan.facts, _digest_setup(plan), rate)


def _digest_setup(plan: Plan) -> str:
    settings = {name: value for name, value in plan.settings.chosen().items() if name not in _WITHOUT_BEARING}
    typed = [argument.words for argument in plan.given.arguments]  # one that has no setting may matter too
    return disk.digest_key((settings, typed, sorted(plan.given.env.items())))[:12]
