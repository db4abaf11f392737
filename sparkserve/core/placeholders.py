"""The places in a profile's text that are filled in: `{name}`, `{name|otherwise}` and `{@setting}`."""

import re
from collections.abc import Callable

_VALUE = re.compile(r"\{(\w+)(?:\|([^{}]*))?\}")
_FLAG = re.compile(r"\{@(\w+)\}")


def fill_values(text: str, look_up: Callable[[str], str | None]) -> str:
    """Return the text with each value, or its fallback, in its place."""
    return _VALUE.sub(lambda place: look_up(place[1]) or place[2] or "", text).strip()


def fill_flags(text: str, name_flag: Callable[[str], str]) -> str:
    """Return the text with the engine's flag for each setting in its place."""
    return _FLAG.sub(lambda place: name_flag(place[1]), text)


def list_required(text: str) -> list[str]:
    """Return the names of the values that have no fallback."""
    return [place[1] for place in _VALUE.finditer(text) if place[2] is None]
