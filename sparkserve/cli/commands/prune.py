from pathlib import Path

import click

from sparkserve.cli import parameters
from sparkserve.cli.output import Result
from sparkserve.cli.views.removal import confirm_deletions, describe_removal
from sparkserve.library.cleanup import missing, removal


@click.command("prune")
@click.option(
    "--forget",
    multiple=True,
    type=click.Path(path_type=Path, readable=False),
    metavar="FOLDER",
    help="The missing projects in this folder are gone for good: stop keeping what they used.",
)
@parameters.yes
@parameters.as_json
def command(forget: tuple[Path, ...], yes: bool) -> Result[object]:
    """Show the snapshots, engines, compile caches and kept KV that nothing refers to, and offer to delete them.

    It spares what sparkserve did not download, your edits, and what any project, running server, unit or emitted file
    uses. With no terminal it deletes only with --yes.
    """
    for folder in forget:
        missing.forget_project(folder)
    planned = removal.plan_prune(parameters.find_project())
    done = removal.delete_items(planned) if confirm_deletions(planned, yes=yes) else None
    return describe_removal(planned, done)
