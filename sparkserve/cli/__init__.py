"""The command line: a thin module per command, each imported only when it is used."""

import importlib
import signal
import sys
import warnings
from typing import NoReturn

import click

from sparkserve import __version__
from sparkserve.cli import output
from sparkserve.core.errors import InputError, SparkserveError

COMMANDS = {
    "up": "Plan, download and serve a model.",
    "ps": "List the running servers.",
    "logs": "Print a server's log.",
    "down": "Stop a server.",
    "plan": "Show how a model would be served, and why.",
    "check": "Judge and correct a vLLM or SGLang command.",
    "hardware": "Show the GPUs and memory that plans are made for.",
    "engine": "List or install engines.",
}
INTERRUPTED = 130


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"sparkserve.cli.commands.{cmd_name}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group("sparkserve", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="sparkserve")
def group() -> None:
    """Serve a large model with vLLM or SGLang in one command, with no recipe."""


def run(words: list[str]) -> int:
    """Run one command line and return its exit code. Every error is caught here."""
    output.begin(as_json="--json" in words[: words.index("--") if "--" in words else None])
    try:
        with warnings.catch_warnings():
            warnings.showwarning = output.show_warning
            return group.main(words, "sparkserve", standalone_mode=False) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
        return error.exit_code
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "sparkserve"
        dashes = " Flags for the engine go after --." if isinstance(error, click.NoSuchOption) else ""
        return output.failure(InputError(error.format_message(), f"See {command} --help.{dashes}", code="usage"))
    except SparkserveError as error:
        return output.failure(error)
    except OSError as error:
        message = f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}."
        return output.failure(SparkserveError(message, "Check the path, its permissions and the disk.", code="system"))
    except (click.Abort, KeyboardInterrupt):
        output.failure(SparkserveError("Interrupted.", "", code="interrupted"))
        return INTERRUPTED


def main() -> NoReturn:
    # SIGTERM and a closed terminal unwind as Ctrl-C does, so that everything is cleaned up. Respect nohup.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    sys.exit(run(sys.argv[1:]))
