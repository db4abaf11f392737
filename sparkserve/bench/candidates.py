"""The settings that are worth a trial on a plan, most promising first."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from sparkserve.core.plan import Plan
from sparkserve.core.settings import DRAFT_SETTINGS
from sparkserve.planning import rules, spelling
from sparkserve.resolve import plans, tuned
from sparkserve.resolve.options import Options

Changes = dict[str, Any]


def offered(plan: Plan, goal: str) -> list[tuple[str, Any]]:
    """In the order of the rules, but a draft matters most to one stream and least to many."""
    holding = rules.holding(plan.facts, plan.given, plan.effective)
    found = [(setting, value) for rule in holding for setting, values in rule.trials.items() for value in values]
    return sorted(found, key=lambda each: (each[0] in DRAFT_SETTINGS) == (goal == "throughput"))


def after(
    baseline: Plan, leader: Changes, goal: str, options: Options, kernels: Mapping[str, str]
) -> Iterator[tuple[tuple[str, Any], Changes]]:
    """Each valid step from the leader, with all the changes that it amounts to. `kernels` are those that it ran on."""
    plan = _planned(baseline, leader, options)
    for setting, value in offered(plan, goal):
        if not _is_news(plan, setting, value, kernels):
            continue
        # A depth is good only for the draft that it was found with.
        changes = {name: old for name, old in leader.items() if (setting, name) != ("speculation", "draft_tokens")}
        changes[setting] = value
        other = _planned(baseline, changes, options)
        if setting in tuned.in_force(other) and other.settings != plan.settings and tuned.is_no_worse(other, baseline):
            yield (setting, value), changes


def _planned(baseline: Plan, changes: Changes, options: Options) -> Plan:
    """With the memory that the baseline saw, since the last trial's engine may not have given it back yet."""
    facts = baseline.facts
    with tuned.trying(changes):
        return plans.for_checkpoint(facts.checkpoint, options, facts.machine, facts.rulebook)


def _is_news(plan: Plan, setting: str, value: Any, kernels: Mapping[str, str]) -> bool:
    if setting in DRAFT_SETTINGS and plan.settings.load_format == "dummy":
        return False  # random weights accept no draft
    if value in ("auto", "off"):
        return getattr(plan.settings, setting) is not None
    if value == getattr(plan.effective, setting) or _plain(kernels.get(setting, "")).startswith(_plain(value) or "?"):
        return False
    if setting == "speculation":
        return spelling.draft_is_known(plan.facts, value)
    return rules.accepts(plan.facts, setting, value)


def _plain(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name).lower())
