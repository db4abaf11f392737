"""Sizes and counts, as people type and read them."""

import re
from collections.abc import Sequence

from sparkserve.core.errors import InputError

MIB = 2**20
GIB = 2**30

_AMOUNT = re.compile(r"\s*(\d{1,18}(?:\.\d+)?)\s*([a-z]*)\s*")
_BYTES = {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
} | {"b": 1}


def parse_size(text: str | int) -> int:
    """Parse `60GiB`, `60G` or `64.4GB` into bytes. A small bare number is refused: it is too likely to mean GiB."""
    match = _AMOUNT.fullmatch(str(text).lower())
    count = int(float(match[1]) * _BYTES.get(match[2] or "b", 0)) if match else 0
    if count >= MIB:
        return count
    raise InputError(f"{text!r} is not a size.", "Give a number and a unit, such as 60GiB.")


def parse_tokens(text: str | int) -> int:
    """Parse a count of tokens such as `32768`, `32,768` or `32K`. K and M are powers of two, in either case."""
    match = _AMOUNT.fullmatch(re.sub(r"[,_](?=\d{3}(?!\d))", "", str(text).lower()))
    scale = match and {"": 1, "k": 1024, "m": MIB}.get(match[2])
    if match and scale and (scale > 1 or match[1].isdigit()) and (count := int(float(match[1]) * scale)) > 0:
        return count
    raise InputError(f"{text!r} is not a number of tokens.", "Give a whole number above zero, such as 32768 or 32K.")


def size(count: float) -> str:
    """Format a count of bytes for people, such as `1.5 GiB`."""
    for unit, scale, least in (("GiB", GIB, GIB / 2), ("MiB", MIB, MIB), ("KiB", 1024, 1024)):
        if abs(count) >= least:
            return f"{count / scale:,.1f} {unit}"
    return f"{count:.0f} B"


def plural(count: int, noun: str) -> str:
    """Format a count with its noun, such as `1 file` or `2 files`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step


def join_first(names: Sequence[str], most: int = 3) -> str:
    """Join the first few names with commas, and count the rest."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def duration(seconds: float) -> str:
    """Format seconds in the largest unit that they fill, such as `3 min`."""
    unit, length = next((pair for pair in (("d", 86400), ("h", 3600), ("min", 60)) if seconds >= pair[1]), ("s", 1))
    return f"{max(seconds, 0) // length:.0f} {unit}"
