"""Chooses among the plans that different engines offer for one model."""

from collections.abc import Sequence
from dataclasses import replace

from sparkserve.core.plan import VERDICTS, Plan

_REASONS = ("it knows your flags", "its verdict is better", "a longer context fits")  # in the order of `_rank_plan`


def choose_best(plans: Sequence[Plan]) -> Plan:
    """Return the best plan. Where it beat another installed engine, its decision on the engine says why."""
    best = min(plans, key=_rank_plan)
    other = next((plan for plan in plans if plan is not best), None)
    if not other or not best.facts.release.install:
        return best
    ranks = zip(_REASONS, _rank_plan(best), _rank_plan(other), strict=True)
    better = (reason for reason, ours, theirs in ranks if ours < theirs)
    reason = next(better, "both would do, and its memory estimate is the better calibrated")
    why = f"{other.facts.engine_label} is installed too, but {reason}."
    return replace(best, decisions=tuple(replace(d, why=why) if d.setting == "engine" else d for d in best.decisions))


def _rank_plan(plan: Plan) -> tuple[int, int, int]:
    unknown_flags = sum(finding.code == "unknown-flag" for finding in plan.findings)
    return unknown_flags, VERDICTS.index(plan.verdict), -(plan.effective.context or 0)
