"""Compose files, by the rules of the Compose specification."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sparkserve.catalog import yaml_text
from sparkserve.catalog.yaml_text import format_value, get_mapping, list_items
from sparkserve.config.importers.source import Source, find_sources, place_at
from sparkserve.core import secrets
from sparkserve.core.errors import InputError
from sparkserve.engines.cmdline import containers, unknowns
from sparkserve.engines.cmdline.invocation import Call, Container, Reading, require_shallow, require_short
from sparkserve.engines.cmdline.remarks import Place, Remark

_VARIABLE = re.compile(r"\$(?:(\$)|([A-Za-z_]\w*)|\{([A-Za-z_]\w*)(:?[-?+]|(?=\})))", re.ASCII)
_WORD_PART = re.compile(
    r"""(?P<gap>[ \t\r\n]+)|(?P<end>[;&|<>])|'(?P<single>[^']*)'"""
    r"""|"(?P<double>(?:\\.|[^"\\])*+)"|(?P<bare>\\.|[^'"\\])""",
    re.DOTALL,
)
# sparkserve's own container does what these do, or they do not bear on the server.
_USUAL_KEYS = frozenset(
    "image build command entrypoint environment env_file volumes ports working_dir extends container_name ipc init "  # noqa: SIM905
    "runtime gpus deploy shm_size restart healthcheck stop_grace_period profiles depends_on tty stdin_open".split()
)
_JOINED_KEYS = ("volumes", "ports", "env_file")  # a service that extends another has the items of both


def recognises(document: Mapping[str, Any]) -> bool:
    return bool(_list_services(document)) or isinstance(document.get("include"), list)


def read(document: Mapping[str, Any], stem: str, call: Call, reading: Reading) -> Iterator[Source]:
    if stem in ("compose", "docker-compose"):
        for override in reading.home.glob(f"{stem}.override.y*ml"):
            guess = f"and the rest are read without {override.name}, which docker compose merges into them"
            call = call.add_remark("guess", guess, "Give the output of docker compose config.")
    return _read_project(document, [str(reading.home / ".env")], replace(call, folder=str(reading.home)), reading)


def _read_project(
    document: Mapping[str, Any], env_files: Sequence[str], call: Call, reading: Reading, depth: int = 0
) -> Iterator[Source]:
    """The call's folder is the project's."""
    require_shallow(depth)
    saved: dict[str, str] = {}
    for file in env_files:
        for name, value in containers.parse_variables(reading.read_file(file) or "").items():
            saved[name] = _Interpolation(saved | dict(call.inherited), call, reading).expand(value)
    reading.secrets |= secrets.collect_secrets((), saved)
    for name in _list_services(document):
        service = _extend_service(document, name, call.folder, reading)
        start = place_at(call, service.get("command") or service.get("entrypoint") or name)
        values = _Interpolation(saved | dict(call.inherited), start, reading)
        try:
            yield from _read_service(name, service, get_mapping(document, "volumes"), values, reading)
        except ValueError as error:
            yield Source(name, None, lost=(f"On {start.place}, {error}.",))
    # The variables of a file win over those of the files that it includes.
    outer = replace(call, inherited=saved | dict(call.inherited))
    for item in list_items(document.get("include")):
        yield from _read_included(item, outer, reading, depth + 1)


def _read_included(item: object, call: Call, reading: Reading, depth: int) -> Iterator[Source]:
    settings, values = get_mapping(item) or {"path": item}, _Interpolation(call.inherited, call, reading)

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
    """No shell reads it: # is a letter, and the first operator ends it. Also says whether one did."""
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


