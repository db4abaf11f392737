from typing import Any

import click

from sparkserve.cli import parameters
from sparkserve.cli.help_sections import SectionedCommand
from sparkserve.cli.output import Result
from sparkserve.cli.views.pins import describe_pulls
from sparkserve.cli.views.terminal import TerminalReporter
from sparkserve.library import pull


@click.command("pull", cls=SectionedCommand)
@parameters.models
@parameters.fetching
@parameters.as_json
def command(models: tuple[str, ...], **values: Any) -> Result[object]:
    """Download each MODEL and its draft as pinned, so that it starts with no network. By default, every entry."""
    return describe_pulls(pull.pull_models(models, parameters.parse_options(values), TerminalReporter()))
