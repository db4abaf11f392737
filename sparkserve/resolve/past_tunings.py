"""Brings what `tune` measured on this machine into a plan."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from msgspec import structs

from sparkserve.core.finding import Finding
from sparkserve.core.lesson import Lesson
from sparkserve.core.options import DRAFT_METHODS, Options
from sparkserve.core.plan import VERDICTS, Decision, Facts, Plan, Request
from sparkserve.core.planned import PlanInputs
from sparkserve.core.settings import DRAFT_SETTINGS, SETTING_NAMES
from sparkserve.planning import planner
from sparkserve.resolve import past_starts
from sparkserve.store import tunings
from sparkserve.store.tunings import TunedSetup, Winner

_SOURCE = "measured here"
_QUANTIZING = ("quantization", "quantization_options")  # the settings that the option `quantize` turns into


def plan_with_tuning(facts: Facts, request: Request, options: Options, inputs: PlanInputs) -> Plan:
    """With the tuned settings, where they hold and cost neither context nor the verdict."""
    lesson = past_starts.recall_lesson(facts, options, inputs)
    if inputs.tuning is not None:
        return _plan_with_changes(inputs.tuning, "On trial.", facts, request, lesson)
    plain = _plan_with_changes({}, "", facts, request, lesson)
    if options.hardware:
        return plain
    if not (winner := tunings.read(plain.facts, options.workload).winner):
        return _note_other_tunings(plain, options)
    then, now = winner.circumstances, describe_setup(plain, options)
    if (then.gpus, then.dummy) != (now.gpus, now.dummy):
        return _note_omission(plain, "tuning-unused", "they were measured with other weights or another number of GPUs")
    if now.quantize not in (then.quantize, winner.changes.get("quantize") or then.quantize or "off"):
        return _note_omission(plain, "tuning-unused", "they were measured with another --quantize")
    now = structs.replace(now, quantize=then.quantize)
    changes = {name: value for name, value in winner.changes.items() if name not in DRAFT_SETTINGS or then == now}
    made = _plan_with_changes(changes, _explain_winner(winner), facts, request, lesson)
    if is_no_worse(made, plain):
        return made
    return _note_omission(
        plain, "tuning-unused", "with these options and this much memory they would not fit or not run"
    )


def is_no_worse(made: Plan, plain: Plan) -> bool:
    shorter = (made.effective.context or 0) < (plain.effective.context or 0)
    wider = made.settings.gpus > plain.settings.gpus
    return not shorter and not wider and VERDICTS.index(made.verdict) <= VERDICTS.index(plain.verdict)


def describe_setup(plain: Plan, options: Options) -> TunedSetup:
    settings, dummy = plain.settings, plain.settings.load_format == "dummy"
    return TunedSetup(settings.gpus, dummy, settings.speculation, options.users, options.quantize)


def _plan_with_changes(changes: Mapping[str, Any], why: str, facts: Facts, request: Request, lesson: Lesson) -> Plan:
    # The policy sizes other settings by the draft, so a tuned draft goes into the request, as the user's would.
    # That would let it outrank the user's choice or a lesson, so it is dropped here where there is one.
    draft = changes.get("speculation")
    if draft and (draft not in DRAFT_METHODS or _is_draft_settled(request, lesson)):
        draft, changes = None, {name: value for name, value in changes.items() if name not in DRAFT_SETTINGS}
    # So does quantizing, which each release spells in its own way.
    quantize = None if request.quantize or request.given.settings.quantization else changes.get("quantize")
    changes = {name: value for name, value in changes.items() if name in SETTING_NAMES and name != "speculation"}
    ours = [Decision(name, None if value == "auto" else value, why, _SOURCE) for name, value in changes.items()]
    request = replace(request, draft=draft or request.draft, learned=(*request.learned, *ours))
    request = replace(request, quantize=quantize or request.quantize)
    made = planner.make_plan(*past_starts.apply_lesson(facts, request, lesson))

    cited = {each.setting: each for each in made.decisions if each in ours}
    for each in made.decisions:
        if (draft and each.setting == "speculation") or (quantize and each.setting in _QUANTIZING):
            cited[each.setting] = replace(each, why=why, source=_SOURCE)
        elif changes.get(each.setting) == "auto" and each.value in (None, "auto"):
            cited[each.setting] = Decision(each.setting, "auto", why, _SOURCE)
    decisions = tuple(cited.get(each.setting, each) for each in made.decisions)
    tuned = {"quantize" if quantize and setting in _QUANTIZING else setting for setting in cited}
    return replace(made, decisions=decisions, tuned=frozenset(tuned))


def _is_draft_settled(request: Request, lesson: Lesson) -> bool:
    is_learned = any(change.setting in DRAFT_SETTINGS for change in lesson.changes)
    return bool(request.draft or request.given.settings.speculation or is_learned)


def _explain_winner(winner: Winner) -> str:
    cost = f" Against the untuned plan it has {winner.fidelity}." if winner.fidelity else ""
    gain = f"the plan was {winner.gain:.0%} faster with {winner.workload}"
    return f"Measured here: tuned for {winner.goal}, {gain}.{cost}"


def _note_other_tunings(plain: Plan, options: Options) -> Plan:
    if old := tunings.find_outdated(plain.facts, options.workload):
        return _note_omission(plain, "tuning-outdated", f"they were measured for {old.about}")
    if others := tunings.list_tuned_workloads(plain.facts):
        names = " and ".join(f"--workload {each}" if each else "no --workload" for each in others)
        return _note_omission(plain, "tuning-unused", f"they were measured with {names}")
    return plain


def _note_omission(plain: Plan, code: str, reason: str) -> Plan:
    note = Finding(
        "note",
        code,
        f"The tuned settings are left out: {reason}.",
        "Measure again, with these options: sparkserve tune MODEL",
    )
    return replace(plain, findings=(*plain.findings, note))
