"""Ties a flag to a setting, and reads and writes its value. A reader's ValueError says what the value should be."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sparkserve.core.table import plain

_SCALES = {"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


@dataclass(frozen=True)
class Option:
    """One engine flag, the setting that it holds, and how to read its value."""

    setting: str
    flag: str
    read: Callable[[str], Any] = str
    means: int | str | None = None  # for a flag that takes no value


def count(text: str) -> int:
    """Parse a whole number above zero."""
    if not re.fullmatch(r"\d{1,15}", text, re.ASCII) or not int(text):
        raise ValueError("a whole number above zero")
    return int(text)


def amount(text: str) -> int:
    """Parse a whole number with the engines' suffixes: 32k is 32,000 and 32K is 32,768."""
    if match := re.fullmatch(r"(\d{1,15})([KMGT])i?|(\d{1,15}(?:\.\d+)?)([kmgt])", text, re.ASCII):
        text = str(int(float(match[1] or match[3]) * _SCALES[match[2] or match[4]]))
    try:
        return count(text)
    except ValueError:
        raise ValueError("a whole number above zero, such as 32768 or 32K") from None


def number(text: str) -> float:
    """Parse a number that is not negative."""
    try:
        if math.isfinite(value := float(text)) and 0 <= value < 2**31:
            return value
    except ValueError:
        pass
    raise ValueError("a number that is not negative")


def name(text: str) -> str | None:
    """Parse the name of a backend or dtype. `auto` leaves the choice open, and gives None."""
    return None if plain(text) == "auto" else plain(text)


def mapping(text: str) -> dict[str, Any]:
    """Parse a JSON object."""
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except (ValueError, RecursionError):
        pass
    raise ValueError("a JSON object, in single quotes so that the shell keeps its double ones")


def named_path(text: str) -> dict[str, str]:
    """Parse one adapter: NAME=PATH, a JSON object with either engine's keys, or a path that is its own name."""
    if not text.startswith("{"):
        label, equals, path = text.partition("=")
        return {label: path if equals else label}
    entry = {key.removeprefix("lora_"): str(value) for key, value in mapping(text).items()}
    if not {"name", "path"} <= entry.keys():
        raise ValueError("NAME=PATH, or a JSON object with a name and a path")
    return {entry["name"]: entry["path"]}


def spelled(value: object) -> str:
    """Format a value for a command line, a mapping as compact JSON."""
    return json.dumps(value, separators=(",", ":")) if isinstance(value, dict) else str(value)
