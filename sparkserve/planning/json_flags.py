"""Checks the value of a flag that takes JSON, whole or as `--flag.key value`, against the release's table."""

import json
import re
from collections.abc import Iterator
from typing import Any

from sparkserve.core.errors import suggest
from sparkserve.core.settings import Argument
from sparkserve.core.table import JsonValue, plain

_SIZE = re.compile(r'("(?:[^"\\]|\\.)*+"?)|\b\d++(?:\.\d++)?[kKmMgGtT]\b')  # vLLM takes 80m for a number
_UNRESOLVED = re.compile(r"[$`]|\{\{")  # as a launch file wrote it, with a value that only running it would give
_PAIR = re.compile(r"\s*(\w+)=(\d{1,9})\s*")
_TRUTHS = ("0", "1", "t", "f", "y", "n", "true", "false", "yes", "no", "on", "off")
_TYPE_NAMES = {
    "array": "a list",
    "boolean": "true or false",
    "integer": "a whole number",
    "number": "a number",
    "object": "a JSON object",
    "string": "text",
}


def find_mistakes(argument: Argument, allowed: JsonValue) -> Iterator[tuple[str, str]]:
    """Yield each mistake with its fix. A message goes on from the name of the release, and shows no free value."""
    text = argument.value
    if text in ("", "None") or _UNRESOLVED.search(text + argument.key):
        return
    try:
        value = json.loads(_SIZE.sub(lambda found: found[1] or "1", text))
    except (ValueError, RecursionError):
        if not argument.key:
            fix = "Write it with double quotes inside, and single quotes around it so that the shell keeps them."
            yield f"needs JSON for {argument.flag}, and this value is not JSON.", fix
            return
        value = text
    for key in reversed(argument.key.split(".") if argument.key else []):
        value = {key.removesuffix("+"): [text] if key.endswith("+") else value}
    yield from _compare(value, allowed, argument.flag)


def respell_pairs(argument: Argument) -> Argument | None:
    """Return the argument as JSON if it is in the old form `image=3,video=1`."""
    pairs = [_PAIR.fullmatch(part) for part in argument.value.split(",")]
    if argument.key or not all(pairs):
        return None
    counts = {pair[1]: int(pair[2]) for pair in pairs if pair}
    return Argument.of(argument.flag, json.dumps(counts, separators=(",", ":")))


def _compare(value: Any, allowed: JsonValue, place: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and allowed.keys:
        for key, inner in value.items():
            if known := allowed.keys.get(key.replace("-", "_") if allowed.takes_dashes else key):
                yield from _compare(inner, known, f"{place}.{key}")
            else:
                yield f"has no key {key[:60]!r} in {place}.", suggest(key, allowed.keys)
    elif value is None or any(_converts_to(name, value) for name in allowed.types):
        return
    elif allowed.choices:
        word = str(int(value) if isinstance(value, bool) else value).removesuffix(".0")
        if not {plain(word), plain(str(value))} & set(map(plain, allowed.choices)):
            yield f"does not accept {json.dumps(value)[:60]} for {place}.", suggest(word[:60], allowed.choices)
    elif allowed.types:
        needed = " or ".join(_TYPE_NAMES[name] for name in allowed.types)
        yield f"needs {needed} for {place}.", f"Give it {needed}, or leave it out."


def _converts_to(name: str, value: Any) -> bool:
    """Return True if pydantic takes the value for this JSON type. It reads numbers and truths from text."""
    if name == "boolean":
        return value in (0, 1) or str(value).lower() in _TRUTHS
    if name in ("integer", "number"):
        try:
            return float(value).is_integer() or name == "number"
        except (TypeError, ValueError, OverflowError):
            return False
    return isinstance(value, {"array": list, "object": dict, "string": str}[name])
