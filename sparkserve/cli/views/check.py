"""Shows the judgement of a typed command, and its correction."""

from collections.abc import Iterator, Sequence

import click

from sparkserve.cli import output
from sparkserve.cli.views.plan import format_command, summarize_plan
from sparkserve.launchfiles import checks
from sparkserve.launchfiles.checks import Checked


def show_check(servers: Sequence[Checked]) -> None:
    """Of several servers, the top of the JSON is about the worst."""
    fields = checks.report_check(checks.choose_worst(servers)).as_json()
    if len(servers) == 1:
        output.print_result(fields, _format_check(servers[0]))
        return
    each = [{"name": server.name, **checks.report_check(server).as_json()} for server in servers]
    lines = [
        line
        for server in servers
        for line in ("", click.style(output.sanitize(server.name), bold=True), *_format_check(server))
    ]
    output.print_result(fields | {"servers": each}, lines[1:])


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
