"""Shows what `doctor` found."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from sparkserve.cli import output
from sparkserve.cli.output import Result, choose_exit_code
from sparkserve.core.finding import sort_findings
from sparkserve.runtime.doctor import HostCheck

if TYPE_CHECKING:  # the machine's checks need no HTTP client
    from sparkserve.runtime.probe.output_check import OutputCheck
    from sparkserve.runtime.probe.parsing import Parsing
    from sparkserve.startup.readiness import Readiness


class _Check(Struct):
    name: str
    result: str


class HostReport(Struct):
    checks: list[_Check]


class AnswersReport(Struct):
    served_name: str
    output_check: "OutputCheck"
    draft_acceptance: float | None
    parsing: "Parsing"
    embeds = ("parsing",)


def describe_host_checks(checks: Sequence[HostCheck]) -> Result[HostReport]:
    states = {check.name: sort_findings(check.findings)[0].level if check.findings else "ok" for check in checks}
    findings = sort_findings(finding for check in checks for finding in check.findings)
    lines = [*output.format_table(("CHECK", "RESULT"), states.items()), *([""] if findings else [])]
    return Result(HostReport([_Check(*each) for each in states.items()]), lines, findings, choose_exit_code(findings))


def describe_server_check(model: str, readiness: "Readiness") -> Result[AnswersReport]:
    checked = readiness.output
    rows = [("batch" if each.batched else "alone", each.quality, repr(each.text[:60])) for each in checked.samples]
    table = output.format_table(("ASKED", "ANSWER", "TEXT"), rows) if rows else []
    parsed = [f"{subject}: {result}" for subject, result in readiness.parsed.as_json().items() if result != "skipped"]
    lines = [f"{checked.verdict}: {output.sanitize(model)}", *table, *parsed]
    report = AnswersReport(model, checked, readiness.draft_acceptance, readiness.parsed)
    return Result(report, lines, readiness.findings, choose_exit_code(readiness.findings))
