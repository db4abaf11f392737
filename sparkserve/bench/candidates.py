"""The settings that are worth a trial on a plan, most promising first."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from sparkserve.bench import fidelity
from sparkserve.core.options import Workload
from sparkserve.core.plan import Plan
from sparkserve.core.planned import PlannedModel
from sparkserve.core.settings import DRAFT_SETTINGS
from sparkserve.planning import flag_checks, rules
from sparkserve.resolve import past_tunings, plans

Changes = dict[str, Any]
_HAZARDS = {"hybrid-draft-cache"}  # warnings of wrong answers that a short trial would not show


@dataclass(frozen=True)
class Aim:
    goal: str
    lossy: bool = False  # settings that change the answers may be tried


def list_offers(plan: Plan, aim: Aim, workload: Workload | None) -> list[tuple[str, Any]]:
    """List the settings and values to try on a plan: those that gain most first, the rest in the rules' order."""

    def rank(offer: tuple[str, Any]) -> int:
        if offer[0] not in DRAFT_SETTINGS:
            return 1 if offer[0] == "quantize" else 3
        if workload == "code" and not plan.settings.speculation:
            return 0  # where much is copied, a draft gains most, even under load
        return 4 if aim.goal == "throughput" and workload != "code" else 2

    holding = rules.list_matching(plan.facts, plan.given, plan.effective)
    found = [(setting, value) for rule in holding for setting, values in rule.trials.items() for value in values]
    if plan.facts.machine.gpus and plan.facts.engine.traits.quantizer:
        found.append(("quantize", "fp8"))  # an option and no setting, so no rule can offer it
    return sorted((each for each in found if aim.lossy or not fidelity.list_lossy(dict([each]))), key=rank)


def list_next_steps(
    baseline: PlannedModel, leader: Changes, aim: Aim, kernels: Mapping[str, str]
) -> Iterator[tuple[tuple[str, Any], Changes]]:
    """Yield each valid change to the best settings so far, `leader`, with all the changes that it amounts to.

    `kernels` are those that the leader ran on.
    """
    plan = _plan_changes(baseline, leader)
    for setting, value in list_offers(plan, aim, baseline.options.workload):
        if not _is_worth_trying(plan, setting, value, kernels):
            continue
        # A depth is good only for the draft that it was found with.
        changes = {name: old for name, old in leader.items() if (setting, name) != ("speculation", "draft_tokens")}
        changes[setting] = value
        other = _plan_changes(baseline, changes)
        if (
            setting in other.tuned
            and other.settings != plan.settings
            and past_tunings.is_no_worse(other, baseline.plan)
            and _list_hazards(other) <= _list_hazards(baseline.plan)
        ):
            yield (setting, value), changes


def _list_hazards(plan: Plan) -> set[str]:
    return {finding.code for finding in plan.findings} & _HAZARDS


def _plan_changes(baseline: PlannedModel, changes: Changes) -> Plan:
    """Return the baseline's plan with these changes.

    It uses the memory that the baseline saw, since the last trial's engine may not have given it back yet.
    """
    facts, inputs = baseline.plan.facts, replace(baseline.inputs, tuning=changes)
    return plans.plan_checkpoint(facts.checkpoint, baseline.options, inputs, facts.machine, facts.rulebook)


def _is_worth_trying(plan: Plan, setting: str, value: Any, kernels: Mapping[str, str]) -> bool:
    if setting in DRAFT_SETTINGS and plan.settings.load_format == "dummy":
        return False  # random weights accept no draft
    if setting == "quantize":
        return not plan.settings.quantization and not plan.settings.quantization_options
    if value in ("auto", "off"):
        return getattr(plan.settings, setting) is not None
    wanted, running = _normalize_name(value), _normalize_name(kernels.get(setting, ""))
    if value == getattr(plan.effective, setting) or (wanted and running.startswith(wanted)):
        return False
    if setting == "speculation":
        return flag_checks.is_known_draft(plan.facts, value)
    return rules.accepts(plan.facts, setting, value)


def _normalize_name(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name).lower())
