"""Checks the health of servers, for `ps` and `diagnose`: finds those that hang or have died, and why."""

import contextlib
import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from sparkserve.core.errors import InputError, explain_unreadable
from sparkserve.core.finding import Finding
from sparkserve.core.project import Project
from sparkserve.diagnosis.causes import Cause, diagnose_file
from sparkserve.engines import routes
from sparkserve.runtime import api_key, exits
from sparkserve.store import servers
from sparkserve.store.servers import ServerRecord

_ANSWER_SECONDS = 5
_TOKEN_SECONDS = 20


@dataclass(frozen=True)
class CheckedServer:
    server: ServerRecord
    hang: Cause | None
    load: tuple[int, int] | None  # the requests that it is answering and those that wait, if its metrics tell
    measured_bytes: int | None

    @property
    def state(self) -> str:
        return "hung" if self.hang else self.server.state


def check_servers() -> tuple[list[CheckedServer], list[Finding]]:
    """Return each running server with its state, and findings for those that hang, are damaged or have died."""
    from concurrent.futures import ThreadPoolExecutor

    from sparkserve.runtime import memory_use

    running = servers.list_running()
    measured = memory_use.measure_servers(running)
    with ThreadPoolExecutor(8) as pool:
        checked = list(pool.map(lambda server: _check_server(server, measured.get(server.name)), running))
    damaged = [_explain_damage(server) for server in running if server.state == "unknown"]
    hangs = [each.hang.finding for each in checked if each.hang]
    return checked, [*hangs, *damaged, *exits.list_recent_deaths(running)]


def diagnose_named(name: str | None, project: Project | None) -> list[Cause]:
    """Return the causes of failure for a log file or a server. With no name, take the latest server."""
    is_file = name is not None and os.path.exists(name)
    path = _find_named_log(name, project) if name else _find_latest_log()
    try:
        if is_file and not path.resolve().is_relative_to(servers.locate_log("").parent.resolve()):
            return diagnose_file(path)
        if server := next((each for each in servers.list_running() if each.log.resolve() == path.resolve()), None):
            hang = _find_hang(server) or _find_stall(server)
            return [*([hang] if hang else []), *diagnose_file(path)]
        return exits.diagnose_ended(path)
    except OSError as error:
        raise explain_unreadable(path, error) from None


def _find_named_log(name: str, project: Project | None) -> Path:
    try:
        return Path(name) if os.path.exists(name) else servers.find_log(name, project)
    except InputError as error:
        fix = "Give a log file, - for standard input, or the name of a server that sparkserve has run."
        raise InputError(f"There is no file or server called {name}.", fix) from error


def _find_latest_log() -> Path:
    """Return the latest server's log. Of a gateway that runs, that is the log of the last model that it started."""
    path, gateway = servers.find_log(None, None), servers.find_gateway()
    if not gateway or path != gateway.log:
        return path
    later = [each for each in servers.list_logs() if each != path and each.stat().st_mtime >= gateway.started]
    return later[-1] if later else path


def _check_server(server: ServerRecord, measured_bytes: int | None) -> CheckedServer:
    hang = _find_hang(server)
    page = _ask(server, routes.METRICS, None, _ANSWER_SECONDS) if server.state == "ready" and not hang else None
    return CheckedServer(server, hang, routes.read_load(page or ""), measured_bytes)


def _find_hang(server: ServerRecord) -> Cause | None:
    """Return a cause if the server is paused or answers no request.

    No token is asked for, so a busy server pays nothing.
    """
    if not _is_ours_to_probe(server):
        return None
    if paused := _find_paused(server):
        why = f"{server.name} hangs: one of its processes was paused by a signal or a debugger."
        return _describe_hang(server, why, f"process {paused} is stopped", f"Let it go on with: kill -CONT {paused}")
    if _ask(server, routes.MODELS, None, _ANSWER_SECONDS) is None:
        evidence = f"no answer from {server.url} within {_ANSWER_SECONDS} s"
        return _describe_hang(server, f"{server.name} hangs: it runs, but answers no request.", evidence)
    return None


def _find_stall(server: ServerRecord) -> Cause | None:
    """Return a cause if the server takes requests but makes no token.

    The process that answers can outlive the one that computes. A long queue is no stall: its metrics move.
    """
    if not _is_ours_to_probe(server):
        return None

    def read_work() -> list[str]:
        return routes.list_work_metrics(_ask(server, routes.METRICS, None, _ANSWER_SECONDS) or "")

    before, request = read_work(), {"model": server.served_name, "prompt": "Hello", "max_tokens": 1}
    if _ask(server, routes.COMPLETIONS, request, _TOKEN_SECONDS) is not None or read_work() != before:
        return None
    why = f"{server.name} hangs: it takes requests, but makes no token. A kernel or another rank may be stuck."
    return _describe_hang(server, why, f"no token from {server.url} within {_TOKEN_SECONDS} s")


def _is_ours_to_probe(server: ServerRecord) -> bool:
    """Return True for a ready server outside the gateway, which watches its own engines and may put them to sleep."""
    return server.state == "ready" and not (server.gateway or server.is_gateway)


def _find_paused(server: ServerRecord) -> int | None:
    """Return the pid of a process of the server that a signal or a debugger has stopped."""
    import psutil

    with contextlib.suppress(psutil.Error):
        if server.pid:
            family = [psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)]
            paused = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
            return next((process.pid for process in family if process.status() in paused), None)
    return None


def _ask(server: ServerRecord, route: str, body: dict[str, object] | None, seconds: float) -> str | None:
    """Return the text of the server's reply, or None if it times out. A refusal shows life too."""
    import httpx

    from sparkserve.runtime.probe.client import Client

    with contextlib.closing(Client(server.url, api_key.find_server_key(server))) as client:
        try:
            return client.send(route, seconds, body).text
        except httpx.TimeoutException:
            return None
        except httpx.HTTPError:  # as when it is being stopped
            return ""


def _describe_hang(server: ServerRecord, why: str, evidence: str, fix: str = "") -> Cause:
    name = shlex.quote(server.name)
    restart = f"See: sparkserve logs {name}, and dmesg for Xid lines. Then: sparkserve restart {name}"
    return Cause("cause", "error", "engine-hung", why, fix or restart, evidence)


def _explain_damage(server: ServerRecord) -> Finding:
    message = f"{server.name} is running, but its record {server.record} is missing or damaged."
    fix = f"Its log has its address. Stop it with: sparkserve down {shlex.quote(server.name)}"
    return Finding("warning", "damaged-record", message, fix)
