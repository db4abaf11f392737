"""The command line: a thin module per command, each imported only when it is used."""

import gc
import importlib
import keyword
import os
import re
import signal
import sys
import warnings
from typing import NoReturn

import click

from sparkserve.cli import output
from sparkserve.cli.suggestions import SuggestingGroup
from sparkserve.core.errors import InputError, SparkserveError, explain_os_error
from sparkserve.core.version import __version__

_JOBS = {
    "Use a model": {
        "up": "Plan, download and serve a model.",
        "serve": "Serve several models on one address, and swap them on demand.",
        "chat": "Talk to a model in the terminal.",
        "launch": "Run a coding agent on a model.",
    },
    "Manage servers": {
        "ps": "List the running servers.",
        "logs": "Print a server's log.",
        "restart": "Start a server again, with today's settings.",
        "down": "Stop a server.",
    },
    "Share with a team": {
        "key": "Add, list or remove the gateway's keys.",
        "usage": "Sum the requests and tokens by key, model or day.",
    },
    "Choose a model": {
        "plan": "Show how a model would be served and why, or which of several fits.",
        "inspect": "Show what a checkpoint holds.",
        "diff": "Compare two checkpoints.",
        "quantize": "Make a smaller, faster build of a model.",
        "hardware": "Show the GPUs and memory that plans are made for.",
    },
    "Keep models and engines": {
        "list": "List the entries and the cached models.",
        "add": "Add a model to sparkserve.toml, or change its options.",
        "trust": "Agree to entries that run a program or reach another machine.",
        "rm": "Remove an entry, its pin and, if you wish, its download.",
        "pin": "Pin models to a commit, or move a pin.",
        "pull": "Download what is pinned.",
        "outdated": "Say what changed upstream, and whether it still fits.",
        "prune": "Delete the snapshots, engines and caches that nothing uses.",
        "engine": "List, install, upgrade or remove engines.",
    },
    "Work with other tools": {
        "emit": "Write a shell, llama-swap, systemd or Docker config.",
        "import": "Turn a launch file or a recipe into sparkserve.toml entries.",
        "check": "Judge and correct an engine's command or a launch file.",
    },
    "Measure speed": {
        "bench": "Measure speed, and compare models.",
        "tune": "Find faster settings on this machine.",
    },
    "Find a fault": {
        "doctor": "Check this machine, or a server's answers.",
        "diagnose": "Find the cause of a failure in an engine's log.",
        "verify": "Check a checkpoint for damage.",
    },
}
COMMANDS = {name: summary for commands in _JOBS.values() for name, summary in commands.items()}
INTERRUPTED = 130


def _keep_config(ctx: click.Context, _: click.Parameter, path: str | None) -> None:
    """Keep --config for `parameters.find_project`, whether it stands before the command's name or after it."""
    if path is not None:
        ctx.meta["config"] = path


_CONFIG = click.Option(
    ["--config"],
    type=click.Path(readable=False),
    metavar="FILE",
    expose_value=False,
    callback=_keep_config,
    help="Use this sparkserve.toml, and the lock beside it. By default, SPARKSERVE_CONFIG or the nearest.",
)


def _add_config_option(command: click.Command) -> None:
    if _CONFIG not in command.params:
        command.params.append(_CONFIG)
    for child in command.commands.values() if isinstance(command, click.Group) else ():
        _add_config_option(child)


class _Commands(SuggestingGroup):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = f"{cmd_name}_" if keyword.iskeyword(cmd_name) else cmd_name
        command: click.Command = importlib.import_module(f"sparkserve.cli.commands.{module}").command
        _add_config_option(command)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, COMMANDS))
        for job, commands in _JOBS.items():
            with formatter.section(job):
                formatter.write_dl([(name.ljust(width), summary) for name, summary in commands.items()])


@click.group("sparkserve", cls=_Commands, params=[_CONFIG], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="sparkserve")
def group() -> None:
    """Serve a large model with vLLM, SGLang or llama.cpp in one command, with no recipe."""


@group.result_callback()
def _render(result: output.Result[object] | int | None) -> int | None:
    """Print what a command returns. One that goes on after its result has rendered it, and returns an exit code."""
    return output.render(result) if isinstance(result, output.Result) else result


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
        takes_flags = error.ctx and re.search("-- (ENGINE|COMMAND)", " ".join(error.ctx.get_usage().split()))
        dashes = " Flags for the engine go after --." if takes_flags and isinstance(error, click.NoSuchOption) else ""
        return output.print_failure(InputError(error.format_message(), f"See {command} --help.{dashes}", code="usage"))
    except SparkserveError as error:
        return output.print_failure(error)
    except OSError as error:
        return output.print_failure(explain_os_error(error))
    except (click.Abort, KeyboardInterrupt):
        output.print_failure(SparkserveError("Interrupted.", "", code="interrupted"))
        return INTERRUPTED


def main() -> NoReturn:
    # SIGTERM and a closed terminal unwind as Ctrl-C does, so that everything is cleaned up. Respect nohup.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    # Imports make many objects and little garbage. Collecting it, on the way and at exit, is a tenth of a plan's time.
    gc.set_threshold(100_000)
    code = run(sys.argv[1:])
    gc.freeze()
    try:
        sys.stdout.flush()
    except OSError:  # it has been reported, and Python would report it again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(code)
