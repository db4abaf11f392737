"""Shows several plans as one table, a row for each model."""

from collections.abc import Iterator, Sequence
from typing import Any

from sparkserve.cli import output
from sparkserve.cli.views.plan_row import PLAN_COLUMNS, format_plan_cells
from sparkserve.core.finding import Finding, sort_findings
from sparkserve.core.planned import PlannedModel
from sparkserve.resolve import reports
from sparkserve.resolve.survey import SurveyRow, judge_rows


def show_survey(rows: Sequence[SurveyRow], notes: Sequence[Finding] = (), **fields: object) -> None:
    """The text gives only each model's gravest finding, since `plan MODEL` has the rest."""
    findings = sort_findings(finding for row in rows for finding in row.findings)
    encoded = {"models": [*map(_encode_row, rows)], "findings": [finding.as_json() for finding in findings]}
    output.print_result({"verdict": judge_rows(rows), **fields, **encoded}, _format_survey(rows), notes)


def _encode_row(row: SurveyRow) -> dict[str, Any]:
    head = {"name": row.name} | ({} if row.downloads is None else {"downloads": row.downloads})
    if not isinstance(row.outcome, PlannedModel):
        return head | {"verdict": None, "findings": [row.outcome.finding().as_json()]}
    return head | reports.report_model(row.outcome).as_json()


def _format_survey(rows: Sequence[SurveyRow]) -> Iterator[str]:
    plans = [row.outcome.plan for row in rows if isinstance(row.outcome, PlannedModel)]
    if places := dict.fromkeys(f"{plan.facts.machine.name} with {plan.facts.engine_label}" for plan in plans):
        yield from [f"Each by itself, on {' or '.join(places)}:", ""]
    header, cells = ["MODEL", "VERDICT", *PLAN_COLUMNS], [*map(_format_row, rows)]
    if any(row.downloads is not None for row in rows):
        header.append("DOWNLOADS")
        for row, each in zip(rows, cells, strict=True):
            each.append("-" if row.downloads is None else f"{row.downloads:,}")
    yield from output.format_table(header, cells)
    yield ""
    firsts = [finding for row in rows for finding in sort_findings(row.findings)[:1] if finding.level != "note"]
    yield from output.format_findings(sort_findings(firsts))
    yield "USERS is how many full contexts fit at once; TOK/S is for one stream. For the reasons: sparkserve plan MODEL"


def _format_row(row: SurveyRow) -> list[str]:
    if not isinstance(row.outcome, PlannedModel):
        return [row.name, "unknown", *["-"] * len(PLAN_COLUMNS)]
    return [row.name, row.verdict, *format_plan_cells(row.outcome.plan)]
