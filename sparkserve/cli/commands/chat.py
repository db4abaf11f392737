import os
import sys
from typing import Any

import click

from sparkserve import disk
from sparkserve.cli import chat_session, completion, output, parameters, start_parameters
from sparkserve.cli.views.lineup import show_refusal
from sparkserve.cli.views.terminal import TerminalReporter
from sparkserve.clients import connection, remote
from sparkserve.clients.conversation import Conversation
from sparkserve.core.errors import InputError
from sparkserve.core.project import Project
from sparkserve.store import config, servers


@click.command("chat", cls=parameters.WithModels)
@click.argument("model", required=False, shell_complete=completion.complete_model)
@click.argument("prompt", nargs=-1, metavar="[PROMPT]")
@click.option("--system", metavar="TEXT", help="The system message.")
@click.option("--max-tokens", type=click.IntRange(1), metavar="N", help="The longest answer, thinking included.")
@start_parameters.url
@start_parameters.starting
@parameters.force
@parameters.planning
@parameters.as_json
def command(
    model: str | None,
    prompt: tuple[str, ...],
    system: str | None,
    max_tokens: int | None,
    url: str | None,
    **values: Any,
) -> None:
    """Talk to MODEL, which is started unless it is up or the gateway serves it. The server stays up afterwards.

    With a PROMPT, text from a pipe or both, print one answer and end. Only the answer goes to standard output.
    """
    how, reporter = start_parameters.take_start_options(values), TerminalReporter()
    overrides = parameters.parse_options(values)
    if model and _is_prompt(model, overrides.project):
        prompt, model = (model, *prompt), None
    is_typing = sys.stdin is not None and sys.stdin.isatty()
    piped = "" if is_typing or sys.stdin is None else disk.decode(sys.stdin.buffer.read(), "The standard input")
    question = "\n\n".join(part for part in (" ".join(prompt), piped.rstrip()) if part.strip())
    if not question and (not is_typing or output.wants_json()):
        raise InputError("There is nothing to ask.", "Give a PROMPT, or pipe text in.", code="no-prompt")
    with show_refusal(listed=False):
        if url:
            opened = remote.find_connection(url, model, overrides)
        else:
            opened = connection.open_connection(connection.find_connection(model, overrides, reporter), how, reporter)
    conversation = Conversation(opened, system, max_tokens)
    if not question:
        chat_session.talk(conversation)
    elif chat_session.answer_question(conversation, question).finish_reason == "interrupted":
        raise click.Abort


def _is_prompt(word: str, project: Project) -> bool:
    """Return True if the first word is the prompt: it has a space in it, and names no model."""
    if len(word.split()) < 2 or word.startswith(("./", "../", "/", "~/")) or os.path.isdir(word):
        return False
    return not (servers.find_running(word, project) or config.load(project).find_entry(word))
