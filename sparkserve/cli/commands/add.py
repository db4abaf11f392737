from typing import Any

import click

from sparkserve.cli import completion, output, parameters
from sparkserve.cli.views.additions import format_changes, show_addition
from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.library import additions
from sparkserve.library.addition_checks import check_addition
from sparkserve.resolve import origins
from sparkserve.store import config


@click.command("add", cls=parameters.WithModels)
@click.argument("models", nargs=-1, metavar="[MODEL]", shell_complete=completion.complete_model)
@click.option("--defaults", is_flag=True, help="Change the options that every model shares, in place of a MODEL's.")
@click.option(
    "--unset",
    multiple=True,
    metavar="OPTION",
    help="Take one out: context, env.NAME, alias.NAME, lora.NAME, or a flag of the engine.",
)
@click.option("--force", is_flag=True, help="Write even what looks like a typo.")
@parameters.yes
@parameters.planning
@parameters.min_free
@parameters.swapping
@parameters.variables
@parameters.as_json
def command(
    models: tuple[str, ...], defaults: bool, unset: tuple[str, ...], force: bool, yes: bool, **values: Any
) -> None:
    """Write MODEL and these options to sparkserve.toml, under --name or the model's own name.

    An entry that is there keeps its other options, flags and aliases. With another --name, it is copied.
    """
    words = [*models, *values["args"]]  # flags may follow MODEL in either place
    model, values["args"] = (None, words) if defaults else (next(iter(words), None), words[1:])
    if (defaults and models) or not (defaults or model):
        raise click.UsageError("Give either a MODEL or --defaults.")

    def prepare(found: config.ConfigFile) -> additions.Addition:
        return additions.prepare_addition(found, model, values, unset)

    proposed = prepare(config.load(config.locate_file()))
    findings = check_addition(proposed)
    if findings and findings[0].level == "error" and not force:
        raise InputError(findings[0].message, findings[0].fix, code=findings[0].code)
    if findings and not (force or yes) and output.can_ask():
        output.print_progress(*output.format_findings(findings), *format_changes(proposed))
        if not output.confirm("Write it all the same?"):
            raise SparkserveError(f"{proposed.before.path} was left as it is.", "", code="declined")
        findings = ()
    # Prepared again under the lock, since another command may have changed the file meanwhile.
    added = prepare(config.edit_file(lambda found: prepare(found).after))
    show_addition(added, [*findings, *origins.list_outdated()])
