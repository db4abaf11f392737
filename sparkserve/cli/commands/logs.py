import sys
from pathlib import Path

import click
from msgspec import Struct

from sparkserve.cli import output, parameters
from sparkserve.cli.output import Result
from sparkserve.runtime import log_stream
from sparkserve.store import servers


class _Report(Struct):
    path: Path
    text: str


@click.command("logs")
@click.argument("name", required=False)
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the server ends.")
@click.option("-n", "--tail", type=click.IntRange(0), metavar="N", help="Begin with the last N lines.")
@click.option("--node", metavar="HOST", help="Of a cluster, the log of this one of its --hosts.")
@parameters.as_json
def command(name: str | None, follow: bool, tail: int | None, node: str | None) -> Result[object] | None:
    """Print the engine's log, of a server that has ended too. With no NAME, the latest."""
    first = servers.find_log(name, parameters.find_project() if name else None)
    path = log_stream.find_node_log(first, node) if node else first
    if output.wants_json():
        text = b"".join(log_stream.stream_log(path, tail=tail)).decode(errors="replace")
        return Result(_Report(path, text))
    for piece in log_stream.stream_log(path, follow=first if follow else None, tail=tail):
        sys.stdout.buffer.write(piece)
        sys.stdout.buffer.flush()
    return None
