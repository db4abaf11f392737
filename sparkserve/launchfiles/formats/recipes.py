"""Reads eugr's recipes (version 1) and sparkrun's (version 2)."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sparkserve.catalog.yaml_text import format_value, get_mapping, list_values, read_switch
from sparkserve.core.errors import InputError
from sparkserve.engines import registry
from sparkserve.engines.installed import releases
from sparkserve.launchfiles.formats.source import Source, find_sources, name_keys, place_at
from sparkserve.launchfiles.shell import containers, unknowns
from sparkserve.launchfiles.shell.bash import interpreter
from sparkserve.launchfiles.shell.invocation import Call, ContainerRun, Reading, require_short

_CARRIED = {"recipe_version", "name", "model", "model_revision", "runtime", "container", "command", "defaults", "env"}
_MEANINGS = {"mods": "the container patches", "build_args": "the image's build arguments"}
# sparkrun's keys are the same for every engine.
_SETTINGS = {
    "max_model_len": "context",
    "max_num_seqs": "sequences",
    "max_num_batched_tokens": "batched_tokens",
    "gpu_memory_utilization": "memory_fraction",
    "tensor_parallel": "tensor_parallel",
    "pipeline_parallel": "pipeline_parallel",
}
_UNFILLED = re.compile(r"^\{\w+\}$|(?<=[:=] )\{\w+\}|(?<=[:=])\{\w+\}")


def recognises(document: Mapping[str, Any]) -> bool:
    """Return True if the document is a recipe."""
    return "recipe_version" in document or ("model" in document and bool(document.keys() & {"runtime", "command"}))


def read(document: Mapping[str, Any], stem: str, call: Call, reading: Reading) -> Source:
    """Return the launch that a recipe describes."""
    named = {"model": document.get("model"), **get_mapping(document, "defaults")}
    values = {key: value for key, value in named.items() if value is not None}
    template = format_value(document.get("command"))
    # In version 1 a literal brace is written twice, as Python's format strings need.
    doubled = "{{" in template or document.get("recipe_version") == "1"
    if template:
        command = _fill_template(template, values, doubled, reading)
    else:
        command = _build_command(document, values, reading)
    env = {name: format_value(value) for name, value in get_mapping(document, "env").items() if value is not None}
    container = ContainerRun(format_value(document.get("container")) or None, options=(("--network", "host"),))
    inside = containers.enter(place_at(call, document.get("command")), container, env)
    source = find_sources(stem, lambda: interpreter.run_script(command, inside, reading, "bash", []), reading)[-1]
    if not (found := source.invocation):
        return source
    lost = [
        f"{_MEANINGS[key]} {', '.join(list_values(value))}" if key in _MEANINGS else f"the setting `{key}`"
        for key, value in document.items()
        if value and read_switch(value) is not False and key not in _CARRIED
    ]
    if template:
        used = re.findall(r"\{(\w+)\}", " ".join([template, *map(format_value, values.values())]))
        lost += name_keys(get_mapping(document, "defaults"), set(used), "defaults.")
    words = [_UNFILLED.sub(lambda match: unknowns.mark_unknown(match[0]), word) for word in found.call.words]
    traits, revision = found.engine and found.engine.traits, format_value(document.get("model_revision"))
    if revision and traits and not traits.flags.revision:
        lost.append(f"the revision (add @{revision} to `model` in the entry)")
    elif revision:
        words += ["--revision", revision]
    is_spread = not traits or traits.abilities.cluster
    found = replace(found, call=replace(found.call, words=tuple(words)), is_spread=is_spread)
    return Source(stem, found, lost=(*lost, *source.lost), published=True)


def _fill_template(template: str, values: Mapping[str, Any], doubled: bool, reading: Reading, depth: int = 0) -> str:
    """Return the template with each {name} replaced by its value.

    It takes one pass, since }} also closes nested JSON in a value. An unknown name stays as it is.
    """

    def fill(match: re.Match[str]) -> str:
        if not match[1]:
            return match[0][0]
        if match[1] not in values:
            return match[0]
        return _fill_template(format_value(values[match[1]]), values, False, reading, depth + 1)

    if depth > 4:
        raise InputError("The recipe's placeholders refer to each other without end.", "Correct its defaults.")
    reading.spend(1 + len(template) // 100)
    text = re.sub(r"\{\{|\}\}|\{(\w+)\}" if doubled else r"\{(\w+)\}", fill, template)
    require_short(len(text))
    return text


def _build_command(document: Mapping[str, Any], values: dict[str, Any], reading: Reading) -> str:
    """Return the command for a recipe that has none, with each of its defaults as a flag."""
    runtime = format_value(document.get("runtime") or "vllm")
    engine = next((engine for name, engine in registry.load_engines().items() if name in runtime), None)
    if not engine or "model" not in values:
        return ""
    table = releases.load_newest_table(engine)
    words = [engine.name, "serve", format_value(values["model"])]
    for key, value in values.items():
        if key != "model" and read_switch(value) is not False:
            words.append(engine.flag_for(_SETTINGS.get(key, ""), table) or f"--{key.replace('_', '-')}")
            words += [] if read_switch(value) else [_fill_template(format_value(value), values, False, reading)]
    return shlex.join(words)
