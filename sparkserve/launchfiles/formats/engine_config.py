"""Reads an engine's own YAML file, whose keys are its flags."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sparkserve.core.engine import Engine
from sparkserve.engines import config_file, registry
from sparkserve.engines.installed import releases
from sparkserve.launchfiles.formats.source import Source
from sparkserve.launchfiles.shell.invocation import Call, Invocation

_REQUEST_KEYS = {"messages", "prompt", "input"}  # a request to a server also names a model


def find_engine(document: Mapping[str, Any]) -> Engine | None:
    """Return the engine that knows the most of the document's keys as flags, if it knows at least half."""
    if _REQUEST_KEYS & document.keys():
        return None
    flags = {f"--{key.replace('_', '-')}" for key in document}
    engines = [
        e for e in registry.list_production_engines() if e.traits.flags.config_file and releases.list_versions(e)
    ]
    counts = [len(flags & releases.load_newest_table(engine).flags.keys()) for engine in engines]
    return engines[counts.index(max(counts))] if flags and 2 * max(counts, default=0) >= len(flags) else None


def read(document: Mapping[str, Any], engine: Engine, call: Call) -> Source:
    """Return the launch that an engine's config file amounts to."""
    words = config_file.list_words(document)
    if words[:1] == ["--model"] and engine.launcher(None)[-1] == "serve":
        words = words[1:]
    return Source(None, Invocation(engine, engine.launcher(None), replace(call, words=tuple(words))))
