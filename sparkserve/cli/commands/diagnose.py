import sys

import click

from sparkserve.cli import output, parameters
from sparkserve.diagnosis.causes import diagnose_stream
from sparkserve.runtime.checkup import diagnose_named


@click.command("diagnose")
@click.argument("log", required=False)
@parameters.as_json
def command(log: str | None) -> None:
    """Find why an engine failed, and what to change. The root cause comes first.

    LOG is a file, - for standard input, or the name of a server. With none, the latest server's log.
    """
    causes = diagnose_stream(sys.stdin.buffer) if log == "-" else diagnose_named(log)
    findings = [
        cause.finding.as_json() | {"evidence": cause.evidence, "source": cause.source or None} for cause in causes
    ]
    lines = output.format_findings(cause.finding for cause in causes)
    output.print_result({"findings": findings}, lines or ["The log shows no failure."])
