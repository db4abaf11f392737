"""Shows what `pin`, `pull` and `outdated` did for each model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from msgspec import UNSET, Struct, UnsetType

from sparkserve.cli import output
from sparkserve.cli.output import Result
from sparkserve.cli.views.diff import DiffReport, report_diff, summarize_diff
from sparkserve.cli.views.plan import EXIT_CODES
from sparkserve.cli.views.sections import ModelsReport, describe_error, join_results
from sparkserve.core.finding import Finding, sort_findings
from sparkserve.core.plan import Verdict, find_worst_verdict
from sparkserve.core.units import size
from sparkserve.library.pin_updates import Pinning, Step, Update
from sparkserve.library.pull import Pulled
from sparkserve.library.selection import Outcome

T = TypeVar("T")
_VERDICTS = {"fits": "fits", "tight": "is a tight fit on", "no": "does not fit"}


class _Step(Struct):
    repo: str
    role: str
    current: str | None
    commit: str
    moved: bool
    diff: DiffReport | None


class _Update(Struct):
    repos: list[_Step]
    verdict: Verdict | None
    path: Path | UnsetType | None = UNSET  # of the lock that `pin` wrote


class _Repo(Struct):
    repo: str
    role: str
    commit: str | None
    folder: str
    bytes: int
    fetched_bytes: int


class _Repos(Struct):
    repos: list[_Repo]


class _Engines(Struct):
    engines: Mapping[str, str]


def describe_updates(outcomes: Sequence[Outcome[Update]]) -> Result[ModelsReport]:
    return join_results(_describe_each(outcomes, _describe_update))


def describe_pins(pinning: Pinning, *, moved: bool) -> Result[ModelsReport]:
    lines = [
        output.sanitize(f"Pinned {name} at {release} in {pinning.path}.") for name, release in pinning.engines.items()
    ]
    results = _describe_each(pinning.outcomes, lambda update: _describe_pin(update, moved))
    return join_results(results, Result(_Engines(pinning.engines), lines, pinning.findings))


def describe_pulls(outcomes: Sequence[Outcome[Pulled]]) -> Result[ModelsReport]:
    return join_results(_describe_each(outcomes, _describe_pull))


def confirm_losses(updates: Sequence[Update]) -> bool:
    lines = dict.fromkeys(line for update in updates for line in _format_update(update))
    output.print_progress(
        *lines, *output.format_findings(sort_findings(loss for each in updates for loss in each.losses))
    )
    return output.confirm(f"Move {', '.join(update.subject.name for update in updates)} all the same?")


def _describe_each(
    outcomes: Sequence[Outcome[T]], describe: Callable[[T], Result[object]]
) -> dict[str, Result[object]]:
    return {each.name: describe(each.result) if each.result else _describe_no_result(each) for each in outcomes}


def _describe_no_result(outcome: Outcome[T]) -> Result[object]:
    if outcome.error:
        return describe_error(outcome.name, outcome.error, _Repos([]))
    return Result(_Repos([]), [output.sanitize(f"{outcome.name} is on this machine, and needs nothing from the Hub.")])


def _describe_pull(pulled: Pulled) -> Result[object]:
    repos, lines = [], []
    for each in pulled.repos:
        snapshot, total = each.snapshot, sum(file.size for file in each.snapshot.files.values())
        repos.append(_Repo(str(each.repo), each.role, snapshot.commit, str(snapshot.folder), total, each.fetched_bytes))
        state = "now" if each.fetched_bytes else "already"
        lines.append(output.sanitize(f"{snapshot.label} is {state} cached ({size(total)})."))
    return Result(_Repos(repos), lines, pulled.findings, output.choose_exit_code(pulled.findings))


def _describe_pin(update: Update, moved: bool) -> Result[object]:
    path = update.saved_to
    result = _describe_update(update, path)
    if not path and update.is_safe:  # it waits for a yes
        return replace(result, exit_code=1)
    if not path:
        message = f"The new revision of {update.subject.name} does not fit or would not work, so the pin stays."
        fix = "To judge it for another machine, add --hardware. To move it all the same, add --force."
        findings = [Finding("error", "does-not-fit", message, fix), *result.findings]
        return replace(result, findings=findings, exit_code=EXIT_CODES["no"])
    lines = [output.sanitize(f"Pinned {step.repo} at {step.new.commit[:7]} in {path}.") for step in update.steps]
    return replace(result, lines=[*(result.lines if moved else ()), *lines])


def _describe_update(update: Update, path: Path | UnsetType | None = UNSET) -> Result[_Update]:
    verdict = find_worst_verdict(update.plans.values()) if update.plans else None
    report = _Update([*map(_report_step, update.steps)], verdict, path)
    return Result(report, list(_format_update(update)), [*_list_refusals(update), *update.findings])


def _report_step(step: Step) -> _Step:
    diff = report_diff(step.changes) if step.changes else None
    return _Step(str(step.repo), step.role, step.old.commit if step.old else None, step.new.commit, step.moves, diff)


def _format_update(update: Update) -> Iterator[str]:
    for step in update.steps:
        name, commit = output.sanitize(str(step.repo)), step.new.commit[:7]
        if not step.old:
            yield f"{name} is at {commit}, and is neither pinned nor cached."
        elif not step.moves:
            yield f"{name} {'is up to date' if step.may_move else 'stays'} at {commit}."
        else:
            yield f"{name} has moved from {step.old.commit[:7]} to {commit}."
            unread = "The two cannot be compared, since the files of one cannot be read."
            yield from output.hang_text("  ", summarize_diff(step.changes) if step.changes else unread)
    for name, plan in update.plans.items():
        context = f" at {plan.effective.context:,} tokens" if plan.verdict != "no" else ""
        fit = f"{_VERDICTS[plan.verdict]} this {plan.facts.machine.name} with {plan.facts.engine_label}{context}"
        yield from output.hang_text(
            "  ", f"At {plan.facts.checkpoint.snapshot.label.rpartition('@')[2]}, {name} {fit}."
        )


def _list_refusals(update: Update) -> Iterator[Finding]:
    """Yield the new plans' errors as warnings, since nothing is wrong until the pin moves."""
    for plan in update.plans.values():
        yield from (replace(finding, level="warning") for finding in plan.findings if finding.level == "error")
