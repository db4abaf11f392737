"""Brings what earlier starts on this machine showed into the next plan."""

import os
from dataclasses import replace

from sparkserve.core.lesson import Change, Lesson
from sparkserve.core.options import Options
from sparkserve.core.plan import Decision, Facts, Request
from sparkserve.core.planned import PlanInputs
from sparkserve.core.rules import Rule
from sparkserve.planning import planner, policy
from sparkserve.store import history

_AMOUNTS_OF_MEMORY = ("memory_fraction", "kv_cache_bytes")
_SIZES = ("context", "sequences", "batched_tokens", *_AMOUNTS_OF_MEMORY)


def recall_lesson(facts: Facts, options: Options, inputs: PlanInputs) -> Lesson:
    if inputs.lessons and (on_trial := inputs.lessons.get(history.locate_lesson(facts))):
        return on_trial
    return history.read_lesson(facts) if is_about_here(options, inputs) else Lesson()


def is_about_here(options: Options, inputs: PlanInputs) -> bool:
    return not inputs.idle and not options.hardware


def apply_lesson(facts: Facts, request: Request, lesson: Lesson) -> tuple[Facts, Request]:
    if not lesson.changes and not lesson.overhead_bytes:
        return facts, request
    source = str(history.locate_lesson(facts))
    changes = [change for change in lesson.changes if change.setting not in _list_users_choices(request)]
    variables = (Rule(source, _explain_change(c), env={c.setting: str(c.value)}) for c in changes if c.is_variable)
    rulebook = replace(facts.rulebook, rules=(*facts.rulebook.rules, *variables))
    facts = replace(facts, rulebook=rulebook, overhead_correction=lesson.overhead_bytes)
    decisions = [Decision(c.setting, c.value, _explain_change(c), source) for c in changes if not c.is_variable]
    taught = replace(request, learned=(*request.learned, *decisions))
    # A size that worked once is no reason to refuse when less memory is free; the policy then picks a smaller one.
    has_sizes = any(each.setting in _SIZES for each in decisions)
    if has_sizes and not policy.fits(planner.plan_without_advice(facts, taught)):
        taught = replace(request, learned=(*request.learned, *(d for d in decisions if d.setting not in _SIZES)))
    return facts, taught


def _list_users_choices(request: Request) -> set[str]:
    """List the settings and variables that the user chose, and that a lesson must not override."""
    given = request.given.settings
    typed = given.memory_fraction or given.kv_cache_bytes or given.kv_cache_tokens
    sized = request.share_bytes or request.memory or typed
    asked = {"sequences": request.users, "kv_ram_bytes": request.keep_kv, **dict.fromkeys(_AMOUNTS_OF_MEMORY, sized)}
    return {*os.environ, *(setting for setting, value in asked.items() if value)}


def _explain_change(change: Change) -> str:
    return f"An earlier start here needed this. {change.why} {change.cost}".strip()
