from dataclasses import replace
from typing import Any

import click

from sparkserve.cli import completion, output, parameters
from sparkserve.cli.help_sections import SectionedCommand
from sparkserve.cli.output import Result
from sparkserve.cli.views.pins import confirm_losses, describe_pins
from sparkserve.library import pin_updates
from sparkserve.startup import origins


@click.command("pin", cls=SectionedCommand)
@click.argument("models", nargs=-1, metavar="[MODEL[@COMMIT]]...", shell_complete=completion.complete_model)
@click.option("--update", is_flag=True, help="Move pins to what the Hub has now, or to COMMIT.")
@parameters.force
@parameters.yes
@parameters.judging
@parameters.as_json
def command(models: tuple[str, ...], update: bool, force: bool, yes: bool, **values: Any) -> Result[object]:
    """Write the commit and files of each MODEL and its draft to sparkserve.lock. By default, of every entry.

    A pin moves only with --update, which shows what changed and refuses a revision that does not fit. A move that
    worsens the verdict, or costs context or the draft, needs a yes. The engines' releases are pinned too.
    """
    confirm = (lambda _: True) if yes or force else confirm_losses if output.can_ask() else None
    done = pin_updates.pin_models(models, parameters.parse_options(values), move=update, force=force, confirm=confirm)
    if update and not done.findings:
        done = replace(done, findings=origins.list_outdated())
    return describe_pins(done, moved=update)
