"""Turns the `filters` of a llama-swap entry into presets."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sparkserve.catalog.yaml_text import format_value, get_mapping
from sparkserve.core import secrets
from sparkserve.core.presets import RESERVED, Preset
from sparkserve.launchfiles.formats.source import name_keys
from sparkserve.launchfiles.shell.unknowns import is_known
from sparkserve.store.config_presets import is_sendable

Expand = Callable[[Any], Any]  # puts the macros into a scalar
_CARRIED = {"stripParams", "strip_params", "setParams", "setParamsByID"}


def read_filters(
    filters: Mapping[str, Any], names: Sequence[str], expand: Expand
) -> tuple[dict[str, Preset], list[str]]:
    """Return a preset for each name under which the filters change a request, and what no preset can hold.

    `names` are the entry's own, and then its aliases. Each key of setParamsByID is one more.
    """
    stripped = format_value(expand(filters.get("stripParams") or filters.get("strip_params")))
    common = dict.fromkeys(filter(None, map(str.strip, stripped.split(",")))) | get_mapping(filters, "setParams")
    by_name = {format_value(expand(name)): own for name, own in get_mapping(filters, "setParamsByID").items()}
    presets, lost = {}, name_keys(filters, _CARRIED, "filters.")
    for name in dict.fromkeys([*names, *by_name]):
        changes = {}
        for path, written in (common | get_mapping(by_name, name)).items():
            value = json.loads(format_value([_expand_all(written, expand)]))[0]
            if _can_carry(path, value):
                changes[str(path)] = value
            else:
                lost.append(f"the filter on `{path}`")
        if changes or name not in names:
            presets[name] = _build_preset(names[0], changes)
    return presets, lost


def _expand_all(value: Any, expand: Expand) -> Any:
    if isinstance(value, dict):
        return {key: _expand_all(each, expand) for key, each in value.items()}
    return [_expand_all(each, expand) for each in value] if isinstance(value, list) else expand(value)


def _can_carry(path: str, value: Any) -> bool:
    """Return True if a preset can make this change. llama-swap's paths can also lead into lists, as in tools.0."""
    parts, text = path.split("."), json.dumps({path: value}, ensure_ascii=False)
    is_plain = all(part and not part.lstrip("-").isdigit() for part in parts) and parts[0] not in RESERVED
    can_be_written = value is None or is_sendable(value, len(parts))
    return is_plain and can_be_written and is_known(text) and not any(secrets.find_embedded(text))


def _build_preset(model: str, changes: Mapping[str, Any]) -> Preset:
    """Return the preset that sets these paths and drops those with None.

    llama-swap replaces a table where a preset merges it, so the request's own table is dropped too.
    """
    fields: dict[str, Any] = {}
    for path, value in changes.items():
        if value is None:
            continue
        (*outer, last), table = path.split("."), fields
        for part in outer:
            if not isinstance(table.get(part), dict):
                table[part] = {}
            table = table[part]
        table[last] = value
    drop = tuple(path for path, value in changes.items() if value is None or isinstance(value, dict))
    return Preset(model, fields, drop=drop)
