import time
from typing import Any

import click

from sparkserve.cli import options, output
from sparkserve.store import servers
from sparkserve.store.servers import Server


@click.command("ps")
@options.as_json
def command() -> None:
    """List the servers that sparkserve is running."""
    running = servers.running()
    rows = ((s.name, s.state, _age(s), s.url, s.engine, s.served_name) for s in running)
    lines = output.table(("NAME", "STATE", "UP", "URL", "ENGINE", "MODEL NAME"), rows)
    output.result({"servers": [fields(server) for server in running]}, lines if running else ["No server is running."])


def fields(server: Server) -> dict[str, Any]:
    names = ("name", "served_name", "url", "port", "state", "model", "commit", "engine", "started", "pid")
    return {name: getattr(server, name) for name in names} | {"log": str(server.log)}


def _age(server: Server) -> str:
    seconds = max(time.time() - server.started, 0)
    unit, length = next(pair for pair in (("d", 86400), ("h", 3600), ("min", 60), ("s", 0)) if seconds >= pair[1])
    return f"{seconds // (length or 1):.0f} {unit}"
