"""Tells the user how to reach a server that has just become ready."""

import contextlib
import getpass
import json
import os
import re
import shlex
import time
from collections.abc import Sequence
from typing import Any

import click

from sparkserve import disk
from sparkserve.catalog import templates
from sparkserve.cli import output
from sparkserve.core.finding import Finding, sort_findings
from sparkserve.core.units import GIB, size
from sparkserve.engines import examples
from sparkserve.resolve import lineup, reports
from sparkserve.runtime import api_key
from sparkserve.runtime.probe import tasks
from sparkserve.startup.start import ReadyServer
from sparkserve.store.servers import ServerRecord


def show_ready(
    servers: Sequence[ReadyServer], *, listed: bool, detached: bool, left_out: Sequence[Finding] = ()
) -> None:
    if listed and output.wants_json():
        models = [each.model for each in servers]
        fields = {"verdict": lineup.judge_lineup(models), "models": [_encode_server(each) for each in servers]}
        findings = (finding for each in servers for finding in (*each.model.plan.findings, *each.findings))
        output.print_result(fields, [], sort_findings([*left_out, *findings]))
    else:
        for each in servers:
            output.print_result(_encode_server(each), _format_server(each, detached))


def show_restarted(servers: Sequence[ReadyServer | ServerRecord]) -> None:
    """What a gateway starts, and the gateway itself, come as bare records."""
    encoded, lines = [], [] if servers else ["No server is running."]
    for each in servers:
        if isinstance(each, ReadyServer):
            encoded.append(_encode_server(each))
            lines += _format_server(each, detached=True)
        else:
            encoded.append(each.as_json())
            lines.append(output.sanitize(f"{each.name} is ready at {each.gateway or each.url}/v1."))
    findings = [finding for each in encoded for finding in each.get("findings", ())]
    output.print_result({"servers": encoded, "findings": findings}, lines)


def _encode_server(ready: ReadyServer) -> dict[str, Any]:
    launch = ready.process.launch
    plan = reports.report_plan(launch.plan, launch.command).as_json()
    return {
        **ready.process.server.as_json(),
        **plan,
        "findings": [*plan["findings"], *(finding.as_json() for finding in ready.findings)],
        "observed": _list_observed(ready),
        "output_check": ready.readiness.output.as_json(),
        **ready.readiness.parsed.as_json(),
        "adapters": examples.name_adapters(launch.plan.facts, ready.process.server.served_name),
        "min_free_bytes": launch.floor_bytes,
        "phases": ready.phases,
    }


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
    """In an ssh login, the command that brings the port to the user's own machine."""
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
