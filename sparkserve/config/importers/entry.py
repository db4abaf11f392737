"""From an engine's command to the values of an entry."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from sparkserve.config.importers import llama_swap, own_commands
from sparkserve.config.importers.launch import Launch, name_snapshot, prepare_launch
from sparkserve.config.importers.source import Source
from sparkserve.core import secrets
from sparkserve.core.command import DEFAULT_PORT, LOOPBACK
from sparkserve.core.errors import InputError
from sparkserve.core.settings import Argument, Given
from sparkserve.core.table import Table
from sparkserve.engines import registry
from sparkserve.engines.cmdline.invocation import Invocation, Reading, is_volume_name
from sparkserve.engines.cmdline.remarks import Remarks
from sparkserve.engines.cmdline.unknowns import is_known, is_unset
from sparkserve.engines.installed import images, releases

_EXPANSION = re.compile(r"\$[({A-Za-z_]|`")
# sparkserve's own container does what these do.
_USUAL_OPTIONS = re.compile(
    r"-[dit]+|--(rm|name|gpus|runtime|ipc|shm-size|init|env|env-file|volume|mount|publish|entrypoint|detach|interactive"
    r"|tty|stop-timeout|replace)"
)


@dataclass
class ImportedEntry:
    name: str
    values: dict[str, Any]
    lost: list[str] = field(default_factory=list)
    remarks: Remarks = frozenset()


def build_entry(source: Source, reading: Reading) -> ImportedEntry:
    found = source.invocation
    if not found:
        raise InputError(" ".join(["No vLLM or SGLang command was found in it.", *source.lost]), "")
    if not found.engine:
        return _adopt_own_command(source, found, reading)
    engine, container = found.engine, found.call.container
    version = images.read_tagged_version((container and container.image) or "") or releases.find_newest(engine)
    table = _load_table(engine.name, version)
    launch = prepare_launch(engine, found.call, table, reading)
    flags = engine.traits.flags
    # The entry must stand without the engine's config file, so what that holds becomes flags.
    typed = [a for a in launch.typed if a.flag != flags.config_file or not launch.filed]
    filed = [a for a in launch.filed if all(a.flag != other.flag for other in typed)]
    given = engine.read([word for argument in (*typed, *filed) for word in argument.words], {}, table)
    model = _find_model(launch, given)
    values = {"model": model, "engine": engine.name, **source.values}
    entry = ImportedEntry("", values, [*source.lost], launch.call.remarks)
    _carry_program(entry, launch, found.launcher[0])
    taken = {"", *flags.model, flags.revision, flags.host, flags.port}  # these become options, and stay out of args
    served = [value for a in given.arguments if a.flag == flags.served_name for value in a.values]
    served = [name for name in served if is_known(name) and not secrets.holds_secret(name, reading.secrets)]
    entry.name = str(source.name or next(iter(served), model.partition("@")[0]).rstrip("/").rpartition("/")[2])
    if served in ([], [entry.name]):
        taken.add(flags.served_name)
    if given.settings.context and (flag := engine.flag_for("context", table)):
        entry.values["context"] = given.settings.context
        taken.add(flag)
    if given.settings.trust_remote_code:
        taken.add("--trust-remote-code")
        if source.published:  # only the user may allow it
            entry.lost.append("--trust-remote-code (set trust_remote_code = true if the plan asks for it)")
        else:
            entry.values["trust_remote_code"] = True
    if found.is_spread:  # each Spark has one GPU
        if given.settings.gpus > 1:
            entry.values["nodes"] = given.settings.gpus
        else:
            taken.add("--distributed-executor-backend")
    _carry_address(entry, launch, given, source.published)
    entry.values["args"] = list(_carry_words(entry, launch, [a for a in given.arguments if a.flag not in taken]))
    entry.values["env"] = dict(_carry_variables(entry, launch))
    entry.lost += _list_container_losses(launch, [model, *entry.values["args"]])
    return entry


@functools.cache
def _load_table(engine: str, version: str) -> Table:
    return releases.describe_version(registry.find_engine(engine), version).table


def _adopt_own_command(source: Source, found: Invocation, reading: Reading) -> ImportedEntry:
    model, values = own_commands.read_options(found)
    name, engine = values.pop("name", None), registry.find_engine(values.get("engine", "vllm"))
    call = replace(found.call, words=(model, *values["args"]), env=values["env"])
    launch = prepare_launch(engine, call, releases.load_newest_table(engine), reading)
    entry = ImportedEntry(str(source.name or name or model.partition("@")[0].rpartition("/")[2]), {}, [*source.lost])
    carried = {
        "args": list(_carry_words(entry, launch, launch.typed[1:])),
        "env": dict(_carry_variables(entry, launch)),
    }
    entry.values = {"model": model, **values, **source.values, **carried}
    return entry


def _find_model(launch: Launch, given: Given) -> str:
    model, revision = launch.locate_path(launch.find_model()), given.value(launch.engine.traits.flags.revision)
    if snapshot := name_snapshot(model):
        return snapshot
    if not is_known(model + (revision or "")):
        raise InputError(f"The folder or revision of {model} is not known without running it.", "")
    if any(secrets.find_embedded(model)):
        raise InputError(f"Its model, {model}, holds a secret.", "")
    return f"{model}@{revision}" if revision and not model.startswith("/") else model


def _carry_program(entry: ImportedEntry, launch: Launch, program: str) -> None:
    if launch.image:
        entry.values["image"] = images.check_name(launch.image)
    elif launch.call.container:
        entry.lost.append("its container, whose image is not known (set image)")
    elif program.startswith("/") and is_known(program) and "<" not in program:
        entry.values["engine_path"] = program


def _carry_address(entry: ImportedEntry, launch: Launch, given: Given, published: bool) -> None:
    host, port = given.value("--host"), given.value("--port") or launch.engine.traits.default_port
    options = launch.call.container.options if launch.call.container else ()
    if ports := [value.partition("/")[0] for name, value in options if name == "--publish" and ":" in value]:
        outside = next((each for each in ports if each.endswith(f":{port or DEFAULT_PORT}")), ports[0])
        host, _, port = outside.rpartition(":")[0].rpartition(":")
        host = host.strip("[]") or "0.0.0.0"
    if port and re.fullmatch(r"[0-9]{1,9}", port):
        entry.values["port"] = int(port) if int(port) != DEFAULT_PORT else None
    elif port == llama_swap.PORT:  # only its proxy needs to reach the host
        return
    elif port:
        entry.lost.append(f"the port {port}, which is not known without running it")
    if not host and launch.engine.name == "vllm":
        entry.lost.append("vLLM's default of listening on every interface (set host to serve other machines)")
    elif host and host not in (LOOPBACK, "localhost"):
        if published or not is_known(host) or _EXPANSION.search(host):
            entry.lost.append(f"--host {host} (set host to serve other machines)")
        else:
            entry.values["host"] = host


def _carry_words(entry: ImportedEntry, launch: Launch, arguments: list[Argument]) -> Iterator[str]:
    for argument in arguments:
        concealed = launch.engine.conceal([], [argument], {})
        is_key = concealed.secret_env or concealed.secret_words or secrets.is_secret_flag(argument)
        if is_key or any(secrets.holds_secret(value, launch.reading.secrets) for value in argument.values):
            entry.lost.append(f"{argument.flag}, which is a secret")
            continue
        values = [_locate_paths_in_json(launch.locate_path(value), launch) for value in argument.values]
        if not all(map(is_known, values)):
            entry.lost.append(f"{' '.join(argument.words)}, which is not known without running it")
        elif tuple(values) == argument.values:
            yield from argument.words
        else:
            yield from (argument.words[0].partition("=")[0], *values)


def _locate_paths_in_json(value: str, launch: Launch) -> str:
    """Such as a draft's."""
    if not value.startswith("{"):
        return value
    return re.sub(r'(?<=")/[^"\\]+(?=")', lambda path: launch.call.on_host(path[0]), value)


