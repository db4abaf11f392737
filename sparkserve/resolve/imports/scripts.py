"""Start scripts and `docker run` lines."""

from collections.abc import Iterable, Mapping, Sequence

from sparkserve.engines import invocation, shell
from sparkserve.resolve.imports.source import Source

# They change nothing about the server.
_HARMLESS = frozenset(
    {"set", "echo", "printf", "exit", "wait", "sleep", "true", ":", "fi", "done", "esac", "}", "[", "[[", "test", "tee"}
)


def read(text: str, known: Mapping[str, str]) -> list[Source]:
    lost = other_commands(text, known)
    return [Source(None, found, lost=lost) for found in invocation.in_script(text, known)]


def other_commands(text: str, known: Mapping[str, str]) -> tuple[str, ...]:
    others = (each.words for each in shell.statements(text, known) if not invocation.in_words(each.words, known))
    return named(others)


def named(commands: Iterable[Sequence[str]]) -> tuple[str, ...]:
    """By their first words only, since a later one may be a secret."""
    starts = (
        " ".join(w for w in words[:2] if "=" not in w) for words in commands if words and words[0] not in _HARMLESS
    )
    return tuple(f"the command {start}" for start in dict.fromkeys(starts))
