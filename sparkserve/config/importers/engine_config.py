"""An engine's own YAML file, whose keys are its flags."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from sparkserve import disk
from sparkserve.catalog import yaml_text
from sparkserve.config.importers.source import Source
from sparkserve.core.engine import Engine
from sparkserve.core.errors import InputError
from sparkserve.engines import registry
from sparkserve.engines.cmdline.invocation import Call, Invocation
from sparkserve.engines.installed import releases

_REQUEST_KEYS = {"messages", "prompt", "input"}  # a request to a server also names a model


def find_engine(document: Mapping[str, Any]) -> Engine | None:
    """The one that knows the most of its keys, if that is half or more."""
    if _REQUEST_KEYS & document.keys():
        return None
    flags = {f"--{key.replace('_', '-')}" for key in document}
    engines = [engine for engine in registry.list_production_engines() if releases.list_versions(engine)]
    counts = [len(flags & releases.load_newest_table(engine).flags.keys()) for engine in engines]
    return engines[counts.index(max(counts))] if flags and 2 * max(counts, default=0) >= len(flags) else None


def read(document: Mapping[str, Any], engine: Engine, call: Call) -> Source:
    words = list_words(document)
    if words[:1] == ["--model"] and engine.launcher(None)[-1] == "serve":
        words = words[1:]
    return Source(None, Invocation(engine, engine.launcher(None), replace(call, words=tuple(words))))


def read_words(path: Path) -> list[str]:
    return parse_words(disk.read_text(path), path)


def parse_words(text: str, name: object) -> list[str]:
    document = next(iter(yaml_text.load_all(text, name)), None) or {}
    if not isinstance(document, dict):
        raise InputError(f"{name} is not a YAML mapping of flags to values.", "Correct the file.")
    return list_words(document)


def list_words(document: Mapping[str, Any]) -> list[str]:
    """The model comes first. The engines leave out a key that is false."""
    words = []
    for key, value in sorted(document.items(), key=lambda item: item[0] != "model"):
        switch = yaml_text.read_switch(value)
        if value is not None and switch is not False:
            words += [f"--{key.replace('_', '-')}", *([] if switch else yaml_text.list_values(value))]
    return words
