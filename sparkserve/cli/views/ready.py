"""Tells the user how to reach a server that has just become ready."""

import contextlib
import getpass
import json
import os
import re
import shlex
import time
from collections.abc import Mapping, Sequence
from typing import Any

import click
from msgspec import Struct

from sparkserve import disk
from sparkserve.catalog import templates
from sparkserve.cli import output
from sparkserve.cli.output import Result
from sparkserve.core.finding import Finding, sort_findings
from sparkserve.core.plan import Verdict
from sparkserve.core.units import GIB, size
from sparkserve.engines import examples
from sparkserve.reporting import reports
from sparkserve.resolve import lineup
from sparkserve.runtime import api_key
from sparkserve.runtime.probe import tasks
from sparkserve.runtime.probe.output_check import OutputCheck
from sparkserve.runtime.probe.parsing import Parsing
from sparkserve.startup.start import ReadyServer
from sparkserve.store.servers import ServerRecord


class ServerReport(Struct):
    record: ServerRecord
    plan: reports.PlanReport
    findings: Sequence[Finding]  # the plan's, and the start's
    observed: dict[str, Any]
    output_check: OutputCheck
    parsing: Parsing
    adapters: Sequence[str]
    min_free_bytes: int | None
    phases: Mapping[str, float]
    embeds = ("record", "plan", "parsing")


class TogetherReport(Struct):
    verdict: Verdict
    models: list[ServerReport]
    findings: Sequence[Finding]


class RestartReport(Struct):
    servers: list[ServerReport | ServerRecord]
    findings: Sequence[Finding]


def describe_ready(
    servers: Sequence[ReadyServer], *, listed: bool, detached: bool, left_out: Sequence[Finding] = ()
) -> Result[ServerReport | TogetherReport]:
    """Return the result of `up`. Its findings are only in the JSON, since the start has shown each as it came."""
    reported = [*map(_report_server, servers)]
    lines = (line for each in servers for line in _format_server(each, detached))
    if not listed:
        return Result(reported[0], lines)
    findings = sort_findings([*left_out, *(finding for each in reported for finding in each.findings)])
    return Result(TogetherReport(lineup.judge_lineup([each.model for each in servers]), reported, findings), lines)


def describe_loaded(server: ServerRecord) -> Result[ServerRecord]:
    """Return the result of `up` for a model that the gateway has loaded."""
    line = f"{server.name} is ready at {server.url}/v1, behind the gateway. Ask for the model {server.served_name}."
    return Result(server, [output.sanitize(line)])


def describe_restarted(servers: Sequence[ReadyServer | ServerRecord]) -> Result[RestartReport]:
    """Return the result of `restart`. A gateway and the models behind it come as bare records."""
    reported = [_report_server(each) if isinstance(each, ReadyServer) else each for each in servers]
    findings = [finding for each in reported if isinstance(each, ServerReport) for finding in each.findings]
    lines = (line for each in servers for line in _format_restarted(each))
    return Result(RestartReport(reported, findings), lines if servers else ["No server is running."])


def _report_server(ready: ReadyServer) -> ServerReport:
    launch, server = ready.process.launch, ready.process.server
    return ServerReport(
        server,
        reports.report_plan(launch.plan, launch.command),
        [*launch.plan.findings, *ready.findings],
        _list_observed(ready),
        ready.readiness.output,
        ready.readiness.parsed,
        examples.name_adapters(launch.plan.facts, server.served_name),
        launch.floor_bytes,
        ready.phases,
    )


def _format_restarted(server: ReadyServer | ServerRecord) -> list[str]:
    if isinstance(server, ReadyServer):
        return _format_server(server, detached=True)
    return [output.sanitize(f"{server.name} is ready at {server.gateway or server.url}/v1.")]


def _format_server(ready: ReadyServer, detached: bool) -> list[str]:
    launch, server = ready.process.launch, ready.process.server
    example = examples.build_example(launch.plan.facts, server.served_name)
    text = templates.render(
        "ready.txt",
        server=server,
        seconds=time.time() - server.started,
        route=example.route,
        request=shlex.join(_list_curl_words(example)),
        adapters=examples.name_adapters(launch.plan.facts, server.served_name),
        parsed=ready.readiness.parsed,
        looks_up=bool(ready.readiness.lookup),
        needs_key=bool(launch.key),
        key_variable=api_key.name_variable(launch.key),
        tunnel=_build_tunnel_command(server.url, server.port),
        observed=_list_observed(ready),
        predicted_kv_gib=launch.plan.memory.kv_bytes / GIB,
        detached=detached,
        output_check=ready.readiness.output.verdict,
        floor=launch.floor_bytes and size(launch.floor_bytes),
    )
    first, *rest = output.sanitize(text).splitlines()
    return [click.style(first, fg="green", bold=True), *rest]


def _list_curl_words(example: examples.Example) -> list[str]:
    if not example.uploads_audio:
        return ["-H", "Content-Type: application/json", "-d", json.dumps(example.body)]
    sample = disk.locate_cache_folder() / "silence.wav"
    with contextlib.suppress(OSError):  # the line still shows how to send a file of one's own
        disk.write(sample, tasks.record_silence())
    quoted = json.dumps(str(sample), ensure_ascii=False) if re.search('[,;"]', str(sample)) else sample
    return ["--form-string", f"model={example.body['model']}", "-F", f"file=@{quoted}"]


def _list_observed(ready: ReadyServer) -> dict[str, Any]:
    log, acceptance = ready.process.log, ready.readiness.draft_acceptance
    observed = {name: _parse_number(text) for name, text in log.figures.items()}
    observed |= {setting: " + ".join(used) for setting, used in log.kernels.items()}
    observed.pop("cached_tokens", None)  # of the last request, whichever that was
    if hit := ready.readiness.prefix_hit:
        observed |= {"prefix_sent_tokens": hit.sent_tokens, "prefix_cached_tokens": hit.cached_tokens}
    return observed | ({"draft_acceptance": round(acceptance, 2)} if acceptance else {})


def _build_tunnel_command(url: str, port: int) -> str | None:
    """Return the command that forwards the port to the user's own machine, or None outside an ssh login."""
    connection = os.environ.get("SSH_CONNECTION", "").split()
    if len(connection) != 4:
        return None
    address, ssh_port = connection[2:]
    other_port = [] if ssh_port == "22" else ["-p", ssh_port]
    return shlex.join(["ssh", "-L", f"{port}:{url.partition('//')[2]}", *other_port, f"{getpass.getuser()}@{address}"])


def _parse_number(text: str) -> Any:
    try:
        return json.loads(text.replace(",", ""))
    except ValueError:
        return text
