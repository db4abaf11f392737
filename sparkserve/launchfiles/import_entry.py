"""Converts an engine's command to the values of an entry in sparkserve.toml."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any

from sparkserve.core import secrets
from sparkserve.core.command import LOOPBACK
from sparkserve.core.errors import InputError
from sparkserve.core.presets import Preset
from sparkserve.core.settings import Argument, Given
from sparkserve.core.table import Table
from sparkserve.engines import middleware, registry
from sparkserve.engines.installed import images, releases
from sparkserve.launchfiles import import_address, import_container, import_program
from sparkserve.launchfiles.formats import own_commands
from sparkserve.launchfiles.formats.source import Source
from sparkserve.launchfiles.launch import ParsedLaunch, find_version, name_snapshot, parse_launch
from sparkserve.launchfiles.shell.caveats import Caveats
from sparkserve.launchfiles.shell.invocation import Invocation, Reading
from sparkserve.launchfiles.shell.unknowns import is_known, is_unset

_EXPANSION = re.compile(r"\$[({A-Za-z_]|`")


@dataclass
class ImportedEntry:
    name: str
    values: dict[str, Any]
    lost: list[str] = field(default_factory=list)
    caveats: Caveats = frozenset()
    has_key: bool = False  # the file's server asked for one
    presets: dict[str, Preset] = field(default_factory=dict)


def build_entry(source: Source, reading: Reading) -> ImportedEntry:
    """Return the sparkserve.toml entry for one server, with a list of what could not be imported."""
    if source.invocation:
        entry = _build_model_entry(source, source.invocation, reading)
    elif source.program and source.program.words:
        values, lost = import_program.build_values(source.program, reading.secrets)
        entry = ImportedEntry(source.name or PurePath(values["command"][0]).name, {**values, **source.values}, lost)
    elif source.is_peer:
        entry = ImportedEntry(str(source.name), dict(source.values))
    else:
        raise InputError(" ".join(["No vLLM or SGLang command was found in it.", *source.lost]), "")
    entry.lost, entry.has_key = [*source.lost_settings, *entry.lost], entry.has_key or source.has_key
    entry.presets = dict(source.presets)
    return entry


def _build_model_entry(source: Source, found: Invocation, reading: Reading) -> ImportedEntry:
    if not found.engine:
        return _adopt_own_command(source, found, reading)
    engine, container = found.engine, found.call.container
    version = find_version(container) or releases.find_newest(engine)
    table = _load_table(engine.name, version)
    launch = parse_launch(engine, found.call, table, reading)
    flags = engine.traits.flags
    # The entry must stand without the engine's config file, so what that holds becomes flags.
    typed = [a for a in launch.typed if a.flag != flags.config_file or not launch.filed]
    typed = [a for a in typed if a.value != middleware.NAME]  # `up` adds it wherever there is a key
    filed = [a for a in launch.filed if all(a.flag != other.flag for other in typed)]
    given = engine.read([word for argument in (*typed, *filed) for word in argument.words], {}, table)
    model = _find_model(launch, given)
    values = {"model": model, "engine": engine.name, **source.values}
    entry = ImportedEntry("", values, [*source.lost], launch.call.caveats)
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
    listening, lost = import_address.carry_address(launch, given, source)
    entry.values, entry.lost = entry.values | listening, entry.lost + lost
    entry.has_key = import_address.has_key(launch)
    entry.values["args"] = list(_carry_words(entry, launch, [a for a in given.arguments if a.flag not in taken]))
    entry.values["env"] = dict(_carry_variables(entry, launch))
    entry.lost += import_container.list_losses(launch.call, model, entry.values["args"])
    entry.lost += [f"the wrapper {name}" for name in launch.call.wrappers]
    return entry


@functools.cache
def _load_table(engine: str, version: str) -> Table:
    return releases.describe_version(registry.find_engine(engine), version).table


def _adopt_own_command(source: Source, found: Invocation, reading: Reading) -> ImportedEntry:
    """Return the entry for a `sparkserve up` command."""
    model, values, unknown = own_commands.read_options(found)
    name, engine = values.pop("name", None), registry.find_engine(values.get("engine", "vllm"))
    call = replace(found.call, words=(model, *values["args"]), env={**found.call.env, **values["env"]})
    launch = parse_launch(engine, call, releases.load_newest_table(engine), reading)
    entry = ImportedEntry(str(source.name or name or model.partition("@")[0].rpartition("/")[2]), {}, [*source.lost])
    entry.lost += [f"{flag}, which is not known without running it" for flag in unknown]
    entry.has_key = import_address.has_key(launch)
    if (host := values.get("host", LOOPBACK)) != LOOPBACK and (
        reason := next(import_address.list_reasons_to_close(host, launch, source), None)
    ):
        entry.lost.append(import_address.describe_closing(values.pop("host"), reason))
    launch = replace(launch, call=replace(launch.call, env=values["env"]))
    carried = {
        "args": list(_carry_words(entry, launch, launch.typed[1:])),
        "env": dict(_carry_variables(entry, launch)),
    }
    entry.values = {"model": model, **values, **source.values, **carried}
    return entry


def _find_model(launch: ParsedLaunch, given: Given) -> str:
    model, revision = launch.locate_path(launch.find_model()), given.value(launch.engine.traits.flags.revision)
    if snapshot := name_snapshot(model):
        return snapshot
    if not is_known(model + (revision or "")):
        raise InputError(f"The folder or revision of {model} is not known without running it.", "")
    if any(secrets.find_embedded(model)):
        raise InputError(f"Its model, {model}, holds a secret.", "")
    return f"{model}@{revision}" if revision and not model.startswith("/") else model


def _carry_program(entry: ImportedEntry, launch: ParsedLaunch, program: str) -> None:
    """Set the entry's `image`, `engine_version` or `engine_path` from what the launch runs."""
    if launch.image:
        entry.values["image"] = images.check_name(launch.image)
    elif launch.call.container:
        entry.values["engine_version"] = launch.call.container.version
        entry.lost.append("its container, whose image is not known (set image)")
    elif program.startswith("/") and is_known(program) and "<" not in program:
        entry.values["engine_path"] = program


def _carry_words(entry: ImportedEntry, launch: ParsedLaunch, arguments: list[Argument]) -> Iterator[str]:
    """Yield the words of the entry's `args`. Secrets and unknown values go to `entry.lost` instead."""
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


def _locate_paths_in_json(value: str, launch: ParsedLaunch) -> str:
    """Return a JSON value with each container path in it, such as a draft's, replaced by the host's."""
    if not value.startswith("{"):
        return value
    return re.sub(r'(?<=")/[^"\\]+(?=")', lambda path: launch.call.on_host(path[0]), value)


def _carry_variables(entry: ImportedEntry, launch: ParsedLaunch) -> Iterator[tuple[str, str]]:
    """Yield the variables of the entry's `env`. Secrets and unknown values go to `entry.lost` instead."""
    env, lost = import_container.carry_gpus(launch.call)
    entry.lost += lost
    for name, value in middleware.remove_from_variables(env).items():
        if secrets.is_secret_variable(name) or secrets.holds_secret(value, launch.reading.secrets):
            entry.lost.append(f"the variable {name}, which is a secret")
        elif is_unset(value):
            entry.lost.append(f"the variable {name}, which is not set")
        elif not is_known(value) or _EXPANSION.search(value) or not (name.isascii() and name.isidentifier()):
            entry.lost.append(f"the variable {name}, which is not known without running it")
        elif name in ("HF_HOME", "HF_HUB_CACHE"):
            entry.lost.append(f"the variable {name} (export it for sparkserve itself)")
        else:
            yield str(name), value
