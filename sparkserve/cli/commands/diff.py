from typing import Any

import click

from sparkserve.catalog import profiles
from sparkserve.checkpoint import diff
from sparkserve.cli import completion, diff_view, options, output
from sparkserve.core.finding import by_weight
from sparkserve.resolve import lookups


@click.command("diff")
@click.argument("old", shell_complete=completion.models)
@click.argument("new", shell_complete=completion.models)
@options.offline
@options.as_json
def command(old: str, new: str, **values: Any) -> None:
    """Compare two checkpoints by their headers, configs and chat templates. No weights are downloaded.

    Each is a name in sparkserve.toml, a folder or a repo id. NAME is what up would serve, and NAME@main is what the
    Hub has now.
    """
    found = diff.compare(
        lookups.as_typed(old, values), lookups.as_typed(new, values), profiles.rulebook().config_defaults
    )
    output.result(
        diff_view.fields(found), diff_view.lines(found), by_weight([*found.old.findings, *found.new.findings])
    )
