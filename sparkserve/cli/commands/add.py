import shlex
from typing import Any

import click

from sparkserve.cli import options, output
from sparkserve.resolve import additions


@click.command("add")
@options.model
@options.engine_flags
@options.planning
@options.min_free
@options.swapping
@options.variables
@options.as_json
def command(model: str, **values: Any) -> None:
    """Write MODEL and these options to sparkserve.toml, under --name or the model's own name.

    For a name that is already there, the given options are set and the rest are kept.
    """
    name, path, entry = additions.add(model, values)
    line = f"Wrote {name} to {path}. Serve it with: {shlex.join(['sparkserve', 'up', name])}"
    output.result({"name": name, "path": str(path), "entry": entry}, [output.plain(line)])
