from typing import Any

import click

from sparkserve.catalog import profiles
from sparkserve.checkpoint import diff
from sparkserve.cli import completion, parameters
from sparkserve.cli.output import Result
from sparkserve.cli.views.diff import describe_diff
from sparkserve.resolve.snapshots import lookups


@click.command("diff")
@click.argument("old", shell_complete=completion.complete_model)
@click.argument("new", shell_complete=completion.complete_model)
@parameters.offline
@parameters.as_json
def command(old: str, new: str, **values: Any) -> Result[object]:
    """Compare two checkpoints by their headers, configs and chat templates. No weights are downloaded.

    Each is a name in sparkserve.toml, a folder or a repo id. NAME is what up would serve, and NAME@main is what the
    Hub has now.
    """
    overrides = parameters.parse_options(values)
    found = diff.compare(
        lookups.find_as_typed(old, overrides),
        lookups.find_as_typed(new, overrides),
        profiles.load_rulebook().config_defaults,
    )
    return describe_diff(found)
