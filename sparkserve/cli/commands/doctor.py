from typing import Any

import click

from sparkserve.cli import options, output
from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.core.finding import Finding, by_weight
from sparkserve.core.release import Install
from sparkserve.engines import find, registry
from sparkserve.hardware import detect
from sparkserve.resolve.options import Options

_STATES = ("error", "warning", "note", "ok")


@click.command("doctor")
@click.option("--url", metavar="URL", help="Check the answers of the OpenAI-compatible server there instead.")
@click.option("--name", metavar="NAME", help="With --url, the model to ask. By default, the first that it lists.")
@click.option("--engine", metavar="NAME", help="Check only this engine.")
@click.option("--engine-path", metavar="PATH", help="The engine's executable or environment.")
@options.as_json
def command(url: str | None, **values: Any) -> int:
    """Look for what would make a start fail, each finding with its fix. Nothing is changed.

    With --url, run the output check on any server. SPARKSERVE_API_KEY holds its key.
    """
    chosen = Options.parse(values)
    if (chosen.engine or chosen.engine_path) if url is not None else chosen.name:
        raise InputError("--name goes with --url; --engine and --engine-path go without it.", "Leave one out.")
    findings = _machine(chosen) if url is None else _server(url, chosen.name)
    return int(any(finding.level == "error" for finding in findings))


def _machine(chosen: Options) -> tuple[Finding, ...]:
    from sparkserve.runtime import doctor

    try:
        machine, broken = detect.machine(), []
    except SparkserveError as error:
        machine, broken = detect.host(), [doctor.Check("driver", (error.finding(),))]
    checks = [*broken, *doctor.everything(machine, _installs(chosen))]
    states = {check.name: min((f.level for f in check.findings), key=_STATES.index, default="ok") for check in checks}
    findings = by_weight(finding for check in checks for finding in check.findings)
    lines = [*output.table(("CHECK", "RESULT"), states.items()), *[""] * bool(findings)]
    output.result({"checks": [{"name": name, "result": state} for name, state in states.items()]}, lines, findings)
    return findings


def _installs(chosen: Options) -> list[Install]:
    """The preferred one of each engine. Their flags are not read, which takes seconds for an unknown release."""
    engines = [registry.named(chosen.engine)] if chosen.engine else registry.engines().values()
    path = chosen.engine_path
    found = list(filter(None, (find.at(each, path) if path else next(find.installs(each), None) for each in engines)))
    if path and not found:
        raise InputError(
            f"{path} holds no working engine.", "See what is found with: sparkserve engine list", code="no-engine"
        )
    return found


def _server(url: str, name: str | None) -> tuple[Finding, ...]:
    from sparkserve.runtime import remote

    model, report = remote.check(url, name)
    rows = [("batch" if s.batched else "alone", s.quality, repr(s.text[:60])) for s in report.output.samples]
    lines = [
        f"{report.output.verdict}: {output.plain(model)}",
        *(output.table(("ASKED", "ANSWER", "TEXT"), rows) if rows else []),
    ]
    fields = {
        "served_name": model,
        "output_check": report.output.as_json(),
        "draft_acceptance": report.draft_acceptance,
    }
    output.result(fields, lines, report.findings)
    return report.findings
