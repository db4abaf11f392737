from typing import Any

import click

from sparkserve.catalog import profiles
from sparkserve.checkpoint import read
from sparkserve.cli import parameters
from sparkserve.cli.output import Result
from sparkserve.cli.views.checkpoint import describe_checkpoint
from sparkserve.resolve.snapshots import lookups


@click.command("inspect")
@parameters.model
@parameters.offline
@parameters.as_json
def command(model: str, **values: Any) -> Result[object]:
    """Show what MODEL holds, from its config and tensor headers. No weights are downloaded."""
    snapshot = lookups.find_as_typed(model, parameters.parse_options(values))
    return describe_checkpoint(read.read_checkpoint(snapshot, profiles.load_rulebook().config_defaults))
