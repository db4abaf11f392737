from typing import Any

import click

from sparkserve.cli import output, parameters, start_parameters
from sparkserve.cli.views.division import describe_gateway
from sparkserve.cli.views.terminal import TerminalReporter


@click.command("serve", cls=parameters.WithModels)
@parameters.models
@start_parameters.detach
@start_parameters.starting
@click.option("--queue", type=click.IntRange(1), default=256, metavar="N", help="Requests that may wait for a model.")
@click.option(
    "--hang-timeout",
    type=parameters.Seconds(),
    default=300,
    help="Restart an engine that makes no token for this long.",
)
@click.option("--hold", metavar="NAME", help="For llama-swap: keep this model loaded until this command is stopped.")
@parameters.min_free
@parameters.swapping
@parameters.planning
@parameters.variables
@parameters.as_json
def command(
    models: tuple[str, ...],
    detach: bool,
    queue: int,
    hang_timeout: float,
    hold: str | None,
    **values: Any,
) -> None:
    """Serve each MODEL, by default all of sparkserve.toml, on one address.

    A model starts on its first request, and unloads when another needs its memory. --host and --port are the
    gateway's own; the other options apply to every model.
    """
    from sparkserve.gateway import detach as detaching  # the web server is slow to import
    from sparkserve.gateway.server import ServeOptions, open_gateway

    is_managed = start_parameters.is_managed(detach=detach or bool(hold))
    options = ServeOptions(start_parameters.take_start_options(values), queue, hang_timeout, is_managed)
    overrides = parameters.parse_options(values)
    if hold:
        detaching.hold_model(hold, lambda: open_gateway(models, overrides, options, TerminalReporter()))
        return
    gateway = open_gateway(models, overrides, options, TerminalReporter())
    output.render(describe_gateway(gateway.record, gateway.entries.division, gateway.findings, detached=detach))
    if detach:
        detaching.run_detached(gateway)
    else:
        gateway.run(TerminalReporter())
        output.print_progress("Stopped the gateway.")
