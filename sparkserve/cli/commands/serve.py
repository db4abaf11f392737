from typing import Any

import click

from sparkserve.cli import output, parameters, start_parameters
from sparkserve.cli.views.division import describe_gateway
from sparkserve.cli.views.terminal import TerminalReporter
from sparkserve.cli.views.trust import ask_for_trust
from sparkserve.core.command import DEFAULT_PORT
from sparkserve.store import config


@click.command("serve", cls=parameters.WithModels)
@parameters.models
@start_parameters.detach
@start_parameters.starting
@click.option("--queue", type=click.IntRange(1), metavar="N", help="Requests that may wait for a model.")
@click.option(
    "--hang-timeout",
    type=parameters.Seconds(),
    help="Restart an engine that makes no token for this long.",
)
@click.option("--drain-timeout", type=parameters.Seconds(), help="How long a request may hold up an unload.")
@click.option("--hold", metavar="NAME", help="For llama-swap: keep this model loaded until this command is stopped.")
@click.option("--systemd", is_flag=True, help="For its unit: report the start, and use port 8000 by default.")
@parameters.min_free
@parameters.swapping
@parameters.planning
@parameters.variables
@parameters.as_json
def command(
    models: tuple[str, ...],
    detach: bool,
    queue: int | None,
    hang_timeout: float | None,
    drain_timeout: float | None,
    hold: str | None,
    systemd: bool,
    **values: Any,
) -> None:
    """Serve each MODEL, by default all of sparkserve.toml, on one address.

    A model starts on its first request, and unloads when another needs its memory. --host, --port, --queue and
    the two timeouts are the gateway's own, and outrank the [serve] table; the other options apply to every model.
    --yes also trusts the entries that `sparkserve trust` would ask about.
    """
    from sparkserve.gateway import detach as detaching  # the web server is slow to import
    from sparkserve.gateway.server import ServeOptions, open_gateway
    from sparkserve.gateway.systemd import notify_ready

    is_managed = start_parameters.is_managed(detach=detach or bool(hold))
    how, port = start_parameters.take_start_options(values), DEFAULT_PORT if systemd else None
    options = ServeOptions(how, queue, hang_timeout, drain_timeout, is_managed, port)
    overrides = parameters.parse_options(values)
    # A unit's command runs again after each pull, so there --yes is no yes to what has changed since.
    ask_for_trust(config.load(overrides.project), models, yes=how.install and not (systemd or hold))
    if hold:
        detaching.hold_model(hold, lambda: open_gateway(models, overrides, options, TerminalReporter()))
        return
    gateway = open_gateway(models, overrides, options, TerminalReporter())
    output.render(describe_gateway(gateway.record, gateway.entries.division, gateway.findings, detached=detach))
    if detach:
        detaching.run_detached(gateway)
    else:
        if systemd:
            notify_ready()
        gateway.run(TerminalReporter())
        output.print_progress("Stopped the gateway.")
