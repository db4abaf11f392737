from dataclasses import replace

import click

from sparkserve.cli import completion, parameters
from sparkserve.cli.output import Result
from sparkserve.cli.views.removal import confirm_deletions, describe_removal
from sparkserve.library.cleanup import removal


@click.command("rm")
@click.argument("names", nargs=-1, required=True, metavar="NAME...", shell_complete=completion.complete_model)
@parameters.yes
@parameters.as_json
def command(names: tuple[str, ...], yes: bool) -> Result[object]:
    """Remove each entry, its pins and its kept KV, and offer to delete its download.

    NAME may also be a repo, or REPO@COMMIT. It never deletes a folder of yours, your edits, or files that something
    else uses. With no terminal it deletes files only with --yes.
    """
    planned = removal.plan_model_removal(names, parameters.find_project())
    agreed = confirm_deletions(planned, yes=yes)
    if planned.deletions and not agreed and not planned.entries:  # a repo that stays in the cache keeps its pin
        planned = replace(planned, pins=())
    done = removal.remove_models(planned, with_files=agreed)
    return describe_removal(planned, done, 0 if planned.entries or planned.pins or done else 1)
