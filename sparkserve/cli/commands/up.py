import contextlib
from collections.abc import Sequence
from typing import Any

import click

from sparkserve.cli import output, parameters, start_parameters
from sparkserve.cli.views.lineup import show_refusal
from sparkserve.cli.views.ready import describe_loaded, describe_ready
from sparkserve.cli.views.terminal import TerminalReporter
from sparkserve.core.errors import InputError
from sparkserve.core.events import report_findings
from sparkserve.core.options import Options
from sparkserve.core.planned import PlanInputs, PlannedModel
from sparkserve.resolve import lineup
from sparkserve.runtime import supervisor
from sparkserve.startup import borrowing, cluster, gateway_entries, origins, restart, up
from sparkserve.startup.start import hand_over
from sparkserve.store.servers import ServerRecord


@click.command("up", cls=parameters.WithModels)
@parameters.models
@start_parameters.detach
@click.option("--exec", "become", is_flag=True, help="Replace this process with the engine, unsupervised.")
@start_parameters.starting
@parameters.min_free
@click.option("--hosts", metavar="A,B", help="Spread the model over these machines, this one among them, by ssh.")
@parameters.together
@parameters.force
@parameters.planning
@parameters.variables
@parameters.as_json
def command(
    models: tuple[str, ...],
    detach: bool,
    become: bool,
    hosts: str | None,
    together: bool,
    **values: Any,
) -> int:
    """Plan, download and serve MODEL, and print how to reach it once it has answered a request.

    MODEL is a name in sparkserve.toml, a folder, a .gguf file or org/name[:QUANT][@revision]. Flags after -- go to
    the engine and count towards memory. --together takes several models, by default all of sparkserve.toml, and
    starts them in order.

    A running gateway loads its own models. For any other start, it lends the memory.
    """
    if not together:
        parameters.require_one(models)
    if become and (detach or together or output.wants_json()):
        message = "--exec hands the process over, so it goes with none of -d, --together and --json."
        raise InputError(message, "Leave one out.")
    if hosts is not None and (become or together):
        raise InputError("--hosts goes with neither --exec nor --together.", "Leave one out.")
    how, reporter = start_parameters.take_start_options(values, detach=detach), TerminalReporter()
    overrides = parameters.parse_options(values)
    is_plain = not (together or become) and hosts is None
    if is_plain and (entry := gateway_entries.find_entry(models[0], overrides, unless_placed=True)):
        output.render(describe_loaded(entry.load(reporter)))
        return 0
    if hosts is None and not (together or become):
        hosts = cluster.find_entry_hosts(models[0], overrides)
    origin = origins.capture_origin(models, overrides, is_managed=start_parameters.is_managed(detach=detach))
    port = None
    with show_refusal(listed=together):
        if hosts is None:
            planned = _plan_servers(models, overrides)
            if not together and (old := _ask_to_replace(planned.models[0])):
                restart.make_way(old, models[0], overrides, how, reporter)
                planned, port = _plan_servers(models, overrides), old.port
        else:
            planned = lineup.Lineup([cluster.prepare_cluster(models[0], overrides, hosts, how, reporter)])
        report_findings(reporter, planned.findings)
        up.refuse_twins(planned.models)
        if become:
            hand_over(planned.models[0], how, reporter)
        # Once the servers are ready, Ctrl-C is the ordinary way to stop them.
        starting = up.start_from_origin(planned.models, origin, how, reporter, port)
        with starting as ready, contextlib.suppress(KeyboardInterrupt):
            output.render(describe_ready(ready, listed=together, detached=detach, left_out=planned.findings))
            if detach:
                for each in ready:
                    each.process.detach()
                return planned.exit_code
            supervisor.wait_for_engines([each.process for each in ready])
    output.print_progress(*(f"Stopped {output.sanitize(each.model.name)}." for each in ready))
    return planned.exit_code


def _plan_servers(words: Sequence[str], overrides: Options) -> lineup.Lineup:
    return lineup.plan_entries(words, overrides, PlanInputs(terms=borrowing.find_terms()))


def _ask_to_replace(model: PlannedModel) -> ServerRecord | None:
    if not output.can_ask() or not (found := restart.find_replaceable(model)):
        return None
    server, changes = found
    is_wanted = output.confirm(f"{server.name} is running with other settings: {', '.join(changes)}. Restart it?")
    return server if is_wanted else None
