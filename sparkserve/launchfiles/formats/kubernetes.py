"""Reads Kubernetes manifests: the containers of any kind of object, with the ConfigMaps in the same file."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from sparkserve.catalog.yaml_text import format_value, get_mapping, list_items, list_values
from sparkserve.launchfiles.formats.source import Source, find_sources, name_keys, place_at
from sparkserve.launchfiles.shell import containers, unknowns
from sparkserve.launchfiles.shell.invocation import Call, ContainerRun, Reading, is_volume_name, require_short

_Maps = Mapping[str, Mapping[str, Any]]
_CONTAINER_KEYS = frozenset(
    {"name", "image", "command", "args", "env", "envFrom", "workingDir", "volumeMounts", "ports"}
)
_POD_KEYS = frozenset({"containers", "volumes", "hostIPC"})
_OBJECT_KEYS = _POD_KEYS | {"template", "selector"}


def recognises(document: Mapping[str, Any]) -> bool:
    """Return True if the document is a Kubernetes object, or a pod or container copied out of one."""
    return {"apiVersion", "kind"} <= document.keys() or bool({"containers", "args"} & document.keys())


def read(documents: Sequence[Mapping[str, Any]], call: Call, reading: Reading) -> Iterator[Source]:
    """Yield the launches of every container in the manifests."""
    objects = [get_mapping(each) for document in documents for each in list_items(document.get("items", document))]
    objects = [{"containers": [each]} if "args" in each else each for each in objects]  # one that was copied out
    config_maps = (each for each in objects if each.get("kind") == "ConfigMap")
    maps = {_get_name(each, "metadata"): get_mapping(each, "data") for each in config_maps}
    others = [each for each in objects if each.get("kind") != "ConfigMap" and not any(_find_pods(each))]
    kinds = dict.fromkeys(format_value(each["kind"]) for each in others if "kind" in each)
    for each in objects:
        found = [(pod, get_mapping(spec)) for pod in _find_pods(each) for spec in list_items(pod["containers"])]
        sources = [source for pod, spec in found for source in _read_container(spec, pod, maps, call, reading)]
        lost = [
            *name_keys(get_mapping(each, "spec"), _OBJECT_KEYS),
            *(f"the container {source.name}" for source in sources if not source.invocation),
            *(f"the object {kind}" for kind in kinds),
        ]
        reading.spend(len(lost) * len(sources) // 100)
        launches = [source.add_losses(lost) for source in sources if source.invocation]
        if len(launches) == 1:  # beside its sidecars, it is known by the object's name
            yield replace(launches[0], name=_get_name(each, "metadata") or launches[0].name)
        else:
            yield from launches or sources


def _get_name(value: object, *path: str) -> str:
    return format_value(get_mapping(value, *path).get("name"))


def _find_pods(value: object) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict) and "containers" in value:
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _find_pods(each)


def _read_container(
    spec: Mapping[str, Any], pod: Mapping[str, Any], maps: _Maps, call: Call, reading: Reading
) -> list[Source]:
    call = place_at(call, spec.get("args") or spec.get("command") or spec.get("image"))
    env: dict[str, str] = {}
    for name in (_get_name(each, "configMapRef") for each in list_items(spec.get("envFrom"))):
        env |= {key: format_value(value) for key, value in maps.get(name, {}).items()}
        reading.spend(len(env))
        if name not in maps:
            text = "takes variables from an object that is not in the file, so they are missing"
            call = call.add_caveat("missing variables", text)
    for setting in filter(_get_name, map(get_mapping, list_items(spec.get("env")))):
        env[_get_name(setting)] = _read_value(setting, env, maps)
        reading.spend(1 + len(env[_get_name(setting)]) // 200)
    container = ContainerRun(format_value(spec.get("image")) or None, dict(_list_mounts(spec, pod, maps, reading)))
    inside = containers.enter(call, container, env, format_value(spec.get("workingDir")))
    is_whole = not any(caveat.is_missing for caveat in call.caveats)
    entrypoint = [_expand_variables(word, env, is_whole) for word in list_values(spec.get("command"))]
    command = [_expand_variables(word, env, is_whole) for word in list_values(spec.get("args"))]
    search = functools.partial(containers.start_image, inside, entrypoint or None, command, reading)
    lost = [*name_keys(spec, _CONTAINER_KEYS), *name_keys(pod, _POD_KEYS)]
    return [source.add_losses(lost) for source in find_sources(_get_name(spec), search, reading)]


def _read_value(setting: Mapping[str, Any], env: Mapping[str, str], maps: _Maps) -> str:
    """Return the value of an item of `env`, given directly or by a ConfigMap."""
    if "valueFrom" not in setting:
        return _expand_variables(format_value(setting.get("value")), env)
    reference = get_mapping(setting, "valueFrom", "configMapKeyRef")
    value = maps.get(_get_name(reference), {}).get(format_value(reference.get("key")))
    return unknowns.mark_unknown(f"$({_get_name(setting)})") if value is None else format_value(value)


def _expand_variables(text: str, env: Mapping[str, str], is_whole: bool = True) -> str:
    """Expand $(NAME) and $$. A name that `env` lacks stays, or is unknown if `env` is not whole."""

    def look_up(match: re.Match[str]) -> str:
        return env.get(match[1], match[0] if is_whole else unknowns.mark_unknown(match[0])) if match[1] else "$"

    pattern = re.compile(r"\$\$|\$\(([\w.-]+)\)")
    require_short(sum(len(env.get(name, "")) for name in pattern.findall(text)))
    return pattern.sub(look_up, text)


def _list_mounts(
    spec: Mapping[str, Any], pod: Mapping[str, Any], maps: _Maps, reading: Reading
) -> Iterator[tuple[str, str]]:
    """Yield each mount's path inside the container, with its host path or volume name.

    The files of a ConfigMap are recorded as written, since they may be the script or the engine's config.
    """
    volumes = {_get_name(each): get_mapping(each) for each in list_items(pod.get("volumes"))}
    for mount in map(get_mapping, list_items(spec.get("volumeMounts"))):
        volume, inside = volumes.get(_get_name(mount), {}), format_value(mount.get("mountPath"))
        part = format_value(mount.get("subPath"))
        if path := format_value(get_mapping(volume, "hostPath").get("path")):
            yield inside, str(PurePosixPath(path, part))
        elif inside != "/dev/shm" and is_volume_name(_get_name(mount)):
            yield inside, _get_name(mount)
        for name, text in maps.get(_get_name(volume, "configMap"), {}).items():
            reading.spend()
            if part in ("", name):
                reading.written[inside if part else str(PurePosixPath(inside, name))] = format_value(text)
