"""Lays out and quotes commands, for all the targets."""

import json
import re
import shlex
import shutil
from collections.abc import Callable, Iterable, Sequence

from sparkserve.core.errors import InputError
from sparkserve.emit.job import Server, Variable

# For targets that start with no PATH of the user's.
_USUAL_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
# What YAML does not allow in a file, or takes for a line break; and DEL.
UNPRINTABLE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")


def lay_out_rows(argv: Sequence[str], quote: Callable[[str], str]) -> list[str]:
    """Return a command as quoted rows, one for each flag and its value."""
    lines: list[list[str]] = []
    for word in argv:
        is_full = bool(lines) and lines[-1][0].startswith("-") and len(lines[-1]) > 1
        if not lines or is_full or (word.startswith("-") and word != "-m"):
            lines.append([])
        lines[-1].append(word)
    return [" ".join(map(quote, line)) for line in lines]


def quote_for_shell(word: str) -> str:
    return f'"{word}"' if isinstance(word, Variable) else shlex.quote(word)


def quote_for_yaml(text: str) -> str:
    """Quote text as a JSON string, which is valid YAML and never turns into a number or a boolean."""
    return UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(text, ensure_ascii=False))


def format_comment(text: str) -> str:
    """Return the text as one comment line, which no target can read as anything more."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return f"# {text.replace('${', '$ {')}".rstrip("\\ ")


def make_absolute(argv: Sequence[str], server: Server) -> tuple[str, ...]:
    """Return the command with an absolute program. One that is not installed yet is looked up at the start, by env."""
    if argv[0].startswith("/"):
        return tuple(argv)
    found = shutil.which(argv[0]) if server.container else None
    return (found, *argv[1:]) if found and found.startswith("/") else ("/usr/bin/env", *argv)


def add_path(server: Server) -> dict[str, str]:
    """Return the server's variables with a full PATH."""
    rest = [server.env["PATH"]] if "PATH" in server.env else _USUAL_PATH
    return {**server.env, "PATH": ":".join(dict.fromkeys([*server.path, *rest]))}


def refuse_matches(texts: Iterable[str], pattern: re.Pattern[str], server: Server, why: str, fix: str) -> None:
    """Raise InputError if any of the texts matches `pattern`, which the target cannot carry."""
    for text in texts:
        if not isinstance(text, Variable) and pattern.search(text):
            message = f"{server.name!r} cannot be written with {text[:200]!r}: {why}."
            raise InputError(message, fix, code="cannot-carry")
