from typing import Any

import click

from sparkserve.cli import completion, parameters
from sparkserve.cli.output import Result
from sparkserve.cli.views.emit import describe_emission, describe_uninstalled
from sparkserve.cli.views.lineup import show_refusal
from sparkserve.core.errors import InputError
from sparkserve.emit.emission import EmitOptions, emit_models
from sparkserve.emit.uninstalling import uninstall_units


@click.command("emit", cls=parameters.WithModels)
@click.argument("target", shell_complete=completion.complete_plugin("emitters"))
@parameters.models
@click.option("-o", "--output", "place", type=click.Path(), help="A file, or a folder for several. By default, stdout.")
@click.option("--merge", type=click.Path(), metavar="FILE", help="llama-swap: put the entries into this config.")
@click.option("--install", is_flag=True, help="systemd: put the units in place.")
@click.option("--uninstall", is_flag=True, help="systemd: take the installed units out again.")
@click.option("--system", is_flag=True, help="systemd: write system units, not user units.")
@click.option("--guard", is_flag=True, help="Run through sparkserve up, for its memory guard and output check.")
@click.option("--serve", is_flag=True, help="systemd: write one unit that runs `sparkserve serve`.")
@click.option("--sleep", is_flag=True, help="llama-swap: swap by sleep, through sparkserve's gateway.")
@click.option("--replicas", type=click.IntRange(1, 10_000), metavar="N", help="kubernetes: run N pods of each model.")
@parameters.min_free
@parameters.together
@parameters.force
@parameters.swapping
@parameters.planning
@parameters.variables
@parameters.as_json
def command(
    target: str,
    models: tuple[str, ...],
    place: str | None,
    merge: str | None,
    install: bool,
    uninstall: bool,
    system: bool,
    guard: bool,
    serve: bool,
    sleep: bool,
    replicas: int | None,
    together: bool,
    force: bool,
    **values: Any,
) -> Result[object]:
    """Write the config that serves each MODEL, by default all of sparkserve.toml, on an idle machine.

    TARGET is shell, llama-swap, systemd, docker, podman, compose, kubernetes, or a plug-in's.
    """
    if uninstall:
        if target != "systemd" or install or place:
            raise InputError("--uninstall is only for the systemd target, without --install or -o.", "Leave one out.")
        return describe_uninstalled(uninstall_units(models, parameters.find_project(), serve=serve, system=system))
    how = EmitOptions(place, merge, install, system, guard, together, force, serve, sleep, replicas)
    with show_refusal(listed=True):
        made = emit_models(target, models, parameters.parse_options(values), how)
    return describe_emission(made)
