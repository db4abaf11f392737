from typing import Any

import click

from sparkserve.cli import parameters, start_parameters
from sparkserve.cli.help_sections import SectionedCommand
from sparkserve.cli.output import Result
from sparkserve.cli.views.lineup import show_refusal
from sparkserve.cli.views.ready import describe_restarted
from sparkserve.cli.views.terminal import TerminalReporter
from sparkserve.core.project import Project
from sparkserve.gateway import restart as gateway
from sparkserve.startup import restart
from sparkserve.startup.start import ReadyServer
from sparkserve.store import servers
from sparkserve.store.servers import ServerRecord


@click.command("restart", cls=SectionedCommand)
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
    changes = parameters.parse_options(values)
    named = [_find_server(name, changes.project) for name in names]
    chosen = list({server.name: server for server in named}.values()) or restart.choose_running(everything=everything)

    def restart_one(server: ServerRecord) -> ReadyServer | ServerRecord:
        if server.gateway:
            return gateway.restart_model(server, changes, reporter)
        if server.is_gateway:
            return gateway.restart_gateway(server, changes, how, reporter)
        return restart.restart_server(server, changes, how, reporter)

    with show_refusal(listed=False):
        return describe_restarted([restart_one(server) for server in chosen])


def _find_server(name: str, project: Project) -> ServerRecord:
    return servers.find_running(name, project) or gateway.find_model(name) or restart.find_ended(name, project)
