"""Turns a failed start into another plan, and keeps what a good start showed."""

from dataclasses import dataclass, replace
from typing import Any

from sparkserve.core.plan import Plan
from sparkserve.core.rules import Rule, Rulebook
from sparkserve.core.settings import SETTING_NAMES
from sparkserve.planning import policy, rules
from sparkserve.planning.judge import NOISE_BYTES
from sparkserve.resolve import learned, plans
from sparkserve.resolve.options import Options
from sparkserve.runtime import readback, signatures
from sparkserve.runtime.diagnosis import Cause
from sparkserve.runtime.logs import Reader
from sparkserve.runtime.signatures import Retry
from sparkserve.store import lessons
from sparkserve.store.lessons import Change, Lesson

MOST_RETRIES = 2


@dataclass(frozen=True)
class Attempt:
    plan: Plan
    lesson: Lesson  # all that the plan rests on, which is kept if it works


def first(plan: Plan, options: Options) -> Attempt:
    return Attempt(plan, learned.recall(plan.facts, options))


def after(failed: Attempt, cause: Cause, log: Reader, options: Options) -> Attempt | None:
    """The first of the cause's fixes that changes the command, fits, and leaves the user's own settings alone."""
    lesson = _corrected(failed, log)
    for retry in cause.retry:
        values = _values(retry, cause, failed.plan)
        if values is None:
            continue
        changes = [Change(name, value, cause.why, retry.cost) for name, value in values.items()]
        trial = replace(lesson, changes=(*(old for old in lesson.changes if old.setting not in values), *changes))
        with learned.trying(failed.plan.facts, trial):
            plan = plans.again(failed.plan, options)
        # What the user gave outranks a lesson, so a fix that would touch it does not come through.
        holds = all(value_in(plan, name) == value for name, value in values.items())
        changed = differences(failed.plan, plan).keys()
        if holds and plan.verdict != "no" and (changed & values.keys() if values else changed):
            return Attempt(plan, trial)
    return None


def remember(worked: Attempt, log: Reader, options: Options) -> None:
    imagined = options.free_memory is not None or options.total_memory is not None
    lesson = worked.lesson if imagined else _corrected(worked, log)
    if learned.is_about_here(options) and lesson != learned.recall(worked.plan.facts, options):
        lessons.write(worked.plan.facts, lesson)


def value_in(plan: Plan, name: str) -> Any:
    return getattr(plan.settings, name) if name in SETTING_NAMES else plan.env.get(name)


def differences(old: Plan, new: Plan) -> dict[str, tuple[Any, Any]]:
    pairs = {name: (value_in(old, name), value_in(new, name)) for name in (*SETTING_NAMES, *new.env)}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _corrected(attempt: Attempt, log: Reader) -> Lesson:
    """Never below the estimate: on unified memory, one lucky start must not eat the host's reserve."""
    shortfall = readback.kv_shortfall(attempt.plan, log) or 0
    overhead = max(attempt.plan.facts.overhead_correction + shortfall, 0)
    return replace(attempt.lesson, overhead_bytes=overhead) if abs(shortfall) > NOISE_BYTES else attempt.lesson


def _values(retry: Retry, cause: Cause, plan: Plan) -> dict[str, Any] | None:
    """What a fix sets, or None where it does not apply."""
    rule = Rule("", when=retry.when, set=retry.set)
    facts = replace(plan.facts, rulebook=Rulebook((rule,)))
    values = rules.cure(facts, rule)
    if len(values) < len(retry.set) or not list(rules.holding(facts, plan.given, plan.effective)):
        return None
    for name, template in retry.to.items():
        text = signatures.fill(template, cause.values, None).replace(",", "")
        if not (text.isdecimal() and int(text)):
            return None
        values[name] = int(text)
    for name, factor in retry.scale.items():
        if not (now := getattr(plan.settings if name == "memory_fraction" else plan.effective, name)):
            return None
        values[name] = round(now * factor, 2) if isinstance(now, float) else max(int(now * factor), 1)
    if context := values.get("context"):
        values["context"] = max((rung for rung in policy.LADDER if rung <= context), default=context)
    return values | dict(retry.env)