def _carry_variables(entry: ImportedEntry, launch: Launch) -> Iterator[tuple[str, str]]:
    for name, value in launch.call.env.items():
        if secrets.is_secret_variable(name) or secrets.holds_secret(value, launch.reading.secrets):
            entry.lost.append(f"the variable {name}, which is a secret")
        elif is_unset(value):
            continue
        elif not is_known(value) or _EXPANSION.search(value) or not (name.isascii() and name.isidentifier()):
            entry.lost.append(f"the variable {name}, which is not known without running it")
        elif name in ("HF_HOME", "HF_HUB_CACHE"):
            entry.lost.append(f"the variable {name} (export it for sparkserve itself)")
        else:
            yield str(name), value


def _list_container_losses(launch: Launch, used: list[str]) -> Iterator[str]:
    if not (container := launch.call.container):
        return
    for name, value in dict(container.options).items():
        if name == "--apply-mod":
            yield f"the container patch {value}"
        elif not _USUAL_OPTIONS.fullmatch(name):
            yield f"the container option {name}"
    for inside, outside in container.mounts.items():
        is_carried = not is_volume_name(outside) and any(outside.strip(".") in word for word in used)
        if ".cache" not in inside and "models--" not in inside and not is_carried:
            yield f"the mount of {outside} at {inside}"
