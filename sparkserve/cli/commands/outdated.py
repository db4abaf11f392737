from typing import Any

import click

from sparkserve.cli import parameters
from sparkserve.cli.help_sections import SectionedCommand
from sparkserve.cli.output import Result
from sparkserve.cli.views.pins import describe_updates
from sparkserve.library import pin_updates


@click.command("outdated", cls=SectionedCommand)
@parameters.models
@parameters.judging
@parameters.as_json
def command(models: tuple[str, ...], **values: Any) -> Result[object]:
    """Say whether each MODEL has moved upstream, by how much, and whether it would still fit.

    By default, every entry and every pin. Only headers are fetched, and nothing is changed.
    """
    return describe_updates(pin_updates.find_updates(models, parameters.parse_options(values)))
