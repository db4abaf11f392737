"""What `add` makes of an entry with `command` or `url`."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from sparkserve.catalog import documents
from sparkserve.core import secrets
from sparkserve.core.entry_kinds import EntryKind, find_kind
from sparkserve.core.errors import InputError, suggest
from sparkserve.core.options import DECLARATIONS, Options, spell_flag
from sparkserve.core.project import Project
from sparkserve.library import additions
from sparkserve.library.additions import Addition, Table
from sparkserve.resolve import gateway_entries
from sparkserve.store import config
from sparkserve.store.config import ConfigFile
from sparkserve.store.config_schema import OWN_KEYS, SHARED_KEYS, build_schema


def is_meant(found: ConfigFile, name: str | None, own: Mapping[str, Any]) -> bool:
    """Return True if `add` was given an option that only such entries take, or the name of one."""
    return (
        bool(config.convert_values(own))
        or find_kind(found.models.get(found.find_entry(name or "") or "", {})) != "model"
    )


def prepare_addition(
    found: ConfigFile, name: str | None, options: Options, written: Mapping[str, Any], unset: Sequence[str]
) -> Addition:
    """Work out what `add` would write. `written` has the options as typed, and `command` takes the words of `args`."""
    if name is None:
        raise InputError("A command or a url is one entry's own, so it has no default.", "Give it a NAME.")
    name, given = found.find_entry(name) or name, _read_given(written, options.project)
    old = found.models.get(name, {})
    kind = find_kind(old or given)
    if old and (kind == "model" or given.keys() & OWN_KEYS.keys() - {kind}):
        message = f"{found.path} already has {name}, as an entry with `{kind}`."
        raise InputError(
            message, f"Choose another name, or first: sparkserve rm {shlex.quote(name)}", code="name-taken"
        )
    if kind == "model":
        raise InputError(f"{name} needs --command or --url.", "Such as: add NAME --command -- PROGRAM --port {port}")
    if stray := next((key for key in given if key not in (*OWN_KEYS[kind], *SHARED_KEYS[kind])), None):
        flag = "A word after --" if stray == "args" else _spell_key(stray)
        fix = "Give --command to replace its program." if (kind, stray) == ("command", "args") else "Leave it out."
        raise InputError(f"{flag} does not apply to an entry with `{kind}`.", fix)
    table = _unset_keys(dict(old), unset, kind)
    for key in given.keys() & table.keys() & {"aliases", "pass_env", "env"}:
        given[key] = table[key] | given[key] if key == "env" else list(dict.fromkeys([*table[key], *given[key]]))
    addition = Addition(name, options.project, found, {kind: None} | table | given)
    gateway_entries.read_entry(name, addition.after, options)
    documents.validate({"models": {name: addition.table}}, build_schema(), found.path)
    return addition


def _read_given(written: Mapping[str, Any], project: Project) -> Table:
    given = config.convert_values(written)
    if given.pop("command", False):
        if "args" not in given:
            raise InputError("--command needs a program.", "Put it last: --command -- PROGRAM --port {port}")
        given["command"] = given.pop("args")
    if len(given.get("url", ())) == 1:
        given["url"] = given["url"][0]
    if "stop_command" in given:
        try:
            given["stop_command"] = shlex.split(given["stop_command"])
        except ValueError as error:
            raise InputError(f"--stop-command: {error}.", "Quote it as for a shell.") from None
    if secrets.find_in_program(given.get("command", ()), given.get("env", {})):
        fix = "Export it where the gateway runs, and name its variable with --pass-env."
        raise InputError("sparkserve.toml is meant to be shared, so add writes no key or token to it.", fix)
    return additions.make_portable(given, project)


def _unset_keys(table: Table, words: Sequence[str], kind: EntryKind) -> Table:
    keys = {_spell_key(key)[2:]: key for key in (*OWN_KEYS[kind], *SHARED_KEYS[kind]) if key != kind}
    for word in words:
        head, _, part = word.partition(".")
        if not (key := head if head in keys.values() else keys.get(head.removeprefix("--"))):
            raise InputError(f"--unset: an entry with `{kind}` has no {word} to take out.", suggest(word, keys))
        table = additions.drop_part(table, key, part)
    return table


def _spell_key(key: str) -> str:
    return spell_flag(key) if key in DECLARATIONS else f"--{key.replace('_', '-')}"
