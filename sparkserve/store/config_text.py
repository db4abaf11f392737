"""Edits the text of sparkserve.toml, and leaves its comments, order and spellings as they are."""

import re
import tomllib
from collections.abc import Mapping
from typing import Any

import tomlkit
from tomlkit.items import InlineTable

Table = Mapping[str, Any]


def edit_text(
    text: str, defaults: Table | None, entries: Mapping[str, Table | None], presets: Mapping[str, Table]
) -> str:
    """Make these tables read as given. An entry that is None is removed; defaults that are None are left alone."""
    sections = re.split(r"(?m)^(?=[ \t]*\[)", text)
    text = "".join(_cut_section(each) if _is_removed(each, defaults, entries) else each for each in sections)
    document: Any = tomlkit.parse(text.rstrip("\n") + "\n")
    if defaults is not None:
        _match_table(document.setdefault("defaults", tomlkit.table()), defaults)
    for name, values in entries.items():
        if values is None:
            document.get("models", {}).pop(name, None)  # one that has no header of its own
        else:
            _match_entry(document, "models", name, values)
    for name, preset in presets.items():
        _match_entry(document, "presets", name, preset)
    return tomlkit.dumps(document)


def _match_entry(document: Any, section: str, name: str, values: Table) -> None:
    if section not in document:
        document[section] = tomlkit.table(is_super_table=True)
    tables = document[section]
    is_new = name not in tables
    entry = (tomlkit.inline_table() if isinstance(tables, InlineTable) else tomlkit.table()) if is_new else tables[name]
    _match_table(entry, dict(sorted(values.items(), key=lambda pair: pair[0] != "model")))
    if is_new:
        tables[name] = entry


def _match_table(table: Any, values: Table, *, has_options: bool = True) -> None:
    spellings = {key.replace("-", "_") if has_options else key: key for key in table}
    for key in spellings.keys() - values.keys():
        del table[spellings[key]]
    for key, value in values.items():
        spelling = spellings.get(key, key)
        if isinstance(value, dict):
            table.setdefault(spelling, tomlkit.inline_table())
            _match_table(table[spelling], value, has_options=False)
        elif table.get(spelling) != value:
            table[spelling] = value


def _is_removed(section: str, defaults: Table | None, entries: Mapping[str, Table | None]) -> bool:
    """Return True if a header belongs to an entry or a part, such as [models.NAME.env], that is being removed."""
    try:
        header = tomllib.loads(section.partition("\n")[0]) if section.lstrip(" \t").startswith("[") else {}
    except tomllib.TOMLDecodeError:  # a line of a long text
        return False
    tables = [(parts, entries[name]) for name, parts in header.get("models", {}).items() if name in entries]
    if defaults is not None and "defaults" in header:
        tables.append((header["defaults"], defaults))
    return any(values is None or parts.keys() - values.keys() for parts, values in tables)


def _cut_section(section: str) -> str:
    """Remove a section but for its last comments, which are about the next table. tomlkit would remove them too."""
    lines = section.splitlines(keepends=True)
    last = max(number for number, line in enumerate(lines) if line.strip()[:1] not in ("", "#"))
    return "".join(lines[last + 1 :]).lstrip("\n")
