"""Shows what `doctor` found. Each function returns the findings, which decide the exit code."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from sparkserve.cli import output
from sparkserve.core.finding import Finding, sort_findings
from sparkserve.runtime.doctor import HostCheck

if TYPE_CHECKING:  # the machine's checks need no HTTP client
    from sparkserve.startup.readiness import Readiness


def show_host_checks(checks: Sequence[HostCheck]) -> tuple[Finding, ...]:
    states = {check.name: sort_findings(check.findings)[0].level if check.findings else "ok" for check in checks}
    findings = sort_findings(finding for check in checks for finding in check.findings)
    lines = [*output.format_table(("CHECK", "RESULT"), states.items()), *([""] if findings else [])]
    fields = {"checks": [{"name": name, "result": state} for name, state in states.items()]}
    output.print_result(fields, lines, findings)
    return findings


def show_server_check(model: str, readiness: "Readiness") -> tuple[Finding, ...]:
    checked = readiness.output
    rows = [("batch" if each.batched else "alone", each.quality, repr(each.text[:60])) for each in checked.samples]
    table = output.format_table(("ASKED", "ANSWER", "TEXT"), rows) if rows else []
    fields = {"served_name": model, "output_check": checked.as_json(), "draft_acceptance": readiness.draft_acceptance}
    parsed = readiness.parsed.as_json()
    seen = [f"{subject}: {result}" for subject, result in parsed.items() if result != "skipped"]
    lines = [f"{checked.verdict}: {output.sanitize(model)}", *table, *seen]
    output.print_result(fields | parsed, lines, readiness.findings)
    return readiness.findings
