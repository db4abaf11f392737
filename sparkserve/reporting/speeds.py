"""The speed to expect of a plan: as it was measured on this machine, or else estimated."""

from sparkserve import disk
from sparkserve.core.plan import Plan
from sparkserve.planning.speed import Speed, estimate_speed
from sparkserve.store import history
from sparkserve.store.history import Rate

# These size the memory or read the answers, and leave one stream's rate as it is.
_NO_EFFECT_ON_RATE = {
    *("context", "sequences", "batched_tokens", "graph_batch", "prefix_caching", "text_only", "load_format"),
    *("memory_fraction", "kv_cache_bytes", "kv_cache_tokens", "state_slots", "state_ratio", "window_ratio"),
    *("load_strategy", "load_options", "tool_parser", "reasoning_parser", "effort_map", "chat_template"),
    *("prompt_cache_mib", "checkpoints", "shared_kv", "projector"),
}


def expect_speed(plan: Plan) -> Speed | None:
    if rate := recall_rate(plan):
        return Speed(round(rate.tok_s, 1), round(rate.low, 1), round(rate.high, 1), "measured", rate.load)
    return estimate_speed(plan)


def recall_rate(plan: Plan) -> Rate | None:
    """Return the decode rate that was measured here with a plan that runs as fast as this one."""
    known = history.read_rates(plan.facts) if plan.facts.machine.detected else {}
    return known.get(_digest_setup(plan)) if known else None


def record_rate(plan: Plan, rate: Rate) -> None:
    history.add_rate(plan.facts, _digest_setup(plan), rate)


def _digest_setup(plan: Plan) -> str:
    settings = {name: value for name, value in plan.settings.chosen().items() if name not in _NO_EFFECT_ON_RATE}
    typed = [argument.words for argument in plan.given.arguments]  # one that has no setting may matter too
    return disk.digest_key((settings, typed, sorted(plan.given.env.items())))[:12]
