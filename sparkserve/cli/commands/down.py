from collections.abc import Sequence

import click
from msgspec import Struct

from sparkserve.cli import output, parameters
from sparkserve.cli.output import Result
from sparkserve.runtime import exits, orders, supervisor
from sparkserve.store import servers


class _Report(Struct):
    stopped: list[str]
    dead: Sequence[str]


@click.command("down")
@click.argument("names", nargs=-1, metavar="[NAME]...")
@click.option("--all", "everything", is_flag=True, help="Stop every server.")
@parameters.as_json
def command(names: tuple[str, ...], everything: bool) -> Result[object]:
    """Stop a server and all of its processes. With one running, NAME may be left out."""
    project = parameters.find_project() if names else None  # --all must work in a folder that is gone
    unloaded = orders.unload_unready(names, project) if project else []
    exits.dismiss_deaths(unloaded, project)
    left = [name for name in names if name not in unloaded or servers.find_running(name, project)]
    targets, dead = supervisor.stop_named(left, project, everything=everything) if left or not names else ([], [])
    stopped = list(dict.fromkeys([*unloaded, *(server.name for server in targets)]))
    lines = [*(f"Stopped {name}." for name in stopped), *(f"{name} had died already." for name in dead)]
    return Result(_Report(stopped, dead), map(output.sanitize, lines or ["No server is running."]))
