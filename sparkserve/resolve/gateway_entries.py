"""Reads the entries with `command` or `url`, which only the gateway serves."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from msgspec import structs

from sparkserve.core.entry_kinds import PORT, PeerEntry, ProgramEntry, find_kind
from sparkserve.core.errors import InputError
from sparkserve.core.options import Options, parse_values
from sparkserve.core.project import Project
from sparkserve.resolve import entries
from sparkserve.store import config, program_memory, trust
from sparkserve.store.config_schema import SHARED_KEYS

# What a program takes from [defaults] and from the command line. The rest there is meant for engines.
_INHERITED = ("ttl", "resident", "min_free", "hardware", "total_memory", "free_memory")


def choose_names(named: Sequence[str], project: Project) -> Sequence[str]:
    """Return the named entries, or with none those of every kind."""
    return entries.choose_names(named or list(config.load(project).models), project)


def find_trusted(word: str, overrides: Options) -> ProgramEntry | PeerEntry | None:
    """Return the program or the peer that a word names, or None for a model. Raises if its entry lacks a yes."""
    found = config.load(overrides.project)
    if not (key := entries.find_entry(word, found, overrides.project)):
        return None
    trust.require_trusted(found, key)
    if find_kind(found.models[key]) == "model":
        return None
    entry = read_entry(key, found, overrides)
    if isinstance(entry, ProgramEntry) and not entry.options.memory:
        return structs.replace(entry, peak_bytes=program_memory.find_peak(entry))
    return entry


def read_entry(key: str, found: config.ConfigFile, overrides: Options) -> ProgramEntry | PeerEntry:
    """Read an entry that has `command` or `url`. It may not be trusted."""
    table, project = found.models[key], overrides.project
    shared = {name: table[name] for name in SHARED_KEYS[find_kind(table)] if name in table}
    own = parse_values({"name": key, **shared}, f"{found.path}: models.{key}")
    if find_kind(table) == "url":
        return _read_peer(key, table, own.get("aliases", ()))
    defaults = entries.read_table({name: v for name, v in found.defaults.items() if name in _INHERITED}, project)
    typed = {name: value for name, value in overrides.given.items() if name in _INHERITED}
    return _read_program(key, table, replace(defaults, **own | typed))


def _read_program(key: str, table: Mapping[str, Any], options: Options) -> ProgramEntry:
    command = tuple(map(str, table["command"]))
    if not options.port and not any(PORT in word for word in (*command, *options.env.values())):
        fix = f"Write {PORT} in its command or env where the port goes, or set `port` to the one that it listens on."
        raise InputError(f"Nothing tells {key} which port to listen on.", fix)
    return ProgramEntry(
        name=key,
        options=options,
        command=command,
        health=table.get("health"),
        pass_env=tuple(table.get("pass_env", ())),
        stop_command=tuple(map(str, table.get("stop_command", ()))),
        interface_port=int(table["interface_port"]) if "interface_port" in table else None,
        remote_name=table.get("remote_name"),
    )


def _read_peer(key: str, table: Mapping[str, Any], aliases: tuple[str, ...]) -> PeerEntry:
    if table.get("all_models") and (
        single := next((each for each in ("remote_name", "aliases") if each in table), None)
    ):
        raise InputError(f"{key} has all_models, and {single} is for one model.", "Take one of them out.")
    urls = [table["url"]] if isinstance(table["url"], str) else table["url"]
    return PeerEntry(
        name=key,
        aliases=aliases,
        urls=tuple(_read_url(key, url) for url in urls),
        remote_name=table.get("remote_name"),
        key_variable=table.get("key_variable"),
        all_models=table.get("all_models", False),
    )


def _read_url(key: str, url: str) -> str:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not {*"@?#"} & {*url}:
            return url.rstrip("/").removesuffix("/v1")
    fix = "Write one such as http://spark2:8000, with no password or query. key_variable names its key's variable."
    raise InputError(f"{key} has a url that cannot be used.", fix)
