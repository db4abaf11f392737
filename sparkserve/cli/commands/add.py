from typing import Any

import click

from sparkserve.cli import completion, output, parameters
from sparkserve.cli.output import Result
from sparkserve.cli.views.additions import describe_addition, format_changes
from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.library import additions, gateway_additions, replacements
from sparkserve.library.addition_checks import check_addition
from sparkserve.startup import gateway_entries, origins
from sparkserve.store import config
from sparkserve.store.config_schema import OWN_KEYS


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
@click.option("--command", is_flag=True, help="MODEL names any server, whose program and arguments follow --.")
@click.option("--health", metavar="PATH", help="With --command: the path that answers 200 once it is ready.")
@click.option("--stop-command", metavar="LINE", help="With --command: what to run as it ends.")
@click.option("--pass-env", multiple=True, metavar="NAME", help="With --command: a secret variable that it inherits.")
@click.option(
    "--interface-port", type=click.IntRange(1, 65535), metavar="PORT", help="With --command: forward its pages here."
)
@click.option(
    "--url", multiple=True, metavar="URL", help="MODEL names a model on this server. Several are tried in order."
)
@click.option("--remote-name", metavar="NAME", help="With --command or --url: what that server calls the model.")
@click.option("--key-variable", metavar="NAME", help="With --url: the variable that holds its API key.")
@click.option("--all-models", is_flag=True, help="With --url: serve every model that it lists.")
@parameters.yes
@parameters.planning
@parameters.min_free
@parameters.swapping
@parameters.declare_options("hosts")
@parameters.variables
@parameters.as_json
def command(
    models: tuple[str, ...], defaults: bool, unset: tuple[str, ...], force: bool, yes: bool, **values: Any
) -> Result[object]:
    """Write MODEL and these options to sparkserve.toml, under --name or the model's own name.

    An entry that is there keeps its other options, flags and aliases. With another --name, it is copied.

    If --name is an entry of another model, MODEL replaces that model after a yes. The entry loses the options that
    describe the old model, such as its draft and parsers, and keeps the rest.
    """
    own = {key: values.pop(key) for key in {**OWN_KEYS["command"], **OWN_KEYS["url"]}}
    words = [*models, *values["args"]]  # flags may follow MODEL in either place
    model, values["args"] = (None, words) if defaults else (next(iter(words), None), words[1:])
    if (defaults and models) or not (defaults or model):
        raise click.UsageError("Give either a MODEL or --defaults.")

    options = parameters.parse_options(values)
    path = options.project.config

    def propose(found: config.ConfigFile) -> additions.Addition:
        if gateway_additions.is_meant(found, model, own):
            return gateway_additions.prepare_addition(found, model, options, own | values, unset)
        return additions.prepare_addition(found, model, options, values, unset)

    def prepare(found: config.ConfigFile) -> additions.Addition:
        addition = propose(found)
        if addition.replaced_model and addition.replaced_model != agreed:
            message = f"{addition.name} is {addition.replaced_model} now, and was left as it is."
            raise InputError(message, "To replace its model, add --yes. Or give another --name.", code="name-taken")
        return addition

    proposed = propose(config.load_file(path))
    agreed = proposed.replaced_model if yes or output.can_ask() else None
    findings = check_addition(proposed)
    if findings and findings[0].level == "error" and not force:
        raise InputError(findings[0].message, findings[0].fix, code=findings[0].code)
    if not yes and output.can_ask() and (proposed.replaced_model or (findings and not force)):
        question = f"Replace the model of {proposed.name}?" if proposed.replaced_model else "Write it all the same?"
        output.print_progress(*output.format_findings(findings), *format_changes(proposed))
        if not output.confirm(question):
            raise SparkserveError(f"{proposed.before.path} was left as it is.", "", code="declined")
        findings = ()
    old_repos = replacements.list_repos(str(proposed.name), options.project) if agreed else []
    # Prepared again under the lock, since another command may have changed the file meanwhile.
    added = prepare(config.edit_file(path, lambda found: prepare(found).after))
    findings = (*findings, *additions.record_trust(added))
    next_steps = replacements.release_pins(str(added.name), old_repos, options.project) if old_repos else ()
    gateway = gateway_entries.find_serving_gateway(added.name, options.project) if added.name else None
    return describe_addition(added, [*findings, *next_steps, *origins.list_outdated()], gateway)
