from typing import Any

import click

from sparkserve.cli import options, output, plan_view
from sparkserve.resolve import checks, reports
from sparkserve.resolve.options import Options


@click.command("check")
@click.argument("words", nargs=-1, required=True, metavar="FILE | -- COMMAND")
@options.where
@options.as_json
def command(words: tuple[str, ...], **values: Any) -> int:
    """Judge an engine's command as typed, and print it corrected.

    COMMAND is a vllm serve, sglang serve, python -m or docker run line, with any leading VAR=x words. FILE is a
    start script that holds one. Nothing is run.
    """
    checked = checks.check(words, Options.parse(values))
    typed, corrected = checked.typed, checked.corrected
    lines = [*plan_view.summary(typed), *([""] if typed.findings else []), *output.finding_lines(typed.findings), ""]
    if corrected.given != typed.given:
        lines += [f"Corrected, its verdict is {corrected.verdict}:", *plan_view.command_lines(checked.command)]
    else:
        lines.append("Nothing to correct." if typed.verdict == "fits" else "There is no mechanical correction.")
    output.result(reports.of_check(checked), lines)
    return plan_view.EXIT_CODES[typed.verdict]
