from typing import Any

import click

from sparkserve.cli import cluster_view, lineup_view, options, output, plan_view
from sparkserve.resolve import lineup, nodes, spread
from sparkserve.resolve.together import divide


@click.command("plan", cls=options.WithModels)
@options.models
@options.together
@options.planning
@options.variables
@options.as_json
def command(models: tuple[str, ...], together: bool, **values: Any) -> int:
    """Show how MODEL would be served, and why. No weights are downloaded.

    MODEL is a name in sparkserve.toml, a folder or org/name[@revision]. Flags after -- go to the engine and count
    towards memory. --together takes several models, by default all of sparkserve.toml.
    """
    if not together:
        options.require_one(models)
    members = lineup.of(models, values)
    if nodes.is_spread([member.plan for member in members], together):
        output.result(spread.fields(members[0]), cluster_view.lines(members[0]))
    else:
        members = divide(members)
        output.result(lineup_view.fields(members, listed=together), lineup_view.lines(members))
    return plan_view.EXIT_CODES[lineup_view.verdict(members)]
