"""The options that commands share. Their values stay text here; `Options.parse` reads and checks them."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])


def _together(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


as_json = click.option("--json", is_flag=True, expose_value=False, help="Print one JSON object.")
offline = click.option("--offline", is_flag=True, help="Use only what is in the cache.")
force = click.option("--force", is_flag=True, help="Go ahead even when the verdict is no.")
model = click.argument("model")
engine_flags = click.argument("args", nargs=-1, metavar="[-- ENGINE FLAGS]")

machine = _together(
    click.option("--hardware", metavar="NAME|FILE", help="Plan for a profile or a saved machine, not this one."),
    click.option("--total-memory", metavar="SIZE", help="Assume this much memory per GPU."),
    click.option("--free-memory", metavar="SIZE", help="Assume this much of it is free."),
)
where = _together(
    click.option("--engine", metavar="NAME", help="vllm or sglang. By default, the best one installed."),
    click.option("--engine-version", metavar="VERSION", help="The release to plan for, installed or not."),
    click.option("--engine-path", metavar="PATH", help="The engine's executable or environment."),
    machine,
    click.option("--gpus", metavar="N", help="GPUs per node. By default, the fewest that hold the model."),
    click.option("--nodes", metavar="N", help="Machines to spread the model over."),
    offline,
)
wishes = _together(
    click.option("--context", metavar="TOKENS", help="Such as 32K. By default, the longest that fits."),
    click.option("--users", metavar="N", help="Requests to serve at once, each with the full context."),
    click.option("--memory", metavar="SIZE|max", help="How much memory the engine takes per GPU."),
    click.option("--draft", metavar="MODEL|mtp|ngram|off", help="How to speculate."),
    click.option("--text-only", is_flag=True, help="Leave out the vision tower."),
    click.option("--trust-remote-code", is_flag=True, help="Let the engine run the model's own Python."),
    click.option("--name", metavar="NAME", help="The name of the server, and of the model in its API."),
    click.option("--host", metavar="ADDRESS", help="Where to listen. By default, 127.0.0.1."),
    click.option("--port", metavar="PORT", help="By default, the first free one from 8000."),
)
planning = _together(wishes, where)
