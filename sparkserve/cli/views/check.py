"""Shows the judgement of a typed command, and its correction."""

from collections.abc import Iterator, Sequence

import click
from msgspec import Struct

from sparkserve.cli import output
from sparkserve.cli.output import Result
from sparkserve.cli.views.plan import EXIT_CODES, format_command, summarize_plan
from sparkserve.core.finding import Finding
from sparkserve.launchfiles.check import Checked, choose_worst, report_check
from sparkserve.reporting.reports import CheckReport


class _Server(Struct):
    name: str
    report: CheckReport
    embeds = ("report",)


class FileReport(Struct):
    worst: CheckReport
    servers: list[_Server]
    embeds = ("worst",)


def describe_check(servers: Sequence[Checked]) -> Result[CheckReport | FileReport]:
    worst = report_check(choose_worst(servers))
    if len(servers) == 1:
        return Result(worst, _format_check(servers[0], ()), exit_code=EXIT_CODES[worst.verdict])
    report = FileReport(worst, [_Server(server.name, report_check(server)) for server in servers])
    first, *others = (server.typed.findings for server in servers)
    common = [each for each in first if each.level != "error" and all(each in found for found in others)]
    lines = [
        line
        for server in servers
        for line in ("", click.style(output.sanitize(server.name), bold=True), *_format_check(server, common))
    ]
    if common:
        lines += ["", click.style("For the whole file:", bold=True), *output.format_findings(common)]
    return Result(report, lines[1:], exit_code=EXIT_CODES[worst.verdict])


def _format_check(checked: Checked, shown_later: Sequence[Finding]) -> Iterator[str]:
    typed, corrected = checked.typed, checked.corrected
    yield from summarize_plan(typed)
    if own := [each for each in typed.findings if each not in shown_later]:
        yield from ["", *output.format_findings(own)]
    if corrected.given != typed.given or checked.is_mended:
        yield from ["", f"Corrected, its verdict is {corrected.verdict}:", *format_command(checked.command)]
    elif typed.verdict != "fits":
        yield from ["", "sparkserve cannot correct this command by itself."]
    elif all(each.level == "note" for each in typed.findings):
        yield from ["", "Nothing to correct."]