class _Interpolation:
    """Expands ${NAME:-default} and its kin. Its call gathers the remarks."""

    def __init__(self, values: Mapping[str, str], call: Call, reading: Reading) -> None:
        self.values, self.call, self.reading, self.place = values, call, reading, call.place

    def expand(self, value: object, depth: int = 0) -> str:
        require_shallow(depth)
        if not depth:
            self.place = place_at(self.call, value).place
        text = format_value(value)
        result, position = "", 0
        while match := _VARIABLE.search(text, position):
            end = _find_closing(text, match.end()) if match[3] else match.end()
            name, operand = match[2] or match[3], text[match.end() : end - 1]
            expanded = match[1] or self._substitute(name, match[4] or "", operand, depth)
            result += text[position : match.start()] + expanded
            position = end
            require_short(len(result))
        self.reading.spend(1 + len(result) // 200)
        return result + text[position:]

    def split(self, value: object) -> list[str]:
        if not isinstance(value, str):
            return [self.expand(word) for word in list_items(value)]
        require_short(len(value))
        words, is_cut = split_command(self.expand(value))
        if is_cut:
            text = "has one of ; & | < > outside quotes, where Compose cuts the command off"
            self.call = self.call.add_remark("guess", text, "Put the command in bash -c, or quote that word.")
        return words

    def _substitute(self, name: str, sign: str, operand: str, depth: int) -> str:
        self.reading.spend()
        value = self.values.get(name)
        if value is None:
            self.call = replace(self.call, remarks=self.call.remarks | {Remark(self.place, "unset", name)})
        is_set = bool(value) if sign.startswith(":") else value is not None
        if sign.endswith("+"):
            return self.expand(operand, depth + 1) if is_set else ""
        if value is not None and is_set:
            return value
        if sign.endswith("-"):
            return self.expand(operand, depth + 1)
        return (unknowns.mark_unknown if sign else unknowns.mark_unset)(f"${{{name}}}")


def _find_closing(text: str, position: int) -> int:
    depth = 1
    for brace in re.compile(r"[{}]").finditer(text, position):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.end()
    raise InputError("A ${ in the Compose file is never closed.", "Close it, or write $$ for a dollar sign.")


def _list_services(document: Mapping[str, Any]) -> dict[str, Any]:
    """A service may have been copied out of its file."""
    if "services" in document:
        return get_mapping(document, "services")
    if "command" in document:
        return {"": document}
    return {name: each for name, each in document.items() if "command" in get_mapping(each)}


def _extend_service(
    document: Mapping[str, Any], name: str, folder: str, reading: Reading, depth: int = 0
) -> dict[str, Any]:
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
    return parent | service | lists | {"environment": _get_settings(parent) | _get_settings(service)}


def _get_settings(service: Mapping[str, Any]) -> dict[str, Any]:
    """By name. A variable with no value is passed on from outside."""
    settings = service.get("environment")
    if isinstance(settings, dict):
        return settings
    pairs = ((item, *format_value(item).partition("=")) for item in list_items(settings))
    return {name: yaml_text.copy_place(value, item) if equals else None for item, name, equals, value in pairs}


def _read_service(
    name: str, service: dict[str, Any], volumes: Mapping[str, Any], values: _Interpolation, reading: Reading
) -> list[Source]:
    env: dict[str, str] = {}
    for file in list_items(service.get("env_file")):
        path = values.expand(get_mapping(file).get("path", file))
        found, values.call = containers.read_variable_file(path, values.call, reading)
        env |= found
    for variable, value in _get_settings(service).items():
        if value is not None or variable in values.values:
            env[variable] = values.values[variable] if value is None else values.expand(value)
    options = [("--publish", values.expand(_spell_port(each))) for each in list_items(service.get("ports"))]
    options += [(key, "") for key in service if key not in _USUAL_KEYS]
    mounts = dict(_read_mount(each, volumes, values) for each in list_items(service.get("volumes")))
    container = Container(values.expand(service.get("image")) or None, mounts, tuple(options))
    entrypoint = None if service.get("entrypoint") is None else values.split(service["entrypoint"])
    command, folder = values.split(service.get("command")), values.expand(service.get("working_dir"))
    inside = containers.enter(values.call, container, env, folder)
    return find_sources(name or None, lambda: containers.start_image(inside, entrypoint, command, reading), reading)


def _spell_port(port: object) -> object:
    if not isinstance(port, dict):
        return port
    return ":".join(format_value(port[key]) for key in ("host_ip", "published", "target") if key in port)


def _read_mount(volume: object, volumes: Mapping[str, Any], values: _Interpolation) -> tuple[str, str]:
    """The path inside, and the host's."""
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
