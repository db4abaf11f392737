"""llama-swap configs."""

import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from sparkserve.engines import invocation
from sparkserve.resolve.imports.source import Source, listed, mapping, text_of

_CARRIED = {"cmd", "env", "macros", "ttl", "aliases"}
# These are worked out afresh when the entry is emitted again.
_DERIVED = {"cmdStop", "proxy", "useModelName", "checkEndpoint", "unloadTimeout", "concurrencyLimit"}
_MACRO = re.compile(r"\$\{([\w.-]+)\}")
_LONGEST = 100_000


def recognises(document: Mapping[str, Any]) -> bool:
    return any(isinstance(entry, dict) and "cmd" in entry for entry in mapping(document, "models").values())


def read(document: Mapping[str, Any]) -> Iterator[Source]:
    routed = text_of([document.get(key) for key in ("groups", "matrix", "routing")])
    for name, entry in mapping(document, "models").items():
        entry = entry if isinstance(entry, dict) else {}
        macros = {"MODEL_ID": name, **mapping(document, "macros"), **mapping(entry, "macros")}
        lines = _uncommented(_expanded(_uncommented(text_of(entry.get("cmd"))), macros)).split("\n")
        command = "\n".join(line.rstrip().removesuffix("\\") for line in lines)
        try:
            found = next(iter(invocation.in_words(shlex.split(command), {})), None)
        except ValueError:
            yield Source(name, None, lost=("a quote in its cmd is never closed",))
            continue
        if not found:
            yield Source(name, None)
            continue
        settings = dict(_expanded(each, macros).partition("=")[::2] for each in listed(entry.get("env")))
        # In a container the variables reach only the docker client.
        env = dict(found.env) if found.image else settings | dict(found.env)
        unknown = tuple(match[0] for match in _MACRO.finditer(command))
        found = replace(found, env=env, unresolved=(*found.unresolved, *unknown))
        ttl = entry.get("ttl", -1) if entry.get("ttl", -1) != -1 else document.get("globalTTL") or None
        lost = [f"the key {key}" for key in entry if key not in _CARRIED | _DERIVED]
        lost += ["its group (emit --together writes one)"] * (text_of([name])[1:-1] in routed)
        yield Source(name, found, {"ttl": ttl, "aliases": listed(entry.get("aliases"))}, tuple(lost))


def _uncommented(command: str) -> str:
    return "\n".join(line for line in command.split("\n") if not line.lstrip().startswith("#"))


def _expanded(text: str, macros: Mapping[str, Any]) -> str:
    """A macro may use those before it, so the last goes first."""
    for name, value in reversed(list(macros.items())):
        if text.count(f"${{{name}}}") * len(text_of(value)) < _LONGEST:
            text = text.replace(f"${{{name}}}", text_of(value))
    return text
