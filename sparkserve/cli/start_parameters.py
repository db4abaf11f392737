"""The options of the commands that start a server."""

import sys
from typing import Any

import click

from sparkserve.cli import parameters
from sparkserve.startup.start import StartOptions

detach = click.option("-d", "--detach", is_flag=True, help="Return once it takes requests, and leave it running.")
url = click.option("--url", metavar="URL", help="Use a server elsewhere, with its key in SPARKSERVE_API_KEY.")
starting = parameters.combine_decorators(
    click.option("-y", "--yes", is_flag=True, help="Install an engine without asking, if none is found."),
    parameters.timeout,
    parameters.no_verify,
)


def take_start_options(values: dict[str, Any], *, detach: bool = False) -> StartOptions:
    """Remove the values of `starting` and --force from a command's, and return them typed."""
    force, verify = values.pop("force", False), not values.pop("no_verify")
    return StartOptions(values.pop("timeout"), force, verify=verify, detach=detach, install=values.pop("yes"))


def is_managed(*, detach: bool) -> bool:
    """Return True if a program waits for this command, as systemd and llama-swap do."""
    return not detach and not sys.stderr.isatty()
