from typing import Any

import click

from sparkserve.cli import parameters
from sparkserve.cli.output import Result
from sparkserve.cli.views.doctor import describe_host_checks, describe_server_check
from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.core.options import Options
from sparkserve.resolve import entries, pinned_engines
from sparkserve.runtime import doctor


@click.command("doctor")
@click.option("--url", metavar="URL", help="Check the answers of the OpenAI-compatible server there instead.")
@click.option("--name", metavar="NAME", help="With --url, the model to ask. By default, the first that it lists.")
@click.option("--engine", metavar="NAME", help="Check only this engine.")
@click.option("--engine-path", metavar="PATH", help="The engine's executable or environment.")
@parameters.as_json
def command(url: str | None, **values: Any) -> Result[object]:
    """Look for what would make a start fail, each finding with its fix. Nothing is changed.

    With --url, run the output check on any server. SPARKSERVE_API_KEY holds its key.
    """
    chosen = parameters.parse_options(values)
    if (chosen.engine or chosen.engine_path) if url is not None else chosen.name:
        raise InputError("--name goes with --url; --engine and --engine-path go without it.", "Leave one out.")
    if url is None:
        return describe_host_checks(_examine_machine(chosen))
    from sparkserve.startup import url_check

    return describe_server_check(*url_check.check_url(url, chosen.name))


def _examine_machine(chosen: Options) -> list[doctor.HostCheck]:
    """Check the machine. A broken config is one more finding, and stops no check."""
    project = chosen.project
    try:
        listed = [entries.resolve_model(name, Options(project=project))[1] for name in entries.list_names(project)]
        pinned, broken = pinned_engines.list_pinned_installs(project), []
    except SparkserveError as error:
        listed, pinned, broken = [], [], [doctor.HostCheck("config", (error.finding(level="warning"),))]
    return [*broken, *doctor.examine_machine(chosen, listed, pinned)]
