from typing import Any

import click

from sparkserve.cli import parameters
from sparkserve.cli.output import Result
from sparkserve.cli.views.check import describe_check
from sparkserve.launchfiles.check import check_servers


@click.command("check")
@click.argument("words", nargs=-1, required=True, metavar="FILE | -- COMMAND")
@click.option("--name", metavar="NAME", help="Of several servers in FILE, the one to judge. By default, each.")
@parameters.where
@parameters.as_json
def command(words: tuple[str, ...], **values: Any) -> Result[object]:
    """Judge an engine's command as typed, and print it corrected.

    COMMAND is a vllm serve, sglang serve, llama-server, python -m or docker run line, with any leading VAR=x words.
    FILE is a script, pasted text, a Dockerfile, a Compose file, a systemd unit, a Kubernetes manifest, an engine's YAML
    config, a llama-swap config or a recipe. Nothing is run.
    """
    return describe_check(check_servers(words, parameters.parse_options(values)))
