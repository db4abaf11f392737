"""Turns a failed start into another plan, and keeps what a good start showed."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from sparkserve.core.errors import SparkserveError
from sparkserve.core.finding import Finding
from sparkserve.core.lesson import Change, Lesson
from sparkserve.core.plan import Plan
from sparkserve.core.planned import PlannedModel
from sparkserve.core.rules import Rule, Rulebook
from sparkserve.core.settings import SETTING_NAMES
from sparkserve.diagnosis import signatures
from sparkserve.diagnosis.causes import Cause, Failure
from sparkserve.diagnosis.signatures import WITHOUT_DRAFT, WITHOUT_KEPT_KV, Retry
from sparkserve.planning import fit, policy, rules
from sparkserve.planning.judge import NOISE_BYTES
from sparkserve.resolve import past_starts, plans
from sparkserve.runtime.log_reader import LogReader
from sparkserve.runtime.supervisor import EngineProcess
from sparkserve.startup import plan_vs_log
from sparkserve.store import history

# The causes that more free memory may cure.
_OUT_OF_MEMORY = (
    *("memory-guard", "memory-in-use", "memory-moved", "no-room-for-kv", "kv-too-small", "weights-do-not-fit"),
    *("out-of-memory", "compile-out-of-memory", "warm-up-out-of-memory", "host-out-of-memory"),
)


def is_out_of_memory(error: SparkserveError) -> bool:
    """Return True if a start failed, or was refused, for lack of free memory."""
    cause = error.cause if isinstance(error, Failure) else None
    return (cause.code if cause else error.code) in (*_OUT_OF_MEMORY, *fit.CODES)


@contextlib.contextmanager
def blame_stall(process: EngineProcess, *, is_users_limit: bool) -> Iterator[None]:
    """Turn a start's timeout into a Failure that is retried, if the plan took a shortcut that can hang."""
    try:
        yield
    except SparkserveError as error:
        if error.code != "timeout" or isinstance(error, Failure) or is_users_limit:
            raise
        plan = process.launch.plan
        ours = {name: value for name, value in plan.env.items() if name not in plan.given.env}
        for known in (each for each in signatures.load_signatures() if each.code == "stalled"):
            undoing = (fix for fix in known.retry if any(ours.get(name, new) != new for name, new in fix.env.items()))
            if fixes := tuple(undoing):
                cause = Cause("cause", "error", known.code, known.why, known.fix, error.message, retry=fixes)
                raise Failure(error.message, [cause], process.server.log, code=error.code) from None
        raise


def explain_plain_start(failure: Failure) -> Finding:
    evidence = failure.cause.evidence if failure.cause else failure.message
    return Finding("warning", "spare-failed", f"The start from a spare failed, so a plain one follows.\n  {evidence}")


def find_cause(failure: Failure, failed: PlannedModel, is_last_retry: bool) -> Cause | None:
    """Return the cause of a failed start, if anything can be tried against it.

    Whatever went wrong, a draft that sparkserve chose may be to blame. Going without it is the last of the fixes, or
    the first where only one more start is left. KV that was kept unasked goes just before it.
    """
    cause, plan = failure.cause, failed.plan
    unknown = Cause("symptom", "error", failure.code, "Its log gives no cause.", "", failure.message)
    if plan.settings.kv_ram_bytes and not plan.settings.kv_disk_bytes and not is_out_of_memory(failure):
        cause = replace(cause or unknown, retry=(*(cause or unknown).retry, WITHOUT_KEPT_KV))
    if not plan.settings.speculation or plan.given.settings.speculation or failed.options.draft:
        return cause if cause and cause.retry else None
    cause = cause or unknown
    return replace(cause, retry=(WITHOUT_DRAFT, *cause.retry) if is_last_retry else (*cause.retry, WITHOUT_DRAFT))


