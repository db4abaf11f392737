"""Shows the plans of one command's models."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import click
from msgspec import Struct

from sparkserve.cli import output
from sparkserve.cli.output import Result
from sparkserve.cli.views.plan import (
    EXIT_CODES,
    PLAN_COLUMNS,
    format_command,
    format_decisions,
    format_plan_cells,
    format_verdict,
    summarize_plan,
)
from sparkserve.core.finding import Finding
from sparkserve.core.plan import Plan, Verdict
from sparkserve.core.planned import PlannedModel
from sparkserve.core.units import size
from sparkserve.placement import nodes, sites
from sparkserve.planning import fit
from sparkserve.planning.draft_choice import LEFT_OUT
from sparkserve.resolve.lineup import DoesNotFit, Lineup, gather_findings, judge_lineup

if TYPE_CHECKING:  # a plan that is shown as text need not load the reports
    from sparkserve.reporting.reports import PlanReport


class NamedPlan(Struct):
    name: str
    report: PlanReport
    embeds = ("report",)


class LineupReport(Struct):
    verdict: Verdict  # the worst
    models: list[NamedPlan]
    findings: Sequence[Finding]


def describe_lineup(lineup: Lineup, *, listed: bool) -> Result[LineupReport | PlanReport | None]:
    """Return the result of `plan`. With `listed`, the JSON has a list of models even for one."""
    models = lineup.models
    exit_code = lineup.exit_code or EXIT_CODES[judge_lineup(models)]
    if nodes.count_nodes(models[0].plan) > 1:
        from sparkserve.reporting import reports

        lines = _format_cluster(models[0], reports.list_cluster_findings(models[0].plan))
        return Result(reports.report_model(models[0]), lines, lineup.findings, exit_code)
    report = _report_lineup(models, listed) if output.wants_json() else None
    return Result(report, _format_lineup(models), lineup.findings, exit_code)


@contextlib.contextmanager
def show_refusal(*, listed: bool) -> Iterator[None]:
    """End the command if the block raises DoesNotFit, and show the plans that were refused."""
    try:
        yield
    except DoesNotFit as refusal:
        output.print_progress(*_format_lineup(refusal.models), "To try all the same, add --force.")
        if output.wants_json():
            output.render(Result(_report_lineup(refusal.models, listed)))
        raise click.exceptions.Exit(refusal.exit_code) from None


def name_plans(models: Sequence[PlannedModel]) -> list[NamedPlan]:
    from sparkserve.reporting import reports

    return [NamedPlan(model.name, report) for model, report in zip(models, reports.report_models(models), strict=True)]


def fold_draft_notes(findings: Sequence[Finding], models: Sequence[PlannedModel]) -> Sequence[Finding]:
    """Replace several models' notes on drafts that were left out with one note, for the text. The JSON has them all."""
    names = [model.name for model in models if any(each.code == LEFT_OUT for each in model.plan.findings)]
    if len(names) < 2 or sum(each.code == LEFT_OUT for each in findings) < 2:
        return findings
    message, fix = f"Trained drafts are left out for {', '.join(names)}.", "To see why, run: sparkserve plan MODEL"
    return [*(each for each in findings if each.code != LEFT_OUT), Finding("note", LEFT_OUT, message, fix)]


def _report_lineup(models: Sequence[PlannedModel], listed: bool) -> LineupReport | PlanReport:
    plans = name_plans(models)
    return LineupReport(judge_lineup(models), plans, gather_findings(models)) if listed else plans[0].report


def _format_lineup(models: Sequence[PlannedModel]) -> Iterator[str]:
    findings = fold_draft_notes(gather_findings(models), models)
    if any(finding.code == fit.NOT_TOGETHER for finding in findings):  # the shares would only mislead
        yield _format_headline(models)
    else:
        yield from _summarize_lineup(models) if len(models) > 1 else summarize_plan(models[0].plan)
    if judge_lineup(models) != "no":
        for model, command in zip(models, sites.build_commands(models), strict=True):
            yield ""
            if len(models) > 1:
                facts = model.plan.facts
                yield click.style(output.sanitize(f"{model.name}: {facts.checkpoint.snapshot.label}"), bold=True)
            yield from [*format_decisions(model.plan), "", *format_command(command)]
    if findings:
        yield from ["", *output.format_findings(findings)]


def _format_headline(models: Sequence[PlannedModel]) -> str:
    names = output.sanitize(" + ".join(model.name for model in models))
    return f"{format_verdict(judge_lineup(models))}: {names} on {models[0].plan.facts.machine.name}"


def _summarize_lineup(models: Sequence[PlannedModel]) -> Iterator[str]:
    rows = [[each.name, size(each.plan.memory.used_bytes), *format_plan_cells(each.plan)] for each in models]
    yield from [_format_headline(models), "", *output.format_table(("MODEL", "TAKES", *PLAN_COLUMNS), rows)]
    if judge_lineup(models) != "no":
        yield from _sum_memory(models)


def _sum_memory(models: Sequence[PlannedModel]) -> Iterator[str]:
    """Yield the memory that the models take of each GPU. The first on a GPU was planned with all that is free."""
    plans_by_gpu: dict[int, list[Plan]] = {}
    for plan in (model.plan for model in models):
        for index in [gpu.index for gpu in plan.facts.machine.gpus] or [0]:
            plans_by_gpu.setdefault(index, []).append(plan)
    for index, plans in sorted(plans_by_gpu.items()):
        taken, first = sum(plan.memory.used_bytes for plan in plans), plans[0].memory
        where = f"On GPU {index}" if len(plans_by_gpu) > 1 else "Together"
        rest = "left to the host" if plans[0].facts.machine.shares_host_memory else "free"
        left = first.free_bytes - taken
        yield f"{where} they take {size(taken)} of the {size(first.free_bytes)} available; {size(left)} is {rest}."


def _format_cluster(model: PlannedModel, findings: Sequence[Finding]) -> Iterator[str]:
    yield from summarize_plan(model.plan)
    if model.plan.verdict != "no":
        yield from ["", *format_decisions(model.plan)]
        for rank, command in enumerate(sites.build_rank_commands(model)):
            title = f"Node {rank}" if rank else "Node 0, which serves the API"
            yield from ["", f"  # {title}", *format_command(command)]
    yield from ["", *output.format_findings(findings)]
