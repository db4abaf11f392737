import sys

import click
from msgspec import Struct

from sparkserve.cli import output, parameters
from sparkserve.cli.output import Result
from sparkserve.core.finding import Finding
from sparkserve.diagnosis.causes import diagnose_stream
from sparkserve.runtime.health import diagnose_named


class _Cause(Struct):
    finding: Finding
    evidence: str
    source: str | None
    embeds = ("finding",)


class _Report(Struct):
    findings: list[_Cause]


@click.command("diagnose")
@click.argument("log", required=False)
@parameters.as_json
def command(log: str | None) -> Result[object]:
    """Find why an engine failed, and what to change. The root cause comes first.

    LOG is a file, - for standard input, or the name of a server. With none, the latest server's log.
    """
    project = None if log in (None, "-") else parameters.find_project()
    causes = diagnose_stream(sys.stdin.buffer) if log == "-" else diagnose_named(log, project)
    report = _Report([_Cause(cause.finding, cause.evidence, cause.source or None) for cause in causes])
    lines = output.format_findings(cause.finding for cause in causes)
    return Result(report, lines or ["The log shows no failure."])
