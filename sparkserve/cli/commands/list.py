import time

import click
from msgspec import Struct

from sparkserve.cli import output, parameters
from sparkserve.cli.output import Result
from sparkserve.core.units import duration, size
from sparkserve.library import listing
from sparkserve.library.listing import Row


class _Report(Struct):
    models: list[Row]


@click.command("list")
@parameters.as_json
def command() -> Result[object]:
    """List the entries of sparkserve.toml, and then the other models in the cache. It never asks the Hub."""
    rows, findings = listing.list_models(parameters.find_project())
    table = output.format_table(
        ("NAME", "MODEL", "SIZE", "PIN", "PULLED", "STATE", "LAST USED"), map(_format_row, rows)
    )
    none = ["There is no entry, and no model in the cache. Get one with: sparkserve pull MODEL"]
    return Result(_Report(rows), table if rows else none, findings)


def _format_row(row: Row) -> list[str]:
    cells = (
        row.name,
        f"{row.model}@{row.commit[:7]}" if row.commit else row.model,
        size(row.bytes) if row.bytes is not None else None,
        row.pin,
        row.pulled,
        row.state,
        f"{duration(time.time() - row.last_used)} ago" if row.last_used else None,
    )
    return [cell or "-" for cell in cells]