def plan_retry(failed: PlannedModel, cause: Cause, log: LogReader) -> PlannedModel | None:
    """Plan with the cause's first fix that changes the command, fits, and leaves the user's settings alone."""
    lesson, path = _correct_overhead(failed, log), history.locate_lesson(failed.plan.facts)
    for retry in cause.retry:
        values = _compute_values(retry, cause, failed.plan)
        if values is None:
            continue
        changes = [Change(name, value, cause.why, retry.cost) for name, value in values.items()]
        trial = replace(lesson, changes=(*(old for old in lesson.changes if old.setting not in values), *changes))
        model = plans.replan(failed, inputs=replace(failed.inputs, lessons={path: trial}))
        # What the user gave outranks a lesson, so a fix that would touch it does not come through.
        holds = all(_get_value(model.plan, name) == value for name, value in values.items())
        changed = _list_differences(failed.plan, model.plan).keys()
        if holds and model.plan.verdict != "no" and (changed & values.keys() if values else changed):
            return model
    return None


def explain_retry(cause: Cause, failed: PlannedModel, better: PlannedModel, number: int, most: int) -> Finding:
    differences = _list_differences(failed.plan, better.plan)
    is_draft_dropped = failed.plan.settings.speculation and not better.plan.settings.speculation
    changes = ", ".join(
        f"{name} {'unset' if after is None else after}{'' if before is None else f' (was {before})'}"
        for name, (before, after) in differences.items()
    )
    how = f"without the draft that sparkserve chose: {changes}" if is_draft_dropped else f"with {changes}"
    message = f"The start failed. {cause.why}\n  {cause.evidence}\nRetry {number} of {most}, {how}."
    return Finding("warning", "retry", message)


def list_costs(model: PlannedModel, since: PlannedModel | None = None) -> list[Finding]:
    """Warn of each lesson in use that costs speed. Every start does so, so that none is forgotten."""
    named_already = _recall_lesson(since).changes if since else ()
    fix = f"Once the cause is mended, delete {history.locate_lesson(model.plan.facts)}"
    return [
        Finding(
            "warning",
            "slower",
            f"THIS COSTS SPEED: {change.setting} is {'unset' if change.value is None else change.value}. {change.cost}",
            fix,
        )
        for change in _recall_lesson(model).changes
        if change.cost and _get_value(model.plan, change.setting) == change.value and change not in named_already
    ]


def remember_lesson(worked: PlannedModel, log: LogReader) -> None:
    options, facts = worked.options, worked.plan.facts
    is_imagined = options.free_memory is not None or options.total_memory is not None
    lesson = _recall_lesson(worked) if is_imagined else _correct_overhead(worked, log)
    if past_starts.is_about_here(options, worked.inputs) and lesson != history.read_lesson(facts):
        history.write_lesson(facts, lesson)


def _recall_lesson(model: PlannedModel) -> Lesson:
    return past_starts.recall_lesson(model.plan.facts, model.options, model.inputs)


def _correct_overhead(model: PlannedModel, log: LogReader) -> Lesson:
    """Return the lesson with the overhead that the log shows.

    It is never below the estimate: on unified memory, one lucky start must not eat the host's reserve.
    """
    lesson, shortfall = _recall_lesson(model), plan_vs_log.measure_kv_shortfall(model.plan, log) or 0
    overhead = max(model.plan.facts.overhead_correction + shortfall, 0)
    return replace(lesson, overhead_bytes=overhead) if abs(shortfall) > NOISE_BYTES else lesson


def _get_value(plan: Plan, name: str) -> Any:
    return getattr(plan.settings, name) if name in SETTING_NAMES else plan.env.get(name)


def _list_differences(old: Plan, new: Plan) -> dict[str, tuple[Any, Any]]:
    pairs = {name: (_get_value(old, name), _get_value(new, name)) for name in (*SETTING_NAMES, *new.env)}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _compute_values(retry: Retry, cause: Cause, plan: Plan) -> dict[str, Any] | None:
    """Return the settings and variables that a fix sets, or None where it does not apply."""
    rule = Rule("", when=retry.when, set=retry.set)
    facts = replace(plan.facts, rulebook=Rulebook((rule,)))
    values = rules.choose_settings(facts, rule)
    if len(values) < len(retry.set) or not list(rules.list_matching(facts, plan.given, plan.effective)):
        return None
    for name, template in retry.to.items():
        text = signatures.fill_template(template, cause.values.get, None).replace(",", "")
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
