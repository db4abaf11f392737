"""Plans a second start with the parsers that a server's own answers call for, and judges whether it did better."""

import shlex
from dataclasses import replace

from sparkserve.core.finding import Finding
from sparkserve.core.lesson import Change, Lesson
from sparkserve.core.planned import PlannedModel
from sparkserve.planning.parsers import REASONING, TOOLS, list_readers
from sparkserve.resolve import past_starts, plans
from sparkserve.runtime.probe.parsing import Parsing
from sparkserve.startup import parser_advice
from sparkserve.store import history


def plan_trial(model: PlannedModel, parsing: Parsing) -> PlannedModel | None:
    """Return the model with other parsers, or None if none is worth a start. A parser that the user typed stays."""
    lesson = _recall_lesson(model)
    changes = [
        change
        for change in _list_changes(model, parsing)
        if getattr(model.plan.given.settings, change.setting) is None
        and change.value != getattr(model.plan.settings, change.setting)
        and (change.setting, change.value) not in lesson.failed_parsers
    ]
    if not changes:
        return None
    kept = (old for old in lesson.changes if all(old.setting != new.setting for new in changes))
    trial = _plan_with_lesson(model, replace(lesson, changes=(*kept, *changes)))
    return trial if trial.plan.verdict != "no" and _list_differences(model, trial) else None


def is_better(after: Parsing, before: Parsing) -> bool:
    """Return True if something was parsed, and fewer replies were refused or held calls or thinking as text."""

    def count_faults(parsing: Parsing) -> int:
        return sum(bool(each.raw_call or each.refusal) for each in parsing.tool_replies) + bool(parsing.leak)

    # A wrong parser may swallow a call, so silence is no proof.
    has_calls = any(each.calls for each in after.tool_replies)
    is_proven = has_calls or (after.thinking == "separate" and before.thinking == "leaks")
    return is_proven and count_faults(after) < count_faults(before)


def plan_return(model: PlannedModel, trial: PlannedModel) -> PlannedModel:
    """Return the model as it first started, with a lesson that keeps later starts from trying those parsers again."""
    lesson = _recall_lesson(model)
    failed = (*lesson.failed_parsers, *_list_differences(model, trial).items())
    return _plan_with_lesson(model, replace(lesson, failed_parsers=failed))


def explain_trial(model: PlannedModel, trial: PlannedModel, parsing: Parsing) -> Finding:
    faults = "\n".join(finding.message for finding in parser_advice.list_findings(parsing, model.plan))
    message = f"{faults}\nStarting again with {_describe_differences(model, trial)}."
    flags = parser_advice.spell_parsers(trial.plan, _list_differences(model, trial))
    fix = f"If that works, later starts here use it. For emit or another machine, add: -- {shlex.join(flags)}"
    return Finding("note", "parser-retry", message, fix if flags else "")


def explain_return(model: PlannedModel, trial: PlannedModel) -> Finding:
    message = f"It did no better with {_describe_differences(model, trial)}, so it starts as it was planned."
    return Finding("note", "parser-retry", message)


def _list_changes(model: PlannedModel, parsing: Parsing) -> list[Change]:
    changes, raw = [], next((each for each in parsing.tool_replies if each.raw_call), None)
    if raw and not raw.content.strip():
        return [Change(REASONING, None, "The reasoning parser took a tool call for thinking.")]
    # A parser that reads calls streamed or unstreamed has the right format, and so has one that the text fits.
    call = raw.raw_call if raw and not any(each.calls for each in parsing.tool_replies) else ""
    for setting, text, what in ((TOOLS, call, "Tool calls"), (REASONING, parsing.leak, "Thoughts")):
        names = list_readers(model.plan.facts, setting, text) if text else []
        if names and getattr(model.plan.settings, setting) not in names:
            changes.append(Change(setting, names[0], f"{what} came back as text, in this parser's format."))
    return changes


def _recall_lesson(model: PlannedModel) -> Lesson:
    return past_starts.recall_lesson(model.plan.facts, model.options, model.inputs)


def _plan_with_lesson(model: PlannedModel, lesson: Lesson) -> PlannedModel:
    """Plan with the memory that was free before the first start, whose engine may still hold it."""
    facts = model.plan.facts
    inputs = replace(model.inputs, lessons={history.locate_lesson(facts): lesson})
    plan = plans.plan_checkpoint(facts.checkpoint, model.options, inputs, facts.machine, facts.rulebook)
    return PlannedModel(plan, model.options, inputs)


def _list_differences(model: PlannedModel, trial: PlannedModel) -> dict[str, str | None]:
    parsers = {setting: getattr(trial.plan.settings, setting) for setting in (TOOLS, REASONING)}
    return {setting: name for setting, name in parsers.items() if name != getattr(model.plan.settings, setting)}


def _describe_differences(model: PlannedModel, trial: PlannedModel) -> str:
    kinds = {setting.replace("_", " "): name for setting, name in _list_differences(model, trial).items()}
    return " and ".join(f"the {kind} {name}" if name else f"no {kind}" for kind, name in kinds.items())
