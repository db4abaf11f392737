"""Puts our entries into a llama-swap config that the user keeps."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from sparkserve.core.errors import InputError
from sparkserve.emit import yaml_edit
from sparkserve.emit.llama_swap import GROUP

_Path = tuple[str, ...]
# These belong with `cmd`, so old ones go. Any other key of an entry that we do not write is the user's.
_OURS = ("cmdStop", "env", "useModelName", "checkEndpoint")
_FIX = "Nothing was changed. Write a file of its own with -o, and give llama-swap its folder with -config-dir."


def merged(theirs: str, ours: str, path: Path) -> str:
    text = theirs + "\n" * (bool(theirs) and not theirs.endswith("\n"))
    try:
        wanted = _load(text)
        for place, lines in _edits(_load(text), ours):
            text = yaml_edit.put(text, place, lines)
            wanted = _with(wanted, place, _load(lines))
        # An anchor that another entry shares, or a layout that the edits misread, shows up here.
        if _load(text) != wanted:
            raise yaml_edit.NotEditable("an edit would change other entries too")
    except (yaml.YAMLError, yaml_edit.NotEditable, RecursionError) as error:
        message = f"{path} cannot be merged into: {' '.join(str(error).split())}."
        raise InputError(message, _FIX, code="cannot-merge") from None
    return text


def _edits(theirs: dict[str, Any], text: str) -> Iterator[tuple[_Path, str]]:
    ours = _load(text)
    _require_free_names(theirs, ours)
    timeout = theirs.get("healthCheckTimeout", 0)
    if isinstance(timeout, int | None) and (timeout or 0) < ours.get("healthCheckTimeout", 0):  # a macro is left alone
        yield ("healthCheckTimeout",), yaml_edit.block(text, ["healthCheckTimeout"])
    for name, entry in _at(ours, "models").items():
        if old := _at(theirs, "models", name):
            yield from ((("models", name, key), yaml_edit.block(text, ["models", name, key])) for key in entry)
            yield from ((("models", name, key), "") for key in _OURS if key in old and key not in entry)
        else:
            yield ("models", name), yaml_edit.block(text, ["models", name])
    yield from _group_edits(theirs, ours, text)


def _group_edits(theirs: dict[str, Any], ours: dict[str, Any], text: str) -> Iterator[tuple[_Path, str]]:
    router, names = _at(theirs, "routing", "router"), _at(ours, "models")
    place = ("routing", "router", "settings", "groups") if router else ("groups",)
    members = {group: _list(_at(theirs, *place, group), "members") for group in _at(theirs, *place)}
    if not _at(ours, "groups"):
        # Now sized to run alone, they must not stay in a group that runs at once.
        rest = [name for name in members.get(GROUP, []) if name not in names]
        if rest != members.get(GROUP, []):
            yield (*place, GROUP, "members"), f"members: {json.dumps(rest, ensure_ascii=False)}\n"
        return
    if theirs.get("matrix") or router.get("use") == "matrix":
        raise yaml_edit.NotEditable("it routes by a matrix, which excludes the group that --together writes")
    for group in members.keys() - {GROUP}:
        if taken := next((name for name in names if name in members[group]), None):
            raise yaml_edit.NotEditable(f"{taken} is in the group {group}, and a model can be in only one")
    yield (*place, GROUP), yaml_edit.block(text, ["groups", GROUP])
    preload = ("hooks", "on_startup", "preload")
    if _at(ours, "hooks") and _list(_at(theirs, *preload[:2]), "preload") in ([], members.get(GROUP)):
        yield preload, yaml_edit.block(text, preload)


def _require_free_names(theirs: dict[str, Any], ours: dict[str, Any]) -> None:
    mine = {each for name in _at(ours, "models") for each in (name, *_list(_at(ours, "models", name), "aliases"))}
    for name in _at(theirs, "models").keys() - _at(ours, "models").keys():
        if taken := mine & {name, *_list(_at(theirs, "models", name), "aliases")}:
            raise yaml_edit.NotEditable(f"its entry {name} already answers to {min(taken)}")


def _load(text: str) -> dict[str, Any]:
    document = yaml.safe_load(text) or {}
    if not isinstance(document, dict):
        raise yaml_edit.NotEditable("it is not a mapping")
    return document


def _at(document: Any, *path: str) -> dict[str, Any]:
    for key in path:
        document = document.get(key) if isinstance(document, dict) else None
    return document if isinstance(document, dict) else {}


def _list(entry: dict[str, Any], key: str) -> list[str]:
    return list(map(str, entry[key])) if isinstance(entry.get(key), list) else []


def _with(document: dict[str, Any], path: _Path, change: dict[str, Any]) -> dict[str, Any]:
    """A copy with one key changed or gone. Mappings that anchors share stay as they are."""
    if len(path) > 1:
        return document | {path[0]: _with(_at(document, path[0]), path[1:], change)}
    return {key: value for key, value in document.items() if key != path[0]} | change
