"""Reads Compose files, by the rules of the Compose specification."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sparkserve.catalog import yaml_text
from sparkserve.catalog.yaml_text import format_value, get_mapping, list_items, list_values
from sparkserve.core import secrets
from sparkserve.core.errors import InputError
from sparkserve.launchfiles.formats import dockerfile
from sparkserve.launchfiles.formats.interpolation import Interpolation
from sparkserve.launchfiles.formats.source import Source, find_sources, name_keys, place_at
from sparkserve.launchfiles.shell import containers, unknowns
from sparkserve.launchfiles.shell.caveats import Place
from sparkserve.launchfiles.shell.invocation import Call, ContainerRun, Reading, require_shallow, require_short

_WORD_PART = re.compile(
    r"""(?P<gap>[ \t\r\n]+)|(?P<end>[;&|<>])|'(?P<single>[^']*)'"""
    r"""|"(?P<double>(?:\\.|[^"\\])*+)"|(?P<bare>\\.|[^'"\\])""",
    re.DOTALL,
)
# Keys that are no loss: they are imported, or sparkserve's own container does the same.
_USUAL_KEYS = frozenset(
    "image build command entrypoint environment env_file volumes ports working_dir extends container_name ipc init "  # noqa: SIM905
    "runtime gpus deploy shm_size stop_grace_period tty stdin_open network_mode".split()
)
_JOINED_KEYS = ("volumes", "ports", "env_file")  # a service that extends another has the items of both


def recognises(document: Mapping[str, Any]) -> bool:
    """Return True if the document is a Compose file, or services copied out of one."""
    return bool(_list_services(document)) or isinstance(document.get("include"), list)


def read(document: Mapping[str, Any], stem: str, call: Call, reading: Reading) -> Iterator[Source]:
    """Yield the launches of every service in a Compose file."""
    if stem in ("compose", "docker-compose"):
        for override in reading.home.glob(f"{stem}.override.y*ml"):
            guess = f"and the rest are read without {override.name}, which docker compose merges into them"
            call = call.add_caveat("missing variables", guess, "Give the output of docker compose config.")
    return _read_project(document, [str(reading.home / ".env")], replace(call, folder=str(reading.home)), reading)


def _read_project(
    document: Mapping[str, Any], env_files: Sequence[str], call: Call, reading: Reading, depth: int = 0
) -> Iterator[Source]:
    """Yield the launches of a project's services and of the files that it includes. `call.folder` is the project's."""
    require_shallow(depth)
    saved: dict[str, str] = {}
    for file in env_files:
        for name, value in containers.parse_variables(reading.read_file(file) or "").items():
            saved[name] = Interpolation(saved | dict(call.inherited), call, reading).expand(value)
    reading.secrets |= secrets.collect_secrets((), saved)
    for name in _list_services(document):
        service = _extend_service(document, name, call.folder, reading)
        start = place_at(call, service.get("command") or service.get("entrypoint") or name)
        values = Interpolation(saved | dict(call.inherited), start, reading)
        try:
            yield from _read_service(name, service, document, values, reading)
        except ValueError as error:
            yield Source(name, None, lost=(f"On {start.place}, {error}.",))
    # The variables of a file win over those of the files that it includes.
    outer = replace(call, inherited=saved | dict(call.inherited))
    for item in list_items(document.get("include")):
        yield from _read_included(item, outer, reading, depth + 1)


def _read_included(item: object, call: Call, reading: Reading, depth: int) -> Iterator[Source]:
    """Yield the launches of one item of `include`."""
    settings, values = get_mapping(item) or {"path": item}, Interpolation(call.inherited, call, reading)

    def locate(key: str) -> list[str]:
        return [os.path.normpath(Path(call.folder, values.expand(each))) for each in list_items(settings.get(key))]

    paths = locate("path")
    if len(paths) != 1:
        yield Source("include", None, lost=("It merges several files: give the output of docker compose config.",))
    elif (document := _load_file(paths[0], reading)) is None:
        yield Source("include", None, lost=(f"{unknowns.show(paths[0])} is not here.",))
    else:
        folder = next(iter(locate("project_directory")), str(Path(paths[0]).parent))
        inner = replace(values.call, folder=folder, place=Place(Path(paths[0]).name))
        yield from _read_project(document, locate("env_file") or [f"{folder}/.env"], inner, reading, depth)


