from typing import Any

import click

from sparkserve.cli import completion, output, parameters, start_parameters
from sparkserve.cli.output import Result
from sparkserve.cli.views.clients import describe_setup
from sparkserve.cli.views.lineup import show_refusal
from sparkserve.cli.views.terminal import TerminalReporter
from sparkserve.clients import agents, connection, remote
from sparkserve.core.errors import InputError
from sparkserve.core.events import report_findings


class _WithClientWords(parameters.WithModels):
    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*click.Command.collect_usage_pieces(self, ctx), "[-- ARGS]"]


def _complete_client(_context: object, _parameter: object, typed: str) -> list[str]:
    return [name for name in agents.list_names() if name.startswith(typed)]


@click.command("launch", cls=_WithClientWords)
@click.argument("client", shell_complete=_complete_client)
@click.argument("model", required=False, shell_complete=completion.complete_model)
@click.option("--print", "only_print", is_flag=True, help="Give the client's settings, and start nothing.")
@start_parameters.url
@start_parameters.starting
@parameters.force
@parameters.planning
@parameters.as_json
def command(
    client: str, model: str | None, only_print: bool, url: str | None, args: tuple[str, ...], **values: Any
) -> Result[object]:
    """Run a coding agent on MODEL, which is started for --workload code unless it is up or the gateway serves it.

    CLIENT is claude, codex, opencode, aider or one that you have described; with --print, also continue or
    open-webui. ARGS go to the agent, whose own config files are left alone. The server stays up when it ends.
    """
    how, reporter = start_parameters.take_start_options(values), TerminalReporter()
    chosen = agents.find_client(client)
    if not only_print:
        if output.wants_json():
            raise InputError("launch hands the process over, so --json goes only with --print.", "Add --print.")
        agents.require_installed(chosen)
    overrides = parameters.parse_options(values)
    if url:
        found = remote.find_connection(url, model, overrides, "code")
    else:
        found = connection.find_connection(model, overrides, reporter, "code")
    agents.require_direct_route(chosen, found.url)
    setup, findings = agents.build_setup(chosen, found, args), list(agents.check_model(chosen, found))
    if only_print:
        agents.write_files(setup)
        return describe_setup(chosen, found, setup, findings)
    report_findings(reporter, findings)
    with show_refusal(listed=False):
        opened = connection.open_connection(found, how, reporter)
    # A start that had to be tried again may have ended with a shorter context.
    report_findings(reporter, [each for each in agents.check_model(chosen, opened) if opened.context != found.context])
    return agents.exec_client(agents.build_setup(chosen, opened, args), opened.key)
