"""Reads start scripts, and commands as people paste them."""

import re
from dataclasses import replace

from sparkserve.core.errors import InputError
from sparkserve.launchfiles.formats.source import Source, find_sources
from sparkserve.launchfiles.shell.bash import interpreter, syntax
from sparkserve.launchfiles.shell.caveats import Place
from sparkserve.launchfiles.shell.invocation import Call, Invocation, Reading

# A command that starts in the middle of a sentence, or stands in its backquotes.
_PROGRAMS = r"(?:vllm|sglang) serve|python3? -m|docker run|[\w./~-]{0,80}llama-server(?= -)"
_STARTS = rf"(?:\b[A-Z_]{{1,60}}+=\S{{1,200}}+ ){{0,20}}(?:{_PROGRAMS}) "
_IN_SENTENCE = re.compile(
    rf"^(?![ \t]*+(?:#|echo|printf))[^\n\"=]{{0,300}}?(?:`({_STARTS}[^`]*+)`[^\n]*|(?<=[: \uff1a])(?={_STARTS}))",
    re.MULTILINE,
)
_MOST_CHOICES = 400


def names_engine(text: str) -> bool:
    """Return True if the text has a command that may start an engine."""
    return bool(re.search(_STARTS, text))


def is_script(text: str) -> bool:
    """Return True if a code block is valid bash or has an engine's command, and so is not a log or a diagram."""
    try:
        return names_engine(text) or not syntax.parse(text, Place(), True).find_fault()
    except InputError:
        return False


def read(text: str, call: Call, reading: Reading, script: str = "bash") -> list[Source]:
    """Return the launches of a script. If its first argument chooses among several, each choice is tried."""
    is_pasted = not text.startswith("#!")

    def run(text: str, arguments: list[str] | None) -> list[Invocation]:
        return interpreter.run_script(text, call, reading, script, arguments, is_pasted=is_pasted)

    def search() -> list[Invocation]:
        reading.choices = []
        found = run(text, None)
        if not found and is_pasted and reading.is_eager and _IN_SENTENCE.search(text):
            found = run(_IN_SENTENCE.sub(lambda match: match[1] or "", text), None)
        was_eager, reading.is_eager = reading.is_eager, False
        choices = list(dict.fromkeys(reading.choices))[:_MOST_CHOICES]
        offered = [replace(each, name=choice) for choice in choices for each in run(text, [choice])]
        reading.is_eager = was_eager
        # With start, stop and restart there is one server, and `start` is not its name.
        is_menu = len({each.identity for each in offered}) > 1
        return offered if is_menu else [replace(each, name=None) for each in offered] or found

    return find_sources(None, search, reading)
