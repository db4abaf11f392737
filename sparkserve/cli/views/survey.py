"""Shows several plans as one table, a row for each model."""

from collections.abc import Iterator, Sequence

from msgspec import UNSET, Struct, UnsetType

from sparkserve.cli import output
from sparkserve.cli.output import Result
from sparkserve.cli.views.plan import EXIT_CODES, PLAN_COLUMNS, format_plan_cells
from sparkserve.comparing.survey import SurveyRow, judge_rows
from sparkserve.core.finding import Finding, sort_findings
from sparkserve.core.plan import Verdict
from sparkserve.core.planned import PlannedModel
from sparkserve.reporting import reports


class _Unplanned(Struct):
    verdict: None
    findings: list[Finding]


class _Model(Struct):
    name: str
    downloads: int | UnsetType
    report: reports.PlanReport | _Unplanned
    embeds = ("report",)


class SurveyReport(Struct):
    verdict: Verdict
    original: str | UnsetType  # the model whose builds these are
    models: list[_Model]
    findings: Sequence[Finding]


def describe_survey(rows: Sequence[SurveyRow]) -> Result[SurveyReport]:
    verdict = judge_rows(rows)
    failures = [row.outcome.exit_code for row in rows if not isinstance(row.outcome, PlannedModel)]
    return Result(_report_survey(rows, verdict), _format_survey(rows), (), max(failures, default=EXIT_CODES[verdict]))


def describe_builds(rows: Sequence[SurveyRow], original: str, findings: Sequence[Finding]) -> Result[SurveyReport]:
    """Return the result of `plan --builds`, whose verdict is that of the first row, the best build."""
    verdict = rows[0].verdict
    return Result(_report_survey(rows, verdict, original), _format_survey(rows), findings, EXIT_CODES[verdict])


def _report_survey(rows: Sequence[SurveyRow], verdict: Verdict, original: str | UnsetType = UNSET) -> SurveyReport:
    findings = sort_findings(finding for row in rows for finding in row.findings)
    return SurveyReport(verdict, original, [*map(_report_row, rows)], findings)


def _report_row(row: SurveyRow) -> _Model:
    downloads = UNSET if row.downloads is None else row.downloads
    if isinstance(row.outcome, PlannedModel):
        return _Model(row.name, downloads, reports.report_model(row.outcome))
    return _Model(row.name, downloads, _Unplanned(None, [row.outcome.finding()]))


def _format_survey(rows: Sequence[SurveyRow]) -> Iterator[str]:
    """Yield the table, and only each model's gravest finding, since `plan MODEL` has the rest."""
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
    gravest = [finding for row in rows for finding in sort_findings(row.findings)[:1] if finding.level != "note"]
    yield from output.format_findings(sort_findings(gravest))
    yield "USERS is how many full contexts fit at once; TOK/S is for one stream. For the reasons: sparkserve plan MODEL"


def _format_row(row: SurveyRow) -> list[str]:
    if not isinstance(row.outcome, PlannedModel):
        return [row.name, "unknown", *["-"] * len(PLAN_COLUMNS)]
    return [row.name, row.verdict, *format_plan_cells(row.outcome.plan)]
