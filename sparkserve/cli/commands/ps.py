import contextlib
import os
import shlex
import time
from collections.abc import Iterator
from typing import Any

import click

from sparkserve.cli import options, output
from sparkserve.core.finding import Finding
from sparkserve.runtime import guard
from sparkserve.runtime.cluster.leader import LOST
from sparkserve.store import servers
from sparkserve.store.servers import Server


@click.command("ps")
@options.as_json
def command() -> None:
    """List the servers that sparkserve is running."""
    running = servers.running()
    titles = ("NAME", "STATE", "UP", "URL", "ENGINE", "MODEL NAME", *["NODES"] * any(s.hosts for s in running))
    rows = ((s.name, s.state, _age(s), s.url, s.engine, s.served_name, ",".join(s.hosts)) for s in running)
    lines = output.table(titles, (row[: len(titles)] for row in rows))
    lines = lines if running else ["No server is running."]
    output.result({"servers": [fields(server) for server in running]}, lines, _casualties())


def fields(server: Server) -> dict[str, Any]:
    names = ("name", "served_name", "url", "port", "state", "model", "commit", "engine", "started", "pid")
    return {name: getattr(server, name) for name in names} | {"log": str(server.log), "hosts": server.hosts}


def _casualties() -> Iterator[Finding]:
    """Nobody is told when a detached server meets the guard or loses a node, so it is said here for a day."""
    for log in servers.logs():
        with contextlib.suppress(OSError), log.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 300, 0))
            end = file.read().decode(errors="replace") if time.time() - log.stat().st_mtime < 86400 else ""
            if loss := end.partition(f"sparkserve: {LOST} ")[2].strip():
                fix = f"See: sparkserve logs {shlex.quote(log.stem)} --node {loss.partition(':')[0]}"
                yield Finding("warning", "node-lost", f"{log.stem} lost the node {loss}", fix)
            elif reason := end.partition(f"sparkserve: {guard.STOPPED}: ")[2].strip():
                message = f"The memory guard stopped {log.stem}: {reason}"
                yield Finding("warning", "memory-guard", message, f"See: sparkserve diagnose {shlex.quote(str(log))}")


def _age(server: Server) -> str:
    seconds = max(time.time() - server.started, 0)
    unit, length = next(pair for pair in (("d", 86400), ("h", 3600), ("min", 60), ("s", 0)) if seconds >= pair[1])
    return f"{seconds // (length or 1):.0f} {unit}"
