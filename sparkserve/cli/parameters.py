"""The options that commands share. A command passes their text to `parse_options`, once."""

import os
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import click

from sparkserve.cli import completion
from sparkserve.cli.help_sections import SectionedCommand
from sparkserve.core.options import DECLARATIONS, Group, Options, spell_flag
from sparkserve.core.project import Project
from sparkserve.store import config_search

F = TypeVar("F", bound=Callable[..., Any])
_PLANNING: tuple[Group, ...] = ("planner", "server", "engine", "machine", "spread", "offline")
_ADDRESS = ("name", "aliases", "host", "port")
_SIZING = ("context", "users", "memory", "quantize", "text_only", "trust_remote_code", "task")
_COMPLETERS = {"hardware": completion.complete_hardware, "engine": completion.complete_plugin("engines")}


class WithModels(SectionedCommand):
    """A command with any number of models. The words after -- reach it as `args`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:cut])
        ctx.params["args"] = tuple(args[cut + 1 :])
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- ENGINE FLAGS]"]


class Seconds(click.FloatRange):
    """A time above zero."""

    name = "seconds"

    def __init__(self) -> None:
        super().__init__(0, min_open=True)

    def _describe_range(self) -> str:
        return ""  # click would end the help with [x>0]


def find_project() -> Project:
    """Return the running command's project."""
    return config_search.find_current_project(click.get_current_context().meta.get("config"))


def parse_options(written: Mapping[str, Any]) -> Options:
    """Parse the options that the running command was given."""
    return Options.parse(written, find_project())


def require_one(models: tuple[str, ...]) -> None:
    """Require exactly one MODEL, for a command that takes several only with --together."""
    if not models:
        raise click.UsageError("Missing argument 'MODEL'.")
    if len(models) > 1:
        message = f"{models[1]!r} is one word too many. Several models need --together; engine flags go after --."
        raise click.UsageError(message)


def _parse_variables(ctx: click.Context, _: click.Parameter, settings: tuple[str, ...]) -> dict[str, str] | None:
    found = {}
    for name, equals, value in (setting.partition("=") for setting in settings):
        if not (name.isascii() and name.isidentifier() and (equals or name in os.environ or ctx.resilient_parsing)):
            raise click.BadParameter(f"{name!r} is neither NAME=VALUE nor the name of a variable that is set.")
        found[name] = value if equals else os.environ.get(name, "")
    return found or None


def combine_decorators(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def declare_options(*groups: Group, without: Collection[str] = ()) -> Callable[[Any], Any]:
    """Return a decorator that adds the options of these groups, as core/options.py declares them."""
    names = (name for group in groups for name, declaration in DECLARATIONS.items() if declaration.group == group)
    return combine_decorators(*(_build_option(name) for name in names if name not in without))


def _build_option(name: str) -> Callable[[Any], Any]:
    declaration = DECLARATIONS[name]
    return click.option(
        spell_flag(name),
        name,
        metavar=declaration.metavar or None,
        help=declaration.help,
        is_flag=declaration.form == "switch" or None,
        multiple=declaration.form in ("names", "variables", "named paths"),
        callback=_parse_variables if declaration.form == "variables" else None,
        shell_complete=_COMPLETERS.get(name),
    )


as_json = click.option("--json", is_flag=True, expose_value=False, help="Print one JSON object.")
yes = click.option("-y", "--yes", is_flag=True, help="Go ahead without asking.")
force = click.option("--force", is_flag=True, help="Go ahead even when the verdict is no.")
no_verify = click.option("--no-verify", is_flag=True, help="Do not check that the answers make sense.")
timeout = click.option(
    "--timeout",
    type=Seconds(),
    help="How long a start may take. By default, 15 minutes and 20 s for each GiB of weights.",
)
together = click.option("--together", is_flag=True, help="Divide the memory so that all the models run at once.")
model = click.argument("model", shell_complete=completion.complete_model)
models = click.argument("models", nargs=-1, metavar="[MODEL]...", shell_complete=completion.complete_model)
engine_flags = click.argument("args", nargs=-1, metavar="[-- ENGINE FLAGS]")
offline = declare_options("offline")
min_free = declare_options("guard")
variables = declare_options("env")
machine = declare_options("machine")
swapping = declare_options("swapping")
where = declare_options("engine", "machine", "spread", "offline")
planning = declare_options(*_PLANNING)
judging = declare_options(*_PLANNING, without=_ADDRESS)
fetching = declare_options(*_PLANNING, without=(*_ADDRESS, *_SIZING, "total_memory", "free_memory", "gpus", "nodes"))