def _load_file(path: str, reading: Reading) -> dict[str, Any] | None:
    if (text := reading.read_file(path)) is None:
        return None
    reading.spend(len(text) // 20)
    return get_mapping(next(iter(yaml_text.load_all(text, Path(path).name)), None))


def split_command(text: str) -> tuple[list[str], bool]:
    """Split a command as Compose does, and return its words and whether an operator cut it short.

    No shell reads it: # is a letter, and the first operator ends it.
    """
    words: list[str] = []
    position, is_open = 0, False
    while position < len(text):
        if not (part := _WORD_PART.match(text, position)) or part["bare"] in ("(", ")"):
            raise ValueError("its command has an open quote, a bare bracket or a last backslash, which Compose refuses")
        if part["end"]:
            return words, True
        if not part["gap"]:
            piece = part["single"] or re.sub(r"(?s)\\(.)", _unescape, part["double"] or part["bare"] or "")
            words.append(words.pop() + piece if is_open else piece)
        position, is_open = part.end(), not part["gap"]
    return words, False


def _unescape(match: re.Match[str]) -> str:
    return {"n": "\n", "t": "\t"}.get(match[1], match[1])


def _list_services(document: Mapping[str, Any]) -> dict[str, Any]:
    """Return the services by name, also where they were copied out of their file."""
    if "services" in document:
        return get_mapping(document, "services")
    if "command" in document:
        return {"": document}
    return {name: each for name, each in document.items() if "command" in get_mapping(each)}


def _extend_service(
    document: Mapping[str, Any], name: str, folder: str, reading: Reading, depth: int = 0
) -> dict[str, Any]:
    """Return a service merged with the one that it `extends`."""
    require_shallow(depth)
    reading.spend()
    service = get_mapping(_list_services(document), name)
    if not (base := service.get("extends")):
        return service
    if file := format_value(get_mapping(base).get("file")):
        if (other := _load_file(str(Path(folder, file)), reading)) is None:
            message = f"The service {name} extends one in {file}, which is not here."
            raise InputError(message, "Put it beside this file.")
        document = other
    parent = _extend_service(document, format_value(get_mapping(base).get("service", base)), folder, reading, depth + 1)
    lists = {key: [*list_items(parent.get(key)), *list_items(service.get(key))] for key in _JOINED_KEYS}
    env = _parse_settings(parent.get("environment")) | _parse_settings(service.get("environment"))
    return parent | service | lists | {"environment": env}


def _expand_settings(settings: Mapping[str, Any], values: Interpolation) -> dict[str, str]:
    """Return the value of each variable. One with none is passed on from outside."""
    return {name: values.expand(f"${{{name}}}" if value is None else value) for name, value in settings.items()}


def _parse_settings(settings: object) -> dict[str, Any]:
    """Return variables by name, from a mapping or from a list of NAME=value."""
    if isinstance(settings, dict):
        return settings
    pairs = ((item, *format_value(item).partition("=")) for item in list_items(settings))
    return {name: yaml_text.copy_position(value, item) if equals else None for item, name, equals, value in pairs}


def _read_service(
    name: str, service: dict[str, Any], project: Mapping[str, Any], values: Interpolation, reading: Reading
) -> list[Source]:
    env: dict[str, str] = {}
    for file in list_items(service.get("env_file")):
        path = values.expand(get_mapping(file).get("path", file))
        found, values.call = containers.read_variable_file(path, values.call, reading)
        env |= found
    settings = _expand_settings(_parse_settings(service.get("environment")), values)
    env |= {name: value for name, value in settings.items() if not (unknowns.is_unset(value) and name in env)}
    mounts = dict(
        _read_mount(each, get_mapping(project, "volumes"), values) for each in list_items(service.get("volumes"))
    )
    container = ContainerRun(values.expand(service.get("image")) or None)
    entrypoint = None if service.get("entrypoint") is None else _split_words(service["entrypoint"], values)
    command, folder = _split_words(service.get("command"), values), values.expand(service.get("working_dir"))
    lost = _list_losses(service)
    if built := _read_build(service.get("build"), values, reading):
        container = replace(built.container, image=container.image or built.container.image)
        env, folder = built.env | env, folder or built.folder
        place = values.call.place if command or entrypoint else built.call.place
        values.call = replace(values.call, place=place, caveats=values.call.caveats | built.call.caveats)
        if entrypoint is None:
            entrypoint, command = built.own_entrypoint, command or built.command or []
        lost += built.lost
    elif "build" in service:
        lost.append("the setting `build`")
    container = replace(container, mounts=mounts, options=tuple(_list_options(service, values)))
    inside = containers.enter(values.call, container, env, folder)
    sources = find_sources(name or None, lambda: containers.start_image(inside, entrypoint, command, reading), reading)
    networks = service.get("networks") or ["default"]
    networks = list(networks) if isinstance(networks, dict) else list_values(networks)
    is_fenced = all(get_mapping(project, "networks", each).get("internal") == "true" for each in networks)
    return [replace(source, is_fenced=is_fenced).add_losses(lost) for source in sources]


def _split_words(value: object, values: Interpolation) -> list[str]:
    if not isinstance(value, str):
        return [values.expand(word) for word in list_items(value)]
    require_short(len(value))
    words, is_cut = split_command(values.expand(value))
    if is_cut:
        text = "has one of ; & | < > outside quotes, where Compose cuts the command off"
        values.call = values.call.add_caveat("guess", text, "Put the command in bash -c, or quote that word.")
    return words


def _read_build(build: object, values: Interpolation, reading: Reading) -> dockerfile.Image | None:
    """Return the image that a service builds, if its Dockerfile is here."""
    if not build:
        return None
    settings = get_mapping(build) or {"context": build}
    context = os.path.normpath(Path(values.call.folder, values.expand(settings.get("context"))))
    name = values.expand(settings.get("dockerfile")) or "Dockerfile"
    if not (text := values.expand(settings.get("dockerfile_inline")) or reading.read_file(str(Path(context, name)))):
        return None
    arguments = _expand_settings(_parse_settings(settings.get("args")), values)
    arguments = {key: value for key, value in arguments.items() if not unknowns.is_unset(value)}
    call = replace(values.call, folder=context, place=Place(Path(name).name))
    return dockerfile.read_image(text, call, reading, arguments, values.expand(settings.get("target")))


def _list_options(service: Mapping[str, Any], values: Interpolation) -> Iterator[tuple[str, str]]:
    """Yield the service's ports, network and GPUs as `docker run` spells them."""
    for port in list_items(service.get("ports")):
        yield "--publish", values.expand(_spell_port(port))
    if mode := values.expand(service.get("network_mode")):
        yield "--network", mode
    reserved = get_mapping(service, "deploy", "resources", "reservations").get("devices")
    for device in map(get_mapping, list_items(service.get("gpus") or reserved)):
        chosen = ",".join(map(values.expand, list_items(device.get("device_ids"))))
        yield "--gpus", f"device={chosen}" if chosen else values.expand(device.get("count")) or "all"


def _list_losses(service: Mapping[str, Any]) -> list[str]:
    """List the service's keys that cannot be imported."""
    deploy = get_mapping(service, "deploy")
    return [
        *name_keys(service, _USUAL_KEYS),
        *name_keys(deploy, {"resources"}, "deploy."),
        *name_keys(get_mapping(deploy, "resources"), {"reservations"}, "deploy.resources."),
        *name_keys(get_mapping(deploy, "resources", "reservations"), {"devices"}, "deploy.resources.reservations."),
    ]


def _spell_port(port: object) -> object:
    """Return an item of `ports` in the short form, HOST_IP:PUBLISHED:TARGET."""
    if not isinstance(port, dict):
        return port
    return ":".join(format_value(port[key]) for key in ("host_ip", "published", "target") if key in port)


def _read_mount(volume: object, volumes: Mapping[str, Any], values: Interpolation) -> tuple[str, str]:
    """Return a volume's path inside the container, and its path on the host."""
    if isinstance(volume, dict):
        source, target = (values.expand(volume.get(key)) for key in ("source", "target"))
    else:
        source, target, *_ = *values.expand(volume).split(":"), ""
    driver = get_mapping(volumes, source, "driver_opts")
    if "bind" in format_value(driver.get("o")):  # the volume is only a name for a folder
        source = values.expand(driver.get("device"))
    if source.startswith("~"):
        source = values.call.inherited.get("HOME", "") + source[1:]
    return target or source, os.path.normpath(Path(values.call.folder, source)) if source.startswith(".") else source
