"""Puts our entries into a llama-swap config that the user keeps."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sparkserve.catalog.yaml_text import Text, format_value, get_mapping, list_items, list_values
from sparkserve.core.errors import InputError
from sparkserve.emit import quoting
from sparkserve.emit.llama_swap import GROUP
from sparkserve.emit.yaml_edit import Changes, Document, NotEditable, format_list

# These belong with `cmd`, so old ones go. Any other key of an entry that we do not write is the user's.
_OURS = ("cmdStop", "useModelName", "checkEndpoint")
_STARTUP = ("hooks", "on_startup")
_FIX = "Nothing was changed. Write a file of its own with -o, and give llama-swap its folder with -config-dir."


def merge_config(theirs: str, ours: str, path: Path) -> str:
    """Return the text of the user's config, `theirs`, with our entries merged in."""
    try:
        document = Document(theirs, "it")
        return document.apply(_list_changes(document, Document(ours, "the output")))
    except (InputError, NotEditable) as error:
        message = f"{path} cannot be merged into: {str(error).removesuffix('.')}."
        raise InputError(message, _FIX, code="cannot-merge") from None


def _list_changes(theirs: Document, ours: Document) -> Changes:
    mine = _list_names(get_mapping(ours.root, "models"))
    for name, entry in get_mapping(theirs.root, "models").items():
        if name not in get_mapping(ours.root, "models") and (taken := mine & _list_names({name: entry})):
            raise NotEditable(f"its entry {name} already answers to {min(taken)}")
    changes: dict[str, str | Changes] = {}
    timeout = format_value(theirs.root.get("healthCheckTimeout") or "0")
    is_number = re.fullmatch(r"[0-9]{1,9}", timeout)  # and not a macro
    if is_number and int(timeout) < int(ours.root["healthCheckTimeout"]):
        changes["healthCheckTimeout"] = ours.extract_block("healthCheckTimeout")
    changes["models"] = {name: _merge_entry(theirs, ours, name, mine) for name in get_mapping(ours.root, "models")}
    if peers := get_mapping(ours.root, "peers"):
        changes["peers"] = {name: ours.extract_block("peers", name) for name in peers}
    return {**changes, **_merge_groups(theirs.root, ours)}


def _list_names(entries: dict[str, Any]) -> set[str]:
    return {each for name, entry in entries.items() for each in (name, *list_values(get_mapping(entry).get("aliases")))}


def _merge_entry(theirs: Document, ours: Document, name: str, mine: set[str]) -> "str | Changes":
    old, new = get_mapping(theirs.root, "models", name), get_mapping(ours.root, "models", name)
    if not old:
        return ours.extract_block("models", name)
    changes = {key: ours.extract_block("models", name, key) for key in new}
    changes |= {key: "" for key in _OURS if key in old and key not in new}
    if "aliases" in new and (added := [alias for alias in list_values(old.get("aliases")) if alias not in mine]):
        changes["aliases"] = format_list("aliases", [*list_values(new["aliases"]), *added])
    if "env" in old:
        kept = _keep_variables(theirs, old, new)
        changes["env"] = changes.get("env", "env:\n" if kept else "") + kept
    return {key: block for key, block in changes.items() if key not in new or block != _find_block(theirs, name, key)}


def _find_block(document: Document, name: str, key: str) -> str | None:
    try:
        return document.extract_block("models", name, key)
    except NotEditable:
        return None


def _keep_variables(theirs: Document, old: dict[str, Any], new: dict[str, Any]) -> str:
    """Return the lines of an entry's `env` that the user added.

    A variable that an earlier plan set has its reason among the comments in `cmd`.
    """
    reasons = re.findall(r"(?m)^ *# ([\w, ]+):", format_value(old.get("cmd")))
    planned = {name for names in reasons for name in names.split(", ")}
    replaced = {setting.partition("=")[0] for setting in list_values(new.get("env"))}
    from_mapping = [f"{key}={format_value(value)}" for key, value in get_mapping(old, "env").items()]
    lines = []
    for setting in from_mapping or list_items(old["env"]):
        if isinstance(setting, str) and setting.partition("=")[0] not in planned | replaced:
            lines += _find_item_lines(theirs, setting) or [f"- {quoting.quote_for_yaml(setting)}\n"]
    return "".join(f"  {line}" for line in lines)


def _find_item_lines(document: Document, item: str) -> list[str]:
    """Return a list item's lines as typed, with the comments above and beside it, if it has a line to itself."""
    if not isinstance(item, Text) or item.line != item.last_line:
        return []
    if document.lines[item.line][: item.column].strip() != "-":
        return []
    first = item.line
    while document.lines[first - 1].lstrip().startswith("#"):
        first -= 1
    return [line.lstrip() for line in document.lines[first : item.line + 1]]


def _is_ours(group: str) -> bool:
    return group == GROUP or group.startswith(f"{GROUP}-")


def _merge_groups(theirs: dict[str, Any], ours: Document) -> Changes:
    """Return the changes that put our entries in their groups and update the preload list.

    An entry is removed from our other groups, since it is sized only for its current ones.
    """
    router, names = get_mapping(theirs, "routing", "router"), get_mapping(ours.root, "models")
    place = ("routing", "router", "settings", "groups") if router else ("groups",)
    old = {group: list_values(get_mapping(each).get("members")) for group, each in get_mapping(theirs, *place).items()}
    new = {group: list_values(each["members"]) for group, each in get_mapping(ours.root, "groups").items()}
    if new and (theirs.get("matrix") or router.get("use") == "matrix"):
        raise NotEditable("it routes by a matrix, which excludes the groups that these models need")
    grouped = {name for members in new.values() for name in members}
    groups: dict[str, str | Changes] = {group: ours.extract_block("groups", group) for group in new}
    for group, members in old.items():
        if not _is_ours(group) and (taken := grouped.intersection(members)):
            raise NotEditable(f"{min(taken)} is in the group {group}, and a model can be in only one")
        rest = [name for name in members if name not in names]
        if _is_ours(group) and group not in new and rest != members:
            groups[group] = {"members": format_list("members", rest)} if rest else ""
    was_ours = {name for group, members in old.items() if _is_ours(group) for name in members if name in names}
    replaced = {name for group in new for name in old.get(group, ())}
    return {**(_nest_changes(place, groups) if groups else {}), **_merge_preload(theirs, ours, was_ours | replaced)}


def _merge_preload(theirs: dict[str, Any], ours: Document, stale: set[str]) -> Changes:
    """Return the changes to the preload list.

    `stale` are the entries that were in a group of ours, which decided whether they were preloaded.
    """
    before = list_values(get_mapping(theirs, *_STARTUP).get("preload"))
    wanted = list_values(get_mapping(ours.root, *_STARTUP).get("preload"))
    kept = [name for name in before if name not in stale and name not in wanted]
    if kept + wanted == before:
        return {}
    block = ours.extract_block(*_STARTUP, "preload") if wanted and not kept else format_list("preload", kept + wanted)
    return _nest_changes(_STARTUP, {"preload": block})


def _nest_changes(path: Sequence[str], changes: Changes) -> Changes:
    return {path[0]: _nest_changes(path[1:], changes)} if path else changes
