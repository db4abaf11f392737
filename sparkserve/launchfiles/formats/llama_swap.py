"""Reads llama-swap configs, whole or one entry of them. No shell reads a `cmd`, but it is split as one would."""

import contextlib
import functools
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from sparkserve.catalog.yaml_text import format_value, get_mapping, list_values, read_switch
from sparkserve.launchfiles.formats.llama_swap_filters import read_filters
from sparkserve.launchfiles.formats.source import Program, Source, find_call_sources, name_keys, place_at
from sparkserve.launchfiles.shell import unknowns
from sparkserve.launchfiles.shell.bash.pasted import straighten_quotes
from sparkserve.launchfiles.shell.bash.tokens import CURLY_QUOTED
from sparkserve.launchfiles.shell.invocation import Call, Reading, require_shallow, require_short

PORT = unknowns.mark_unknown("${PORT}")
# For an engine, `proxy` and `checkEndpoint` only say how it is reached, and `useModelName` repeats its served name.
_CARRIED = {"cmd", "env", "macros", "ttl", "aliases", "proxy", "checkEndpoint", "useModelName", "filters", "cmdStop"}
_CARRIED_AT_TOP = {"models", "macros", "globalTTL", "peers", "groups", "apiKeys"}
_CARRIED_OF_PEER = {"proxy", "models", "apiKey", "filters"}
_READ_OF_GROUP = {"members", "swap", "exclusive", "persistent"}
# A cmd that only waits, so that the entry's proxy may be a server that runs elsewhere.
_IDLE = re.compile(r"|(\S*/)?(sleep \w+|tail -f /dev/null)")
_WINDOWS_PROGRAM = re.compile(r"""\s*+["']?(?:[A-Za-z]:[\\/]|[\w.-]++\\\w)""")  # its backslashes would be lost
_MACRO = re.compile(r"\$\{([\w.-]+)\}")


def recognises(document: Mapping[str, Any]) -> bool:
    """Return True if the document is a llama-swap config, or entries copied out of one."""
    has_peers = any("proxy" in get_mapping(peer) for peer in get_mapping(document, "peers").values())
    return has_peers or any("cmd" in get_mapping(entry) for entry in _list_entries(document).values())


def name_variable(text: str) -> str | None:
    """Return NAME if the text is what a lone ${env.NAME} has become."""
    match = re.fullmatch(r"\$\{env\.(\w+)\}", unknowns.show(text))
    return match[1] if match else None


