"""The table of `ps`."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from sparkserve.cli import output
from sparkserve.core.finding import Finding
from sparkserve.core.units import duration, size
from sparkserve.runtime.checkup import CheckedServer

_ALWAYS = ("NAME", "STATE", "UP", "URL")


def show_servers(checked: Sequence[CheckedServer], outdated: Mapping[str, Finding], found: Sequence[Finding]) -> None:
    """`outdated` is by the server's name."""
    rows = [_format_row(each, each.server.name in outdated) for each in checked]
    lines = ["No server is running."]
    if rows:
        titles = [title for title in rows[0] if title in _ALWAYS or any(row[title] for row in rows)]
        lines = output.format_table(titles, ([row[title] for title in titles] for row in rows))
    encoded = [_encode_server(each, each.server.name in outdated) for each in checked]
    output.print_result({"servers": encoded}, lines, [*found, *outdated.values()])


def _encode_server(checked: CheckedServer, is_outdated: bool) -> dict[str, Any]:
    active, queued = checked.load or (None, None)
    now = {"state": checked.state, "in_flight": active, "queued": queued, "out_of_date": is_outdated}
    return checked.server.as_json() | now


def _format_row(checked: CheckedServer, is_outdated: bool) -> dict[str, str]:
    server = checked.server
    return {
        "NAME": server.name,
        "STATE": f"{checked.state}, out of date" if is_outdated else checked.state,
        "UP": duration(time.time() - server.started) if server.started else "",
        "URL": f"{server.gateway or server.url}/v1" if server.url else "",
        "CONTEXT": f"{server.context:,}" if server.context else "",
        "MEMORY": size(server.memory_bytes) if server.memory_bytes else "",
        "LOAD": _format_load(*checked.load) if checked.load else "",
        "ENGINE": server.engine_label,
        "MODEL NAME": server.served_name,
        "NODES": ",".join(server.hosts),
    }


def _format_load(active: int, queued: int) -> str:
    return f"{active} active, {queued} queued" if queued else f"{active} active" if active else "idle"
