"""Shows what `pin`, `pull` and `outdated` did for each model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from sparkserve.cli import output
from sparkserve.cli.views.diff import encode_diff, summarize_diff
from sparkserve.cli.views.plan import EXIT_CODES
from sparkserve.cli.views.sections import Section, describe_error, show_sections
from sparkserve.core.finding import Finding, sort_findings
from sparkserve.core.plan import find_worst_verdict
from sparkserve.core.units import size
from sparkserve.library.pin_updates import Pinning, Step, Update
from sparkserve.library.pull import Pulled
from sparkserve.library.selection import Outcome

T = TypeVar("T")
_VERDICTS = {"fits": "fits", "tight": "is a tight fit on", "no": "does not fit"}


def show_updates(outcomes: Sequence[Outcome[Update]]) -> int:
    """Like the other two, it returns the exit code."""
    return show_sections(_describe_each(outcomes, _describe_update))


def show_pins(pinning: Pinning, *, moved: bool) -> int:
    lines = [
        output.sanitize(f"Pinned {name} at {release} in {pinning.path}.") for name, release in pinning.engines.items()
    ]
    sections = _describe_each(pinning.outcomes, lambda update: _describe_pin(update, moved))
    return show_sections(sections, Section({"engines": pinning.engines}, lines, pinning.findings))


def show_pulls(outcomes: Sequence[Outcome[Pulled]]) -> int:
    return show_sections(_describe_each(outcomes, _describe_pull))


def confirm_losses(updates: Sequence[Update]) -> bool:
    lines = dict.fromkeys(line for update in updates for line in _format_update(update))
    output.print_progress(
        *lines, *output.format_findings(sort_findings(loss for each in updates for loss in each.losses))
    )
    return output.confirm(f"Move {', '.join(update.subject.name for update in updates)} all the same?")


def _describe_each(outcomes: Sequence[Outcome[T]], describe: Callable[[T], Section]) -> dict[str, Section]:
    return {each.name: describe(each.result) if each.result else _describe_no_result(each) for each in outcomes}


def _describe_no_result(outcome: Outcome[T]) -> Section:
    if outcome.error:
        return describe_error(outcome.name, outcome.error, {"repos": []})
    return Section({"repos": []}, [output.sanitize(f"{outcome.name} is a folder, and needs nothing from the Hub.")])


def _describe_pull(pulled: Pulled) -> Section:
    repos, lines = [], []
    for each in pulled.repos:
        snapshot, total = each.snapshot, sum(file.size for file in each.snapshot.files.values())
        place = {"repo": str(each.repo), "role": each.role, "commit": snapshot.commit, "folder": str(snapshot.folder)}
        repos.append({**place, "bytes": total, "fetched_bytes": each.fetched_bytes})
        state = "now" if each.fetched_bytes else "already"
        lines.append(output.sanitize(f"{snapshot.label} is {state} cached ({size(total)})."))
    has_error = any(finding.level == "error" for finding in pulled.findings)
    return Section({"repos": repos}, lines, pulled.findings, int(has_error))


def _describe_pin(update: Update, moved: bool) -> Section:
    section, path = _describe_update(update), update.saved_to
    if not path and update.is_safe:  # it waits for a yes
        return Section(section.fields | {"path": None}, section.lines, section.findings, 1)
    if not path:
        message = f"The new revision of {update.subject.name} does not fit or would not work, so the pin stays."
        fix = "To judge it for another machine, add --hardware. To move it all the same, add --force."
        findings = [Finding("error", "does-not-fit", message, fix), *section.findings]
        return Section(section.fields | {"path": None}, section.lines, findings, EXIT_CODES["no"])
    lines = [output.sanitize(f"Pinned {step.repo} at {step.new.commit[:7]} in {path}.") for step in update.steps]
    return Section(section.fields | {"path": str(path)}, [*(section.lines if moved else ()), *lines], section.findings)


def _describe_update(update: Update) -> Section:
    fields = {
        "repos": [_encode_step(step) for step in update.steps],
        "verdict": find_worst_verdict(update.plans.values()) if update.plans else None,
    }
    return Section(fields, list(_format_update(update)), [*_list_refusals(update), *update.findings])


def _encode_step(step: Step) -> dict[str, Any]:
    return {
        "repo": str(step.repo),
        "role": step.role,
        "current": step.old and step.old.commit,
        "commit": step.new.commit,
        "moved": step.moves,
        "diff": step.changes and encode_diff(step.changes),
    }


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
    """As warnings, since nothing is wrong until the pin moves."""
    for plan in update.plans.values():
        yield from (replace(finding, level="warning") for finding in plan.findings if finding.level == "error")