def read(document: Mapping[str, Any], call: Call, reading: Reading) -> Iterator[Source]:
    """Yield the launch of each model in a llama-swap config, and then each model of its peers."""
    shared = {f"env.{name}": value for name, value in call.inherited.items()} | get_mapping(document, "macros")
    lost_by_all = name_keys(document, _CARRIED_AT_TOP) if "models" in document else []
    has_key = bool(document.get("apiKeys"))
    reading.secrets |= {key for key in list_values(document.get("apiKeys")) if not _MACRO.search(key)}
    residents, regrouped = _read_groups(document)
    for group in _list_groups(document):
        lost_by_all += name_keys(group, _READ_OF_GROUP, "groups.*.")
    for key, entry in _list_entries(document).items():
        name, entry = _unquote(str(key)), get_mapping(entry)
        reading.spend((len(shared) + len(lost_by_all)) // 100)
        macros = shared | get_mapping(entry, "macros") | {"MODEL_ID": name or "model", "PORT": PORT}
        command = _expand_macros(_join_lines(format_value(entry.get("cmd"))), macros, reading)
        if _WINDOWS_PROGRAM.match(command):
            yield Source(name, None, lost=("Its cmd is for Windows. Write its paths as they are on this machine.",))
            continue
        if not (start := _read_call(str(key), entry, command, macros, call, reading)):
            yield Source(name, None, lost=("A quote in its cmd is never closed.",))
            continue
        aliases = [*map(_unquote, list_values(entry.get("aliases")))]
        expand = functools.partial(_expand_value, macros=macros, reading=reading)
        presets, unfiltered = read_filters(get_mapping(entry, "filters"), [name, *aliases], expand)
        reading.spend(sum(1 + len(str(preset)) // 200 for preset in presets.values()))
        ttl, untimed = _read_ttl(
            format_value(expand(entry.get("ttl"))), format_value(expand(document.get("globalTTL")))
        )
        values = {"ttl": ttl, "aliases": aliases, "resident": key in residents or None}
        lost = [*lost_by_all, *name_keys(entry, _CARRIED), *unfiltered, *untimed]
        if key in regrouped:
            instead = (
                "as residents, all its members stay loaded"
                if key in residents
                else "the gateway loads together whatever fits"
            )
            lost.append(f"its group ({instead})")
        program = _read_program(entry, start, macros, reading)
        common = Source(name or None, None, values, has_key=has_key, presets=presets, lost_settings=tuple(lost))
        if "proxy" in entry and _IDLE.fullmatch(" ".join(start.words)):
            yield replace(common, values={"url": program.url, "remote_name": program.served_name, "aliases": aliases})
            continue
        for found in find_call_sources(name or None, start, reading):
            found = found.add_losses(name_keys(entry.keys() & {"cmdStop"}, ()))
            yield replace(common, name=found.name, invocation=found.invocation, lost=found.lost, program=program)
    for source in _read_peers(document, shared, reading):
        yield replace(source, has_key=has_key, lost_settings=(*lost_by_all, *source.lost_settings))


def _read_call(
    key: str, entry: Mapping[str, Any], command: str, macros: Mapping[str, Any], call: Call, reading: Reading
) -> Call | None:
    """Return an entry's command and variables, or None if a quote is never closed."""
    try:
        start = replace(place_at(call, entry.get("cmd")), words=_split_words(command))
    except ValueError:
        return None
    if straighten_quotes(command) != command:
        damage = "has typographic (curly) quotes, and llama-swap takes them for letters"
        start = start.add_caveat("damage", damage, "Type straight quotes.")
    for curly in (each for each in (key, *list_values(entry.get("aliases"))) if _unquote(each) != each):
        guess = f"is in an entry with the name {curly}, whose curly quotes llama-swap takes for part of it"
        start = start.add_caveat("guess", guess, "Type straight quotes. sparkserve reads the name without them.")
    settings = entry.get("env")
    if isinstance(settings, dict):
        damage = "has a mapping for its env, which llama-swap refuses"
        start = start.add_caveat("damage", damage, "Write a list of NAME=value.")
        settings = [f"{name}={format_value(value)}" for name, value in settings.items()]
    expanded = (_expand_macros(each, macros, reading) for each in list_values(settings) if "=" in each)
    return replace(start, env=dict(each.partition("=")[::2] for each in expanded))


def _read_program(entry: Mapping[str, Any], start: Call, macros: Mapping[str, Any], reading: Reading) -> Program:
    def read_text(key: str) -> str:
        return _expand_macros(_join_lines(format_value(entry.get(key))), macros, reading)

    stop_words: tuple[str, ...] = (unknowns.mark_unknown("cmdStop"),)
    with contextlib.suppress(ValueError):
        stop_words = _split_words(read_text("cmdStop"))
    health = read_text("checkEndpoint") or "/health"
    return Program(
        words=start.words,
        env=start.env,
        folder=start.folder,
        url=read_text("proxy") or f"http://localhost:{PORT}",
        health=None if health == "none" else f"/{health.removeprefix('/')}",
        stop_words=stop_words,
        served_name=read_text("useModelName") or None,
    )


def _read_peers(document: Mapping[str, Any], macros: Mapping[str, Any], reading: Reading) -> Iterator[Source]:
    """Yield each model of each peer. It answers to PEER/MODEL, and to MODEL unless another has that name."""
    expand = functools.partial(_expand_value, macros=macros, reading=reading)
    peers = {str(name): get_mapping(peer) for name, peer in get_mapping(document, "peers").items()}
    served = {name: dict.fromkeys(list_values(peer.get("models"))) for name, peer in peers.items()}
    uses = Counter(model for models in served.values() for model in models)
    for name, entry in _list_entries(document).items():
        uses.update([name, *list_values(get_mapping(entry).get("aliases"))])
    for name, peer in peers.items():
        lost, key = name_keys(peer, _CARRIED_OF_PEER), format_value(expand(peer.get("apiKey")))
        variable = name_variable(key)
        if key and not variable:
            variable = f"PEER_{re.sub('[^A-Z0-9]+', '_', name.upper())}_API_KEY"
            reading.secrets.add(key)
            lost.append(f"the peer's apiKey (export it as {variable})")
        for model in served[name]:
            names = [model, f"{name}/{model}"] if uses[model] == 1 else [f"{name}/{model}"]
            presets, unfiltered = read_filters(get_mapping(peer, "filters"), names, expand)
            reading.spend(1 + sum(len(str(preset)) // 200 for preset in presets.values()))
            url = format_value(expand(peer.get("proxy")))
            values = {"url": url, "remote_name": model, "key_variable": variable, "aliases": names[1:]}
            yield Source(names[0], None, values, presets=presets, lost_settings=(*lost, *unfiltered))


def _list_groups(document: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    groups = get_mapping(document, "groups") or get_mapping(document, "routing", "router", "settings", "groups")
    return [*map(get_mapping, groups.values())]


def _read_groups(document: Mapping[str, Any]) -> tuple[set[str], set[str]]:
    """Return the members of persistent groups, and the models whose way of sharing memory is not carried."""
    routing = get_mapping(document, "routing", "router", "settings")
    residents, regrouped = set[str](), set[str]()
    for group in _list_groups(document):
        members, is_persistent = list_values(group.get("members")), read_switch(group.get("persistent"))
        take_turns = len(members) > 1 and read_switch(group.get("swap")) is not False
        residents.update(members if is_persistent else ())
        regrouped.update(members if take_turns or not is_persistent else ())
    matrix = format_value([document.get("matrix"), routing.get("matrix")])
    return residents, regrouped.union(re.findall(r'"([^"]*)"', matrix))


def _split_words(command: str) -> tuple[str, ...]:
    return tuple(shlex.split(_join_lines(straighten_quotes(command))))  # a macro may bring lines of its own


def _list_entries(document: Mapping[str, Any]) -> Mapping[str, Any]:
    if "models" in document:
        return get_mapping(document, "models")
    if "cmd" in document:
        return {"": document}
    return {name: each for name, each in document.items() if "cmd" in get_mapping(each)}


def _unquote(name: str) -> str:
    """Return a name without the curly quotes around it, which YAML does not take for quotes."""
    return name[1:-1] if re.fullmatch(CURLY_QUOTED, name) else name


def _read_ttl(own: str, shared: str) -> tuple[int | None, list[str]]:
    """Return an entry's ttl in seconds, or its loss. One with none, or with -1, takes globalTTL, where 0 means none."""
    inherited = "" if shared == "0" else shared
    ttl = inherited if own in ("", "-1") else own
    if re.fullmatch(r"[0-9]{1,9}", ttl):
        return int(ttl), []
    return None, [f"the ttl {unknowns.show(ttl)}, which is not a number of seconds"] if ttl else []


def _join_lines(command: str) -> str:
    """Return the command without whole-line comments, and without backslashes at the ends of lines."""
    lines = (line.rstrip().removesuffix("\\") for line in command.split("\n") if not line.lstrip().startswith("#"))
    return "\n".join(lines)


def _expand_value(value: Any, macros: Mapping[str, Any], reading: Reading) -> Any:
    """Expand the macros in a scalar. One that is a lone macro takes that macro's type."""
    if not isinstance(value, str) or not _MACRO.search(value):
        return value
    lone = macros.get(match[1]) if (match := _MACRO.fullmatch(value)) else None
    return lone if isinstance(lone, str) and not _MACRO.search(lone) else _expand_macros(value, macros, reading)


def _expand_macros(text: str, macros: Mapping[str, Any], reading: Reading, depth: int = 0) -> str:
    def substitute(match: re.Match[str]) -> str:
        if macros.get(match[1]) is None:
            return unknowns.mark_unknown(match[0])
        return _expand_macros(format_value(macros[match[1]]), macros, reading, depth + 1)

    require_shallow(depth)
    reading.spend(1 + len(text) // 100)
    require_short(len(text := _MACRO.sub(substitute, text)))
    return text
