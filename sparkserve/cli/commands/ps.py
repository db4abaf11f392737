import contextlib
import time
from collections.abc import Mapping, Sequence

import click
from msgspec import Struct

from sparkserve.cli import output, parameters
from sparkserve.cli.output import Result
from sparkserve.core.errors import SparkserveError
from sparkserve.core.finding import Finding
from sparkserve.core.loans import Loan
from sparkserve.core.units import duration, size
from sparkserve.runtime import health
from sparkserve.runtime.health import CheckedServer
from sparkserve.store.servers import ServerRecord

_ALWAYS_SHOWN = ("NAME", "STATE", "UP", "URL")


class _Server(Struct):
    record: ServerRecord
    state: str
    in_flight: int | None
    queued: int | None
    measured_bytes: int | None
    out_of_date: bool
    embeds = ("record",)


class _Report(Struct):
    servers: list[_Server]
    loans: Sequence[Loan]
    peers: Sequence[Mapping[str, str]]


@click.command("ps")
@parameters.as_json
def command() -> Result[object]:
    """List the servers that sparkserve is running, and say which have died or have settings that are out of date."""
    checked, findings = health.check_servers()
    outdated = {}
    if checked:
        from sparkserve.startup import origins  # with no server, the planner need not load

        outdated = {each.server.name: found for each in checked if (found := origins.check_server(each.server))}
    return _describe_servers(checked, outdated, findings)


def _describe_servers(
    checked: Sequence[CheckedServer], outdated: Mapping[str, Finding], found: Sequence[Finding]
) -> Result[_Report]:
    """Return the table of servers. `outdated` has a finding under the name of each whose settings are out of date."""
    rows = [_format_row(each, each.server.name in outdated) for each in checked]
    loans, peers = _ask_gateway(checked)
    rows += [dict.fromkeys(rows[0], "") | {key.upper(): value for key, value in each.items()} for each in peers]
    lines = ["No server is running."]
    if rows:
        titles = [title for title in rows[0] if title in _ALWAYS_SHOWN or any(row[title] for row in rows)]
        lines = output.format_table(titles, ([row[title] for title in titles] for row in rows))
    servers = [_report_server(each, each.server.name in outdated) for each in checked]
    lines = [
        *lines,
        *(
            output.sanitize(f"{each.borrower} has borrowed {size(each.memory_bytes)} from the gateway.")
            for each in loans
        ),
    ]
    return Result(_Report(servers, loans, peers), lines, [*found, *outdated.values()])


def _ask_gateway(checked: Sequence[CheckedServer]) -> tuple[Sequence[Loan], Sequence[Mapping[str, str]]]:
    """Return the gateway's loans and peers. Its silence must not keep the servers from being listed."""
    if gateway := next((each.server for each in checked if each.server.is_gateway), None):
        from sparkserve.runtime import orders  # the HTTP client is slow to import

        with contextlib.suppress(SparkserveError):
            return orders.fetch_terms(gateway, seconds=5).loans, orders.list_peers(gateway, seconds=5)
    return (), ()


def _report_server(checked: CheckedServer, is_outdated: bool) -> _Server:
    active, queued = checked.load or (None, None)
    return _Server(checked.server, checked.state, active, queued, checked.measured_bytes, is_outdated)


def _format_row(checked: CheckedServer, is_outdated: bool) -> dict[str, str]:
    server = checked.server
    return {
        "NAME": server.name,
        "STATE": f"{checked.state}, out of date" if is_outdated else checked.state,
        "UP": duration(time.time() - server.started) if server.started else "",
        "URL": f"{server.gateway or server.url}/v1" if server.url else "",
        "CONTEXT": f"{server.context:,}" if server.context else "",
        "MEMORY": size(server.memory_bytes) if server.memory_bytes else "",
        "MEASURED": size(checked.measured_bytes) if checked.measured_bytes else "",
        "LOAD": _format_load(*checked.load) if checked.load else "",
        "ENGINE": server.engine_label,
        "MODEL NAME": server.served_name,
        "NODES": ",".join(server.hosts),
    }


def _format_load(active: int, queued: int) -> str:
    return f"{active} active, {queued} queued" if queued else f"{active} active" if active else "idle"
