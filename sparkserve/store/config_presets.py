"""The [presets.NAME] tables of sparkserve.toml."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from sparkserve.core.errors import InputError
from sparkserve.core.presets import RESERVED, Preset

_DEEPEST = 20


def read_presets(tables: Mapping[str, Any], find_entry: Callable[[str], str | None], path: Path) -> dict[str, Preset]:
    """Return the presets in tables that the schema has accepted.

    A preset's model need not be an entry's own name, since adapters and peers have more.
    """
    presets = msgspec.convert(tables, dict[str, Preset])
    for name, preset in presets.items():
        place, owner = f"{path}: presets.{name}", find_entry(name)
        if owner and owner != find_entry(preset.model):
            message = f"{place} is for {preset.model}, but {name} is a name of the entry {owner}."
            raise InputError(message, "Rename one of them.", code="name-taken")
        if preset.model != name and preset.model in presets and not find_entry(preset.model):
            raise InputError(f"{place} is for {preset.model}, another preset.", "Name an entry, and repeat the fields.")
        changed = {*preset.set, *preset.default, *(field.partition(".")[0] for field in preset.drop)}
        if reserved := next((field for field in RESERVED if field in changed), None):
            raise InputError(f"{place} changes {reserved}, which only the client may choose.", "Take it out.")
        if not (is_sendable(preset.set) and is_sendable(preset.default)):
            message = f"{place} has a date, nan, inf or over {_DEEPEST} levels, which a request cannot hold."
            raise InputError(message, "Write text in quotes.")
    return presets


def is_sendable(value: object, depth: int = 0) -> bool:
    """Return True if both TOML and JSON can hold a value."""
    if isinstance(value, dict | list):
        parts = value.values() if isinstance(value, dict) else value
        return depth < _DEEPEST and all(is_sendable(part, depth + 1) for part in parts)
    return math.isfinite(value) if isinstance(value, float) else isinstance(value, str | int)
