"""Reads llama-swap configs, whole or one entry of them. No shell reads a `cmd`, but it is split as one would."""

import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from sparkserve.catalog.yaml_text import format_value, get_mapping, list_values
from sparkserve.launchfiles.formats.source import Source, find_call_sources, name_keys, place_at
from sparkserve.launchfiles.shell import unknowns
from sparkserve.launchfiles.shell.bash.pasted import straighten_quotes
from sparkserve.launchfiles.shell.bash.tokens import CURLY_QUOTED
from sparkserve.launchfiles.shell.invocation import Call, Reading, require_shallow, require_short

PORT = unknowns.mark_unknown("${PORT}")
# `proxy` and `checkEndpoint` only say how the server is reached, and `useModelName` repeats its served name.
_CARRIED = {"cmd", "env", "macros", "ttl", "aliases", "proxy", "checkEndpoint", "useModelName"}
_CARRIED_AT_TOP = {"models", "macros", "globalTTL"}
_MACRO = re.compile(r"\$\{([\w.-]+)\}")


def recognises(document: Mapping[str, Any]) -> bool:
    """Return True if the document is a llama-swap config, or entries copied out of one."""
    return any("cmd" in get_mapping(entry) for entry in _list_entries(document).values())


def read(document: Mapping[str, Any], call: Call, reading: Reading) -> Iterator[Source]:
    """Yield the launch of each model in a llama-swap config."""
    routed = set(re.findall(r'"([^"]*)"', format_value([document.get(key) for key in ("groups", "matrix", "routing")])))
    shared = {f"env.{name}": value for name, value in call.inherited.items()} | get_mapping(document, "macros")
    lost_by_all = name_keys(document, _CARRIED_AT_TOP) if "models" in document else []
    has_key = bool(document.get("apiKeys"))
    reading.secrets |= {key for key in list_values(document.get("apiKeys")) if not _MACRO.search(key)}
    for key, entry in _list_entries(document).items():
        name, entry = _unquote(str(key)), get_mapping(entry)
        reading.spend((len(shared) + len(lost_by_all)) // 100)
        macros = shared | get_mapping(entry, "macros") | {"MODEL_ID": name or "model", "PORT": PORT}
        command = _expand_macros(_join_lines(format_value(entry.get("cmd"))), macros, reading)
        try:
            words = shlex.split(_join_lines(straighten_quotes(command)))  # a macro may bring lines of its own
        except ValueError:
            yield Source(name, None, lost=("A quote in its cmd is never closed.",))
            continue
        start = replace(place_at(call, entry.get("cmd")), words=tuple(words))
        aliases = list_values(entry.get("aliases"))
        if straighten_quotes(command) != command:
            damage = "has typographic (curly) quotes, and llama-swap takes them for letters"
            start = start.add_caveat("damage", damage, "Type straight quotes.")
        for curly in (each for each in (str(key), *aliases) if _unquote(each) != each):
            guess = f"is in an entry with the name {curly}, whose curly quotes llama-swap takes for part of it"
            start = start.add_caveat("guess", guess, "Type straight quotes. sparkserve reads the name without them.")
        settings = entry.get("env")
        if isinstance(settings, dict):
            damage = "has a mapping for its env, which llama-swap refuses"
            start = start.add_caveat("damage", damage, "Write a list of NAME=value.")
            settings = [f"{key}={format_value(value)}" for key, value in settings.items()]
        expanded = (_expand_macros(each, macros, reading) for each in list_values(settings) if "=" in each)
        env = dict(each.partition("=")[::2] for each in expanded)
        values = {"ttl": _read_ttl(entry, document), "aliases": [*map(_unquote, aliases)]}
        lost = [*lost_by_all, *name_keys(entry, _CARRIED)]
        if key in routed:
            lost.append("its group (emit --together writes one)")
        for source in find_call_sources(name or None, replace(start, env=env), reading):
            yield replace(source, values=values, has_key=has_key).add_losses(lost)


def _list_entries(document: Mapping[str, Any]) -> Mapping[str, Any]:
    if "models" in document:
        return get_mapping(document, "models")
    if "cmd" in document:
        return {"": document}
    return {name: each for name, each in document.items() if "cmd" in get_mapping(each)}


def _unquote(name: str) -> str:
    """Return a name without the curly quotes around it, which YAML does not take for quotes."""
    return name[1:-1] if re.fullmatch(CURLY_QUOTED, name) else name


def _read_ttl(entry: Mapping[str, Any], document: Mapping[str, Any]) -> int | None:
    """Return an entry's ttl in seconds. An entry with none, or with -1, takes globalTTL, where 0 means none."""
    is_own = entry.get("ttl") not in (None, "-1")
    ttl = format_value(entry["ttl"] if is_own else document.get("globalTTL"))
    if ttl == "0" and not is_own:
        return None
    return int(ttl) if re.fullmatch(r"[0-9]{1,9}", ttl) else None


def _join_lines(command: str) -> str:
    """Return the command without whole-line comments, and without backslashes at the ends of lines."""
    lines = (line.rstrip().removesuffix("\\") for line in command.split("\n") if not line.lstrip().startswith("#"))
    return "\n".join(lines)


def _expand_macros(text: str, macros: Mapping[str, Any], reading: Reading, depth: int = 0) -> str:
    def substitute(match: re.Match[str]) -> str:
        if macros.get(match[1]) is None:
            return unknowns.mark_unknown(match[0])
        return _expand_macros(format_value(macros[match[1]]), macros, reading, depth + 1)

    require_shallow(depth)
    reading.spend(1 + len(text) // 100)
    require_short(len(text := _MACRO.sub(substitute, text)))
    return text
