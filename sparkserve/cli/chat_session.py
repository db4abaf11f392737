"""The terminal's side of `chat`: reading questions, and printing answers as they come."""

import contextlib
import signal
import sys
from typing import NoReturn

import click
from msgspec import Struct

from sparkserve.cli import output
from sparkserve.clients.conversation import Answer, Conversation, Part
from sparkserve.core.errors import SparkserveError
from sparkserve.core.units import plural

_QUOTES = '"""'
_HELP = f"""\
/clear         Forget the conversation.
/system TEXT   Set the system message; with no TEXT, drop it.
/bye           Leave, as Ctrl-D does.
{_QUOTES}            Begin and end a message of several lines.
Ctrl-C         Stop the answer."""


class _Report(Struct):
    served_name: str
    tokens_per_second: float | None
    answer: Answer
    embeds = ("answer",)


class _Printer:
    """Prints the answer on standard output, and thinking on standard error, dimmed."""

    def __init__(self) -> None:
        self._part: Part | None = None
        self._ends_line = True

    def print_piece(self, part: Part, piece: str) -> None:
        text = output.sanitize(piece.replace("\r", ""))
        if part != self._part:
            if not (text := text.lstrip("\n")):
                return
            self.finish()
            self._part = part
            if part == "thinking":
                _print_aside("Thinking...")
        if text:
            is_thinking = part == "thinking"
            click.echo(click.style(text, dim=True) if is_thinking else text, nl=False, err=is_thinking)
            self._ends_line = text.endswith("\n")

    def finish(self) -> None:
        if not self._ends_line:
            click.echo(err=self._part == "thinking")
        if self._part == "thinking":
            _print_aside("...done thinking.\n")
        self._part, self._ends_line = None, True


def answer_question(conversation: Conversation, question: str) -> Answer:
    if output.wants_json():
        answer = conversation.ask(question, lambda *_: None)
        output.render(output.Result(_Report(conversation.connection.model, answer.tokens_per_second, answer)))
        return answer
    printer = _Printer()
    try:
        answer = conversation.ask(question, printer.print_piece)
    finally:
        printer.finish()
    _print_aside(_summarize_answer(answer))
    return answer


def talk(conversation: Conversation) -> None:
    """Hold a conversation on the terminal, until /bye or Ctrl-D."""
    with contextlib.suppress(ImportError):
        import readline  # it gives `input` editing and the arrow keys

        readline.parse_and_bind("set enable-bracketed-paste on")  # so that pasted lines make one message
    # Elsewhere these act as Ctrl-C does, which here would only stop an answer.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, _abort)
    _print_aside(output.sanitize(f"Talking to {conversation.connection.name}. /help lists the commands."))
    while True:
        try:
            message = _read_message()
            if message in ("/bye", "/exit", "/quit"):
                return
            if message and not _obey_command(conversation, message):
                answer_question(conversation, message)
                output.print_progress("")
        except KeyboardInterrupt:
            _print_aside("\nCtrl-D or /bye leaves.")
        except EOFError:
            output.print_progress("")
            return
        except SparkserveError as error:
            output.print_progress(*output.format_findings([error.finding()]))


def _read_message() -> str:
    text = _read_line(">>> ").strip()
    if not text.startswith(_QUOTES):
        return text
    text = text.removeprefix(_QUOTES)
    while not text.rstrip().endswith(_QUOTES):
        text += "\n" + _read_line("... ")
    return text.rstrip().removesuffix(_QUOTES).strip("\n")


def _read_line(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    click.echo(prompt, nl=False, err=True)  # `input` would write it among the answers
    return input()


def _obey_command(conversation: Conversation, message: str) -> bool:
    """Carry out a /command. Return False for a message that is none, such as one that begins with a path."""
    word, _, rest = message.partition(" ")
    if word == "/clear":
        conversation.exchanges = []
        _print_aside("The conversation is forgotten.")
    elif word == "/system":
        conversation.system = rest.strip() or None
        _print_aside(f"The system message is {'set' if conversation.system else 'dropped'}.")
    elif word == "/?" or (word.startswith("/") and word[1:].isalpha() and not rest):
        _print_aside(_HELP if word in ("/?", "/help") else f"There is no command {word}.\n{_HELP}")
    else:
        return False
    return True


def _summarize_answer(answer: Answer) -> str:
    parts = [plural(answer.tokens, "token")]
    if rate := answer.tokens_per_second:
        parts.append(f"{rate:.1f} tok/s")
    if answer.first_token_seconds:
        parts.append(f"the first after {answer.first_token_seconds:.2f} s")
    ending = {"interrupted": " You stopped it.", "length": " It was cut off by --max-tokens or the context."}
    forgotten = (
        f" To make room, it forgot the first {plural(answer.forgotten, 'exchange')}." if answer.forgotten else ""
    )
    return f"{', '.join(parts)}.{ending.get(answer.finish_reason or '', '')}{forgotten}"


def _print_aside(text: str) -> None:
    output.print_progress(click.style(text, dim=True))


def _abort(*_: object) -> NoReturn:
    raise click.Abort
