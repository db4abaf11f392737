from typing import Any

import click

from sparkserve.cli import parameters, start_parameters
from sparkserve.cli.output import Result
from sparkserve.cli.terminal import TerminalReporter
from sparkserve.cli.views.lineup import show_refusal
from sparkserve.cli.views.ready import describe_restarted
from sparkserve.gateway import restart
from sparkserve.store import config


@click.command("restart")
@click.argument("names", nargs=-1, metavar="[NAME]...")
@click.option("--all", "everything", is_flag=True, help="Restart every server.")
@start_parameters.starting
@parameters.force
@parameters.declare_options("planner")
@parameters.as_json
def command(names: tuple[str, ...], everything: bool, **values: Any) -> Result[object]:
    """Start a server again on its port, with its entry and its pin as they are now, and leave it running.

    It keeps the options that it was started with; those given here go over them. It is stopped only once the new
    plan fits and the weights are here. With one running, NAME may be left out.
    """
    how, reporter = start_parameters.take_start_options(values, detach=True), TerminalReporter()
    chosen, given = restart.choose_servers(names, everything=everything), config.drop_unset(values)
    with show_refusal(listed=False):
        return describe_restarted([restart.restart_server(server, given, how, reporter) for server in chosen])
