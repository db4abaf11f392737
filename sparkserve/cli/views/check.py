"""Shows the judgement of a typed command, and its correction."""

from collections.abc import Iterator, Sequence

import click
from msgspec import Struct

from sparkserve.cli import output
from sparkserve.cli.output import Result
from sparkserve.cli.views.plan import EXIT_CODES, format_command, summarize_plan
from sparkserve.launchfiles import checks
from sparkserve.launchfiles.checks import Checked
from sparkserve.resolve.reports import CheckReport


class _Server(Struct):
    name: str
    report: CheckReport
    embeds = ("report",)


class FileReport(Struct):
    worst: CheckReport
    servers: list[_Server]
    embeds = ("worst",)


def describe_check(servers: Sequence[Checked]) -> Result[CheckReport | FileReport]:
    worst = checks.report_check(checks.choose_worst(servers))
    if len(servers) == 1:
        return Result(worst, _format_check(servers[0]), exit_code=EXIT_CODES[worst.verdict])
    report = FileReport(worst, [_Server(server.name, checks.report_check(server)) for server in servers])
    lines = [
        line
        for server in servers
        for line in ("", click.style(output.sanitize(server.name), bold=True), *_format_check(server))
    ]
    return Result(report, lines[1:], exit_code=EXIT_CODES[worst.verdict])


def _format_check(checked: Checked) -> Iterator[str]:
    typed, corrected = checked.typed, checked.corrected
    yield from summarize_plan(typed)
    if typed.findings:
        yield from ["", *output.format_findings(typed.findings)]
    yield ""
    if corrected.given != typed.given or checked.is_mended:
        yield from [f"Corrected, its verdict is {corrected.verdict}:", *format_command(checked.command)]
    else:
        yield "Nothing to correct." if typed.verdict == "fits" else "There is no mechanical correction."
