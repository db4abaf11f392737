import click

from sparkserve.cli import parameters
from sparkserve.cli.views.removal import confirm_deletions, show_removal
from sparkserve.storage import removal


@click.command("prune")
@parameters.yes
@parameters.as_json
def command(yes: bool) -> None:
    """Show the snapshots, engines and compile caches that nothing refers to, and offer to delete them.

    It spares what sparkserve did not download, your edits, and what any project, running server, unit or emitted file
    uses. With no terminal it deletes only with --yes.
    """
    planned = removal.plan_prune()
    done = removal.delete_items(planned) if confirm_deletions(planned, yes=yes) else None
    show_removal(planned, done)
