"""Shows the plans of one command's models."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import click

from sparkserve.cli import output
from sparkserve.cli.views.plan import format_command, format_decisions, format_verdict, summarize_plan
from sparkserve.cli.views.plan_row import PLAN_COLUMNS, format_plan_cells
from sparkserve.core.finding import Finding
from sparkserve.core.plan import Plan
from sparkserve.core.planned import PlannedModel
from sparkserve.core.units import size
from sparkserve.placement import nodes, sites
from sparkserve.planning import fit
from sparkserve.resolve import reports
from sparkserve.resolve.lineup import DoesNotFit, gather_findings, judge_lineup


def show_lineup(models: Sequence[PlannedModel], *, listed: bool, left_out: Sequence[Finding] = ()) -> None:
    if nodes.count_nodes(models[0].plan) > 1:
        output.print_result(reports.report_model(models[0]).as_json(), _format_cluster(models[0]), left_out)
    else:
        output.print_result(encode_lineup(models, listed=listed), _format_lineup(models), left_out)


@contextlib.contextmanager
def show_refusal(*, listed: bool) -> Iterator[None]:
    """A verdict of no in this block is shown with its plans, and ends the command."""
    try:
        yield
    except DoesNotFit as refusal:
        output.print_progress(*_format_lineup(refusal.models), "To try all the same, add --force.")
        if output.wants_json():
            output.print_result(encode_lineup(refusal.models, listed=listed), [])
        raise click.exceptions.Exit(refusal.exit_code) from None


def encode_lineup(models: Sequence[PlannedModel], *, listed: bool) -> dict[str, Any]:
    """Each model's own report, under the worst verdict and all the findings; or, unlisted, just the one's."""
    encoded = [report.as_json() for report in reports.report_models(models)]
    if not listed:
        return encoded[0]
    return {
        "verdict": judge_lineup(models),
        "models": [{"name": model.name} | fields for model, fields in zip(models, encoded, strict=True)],
        "findings": [finding.as_json() for finding in gather_findings(models)],
    }


def _format_lineup(models: Sequence[PlannedModel]) -> Iterator[str]:
    findings = gather_findings(models)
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
    """A line for each GPU. The first model on one was planned with all of its free memory."""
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


def _format_cluster(model: PlannedModel) -> Iterator[str]:
    yield from summarize_plan(model.plan)
    if model.plan.verdict != "no":
        yield from ["", *format_decisions(model.plan)]
        for rank, command in enumerate(sites.build_rank_commands(model)):
            title = f"Node {rank}" if rank else "Node 0, which serves the API"
            yield from ["", f"  # {title}", *format_command(command)]
    yield from ["", *output.format_findings(reports.list_cluster_findings(model.plan))]
