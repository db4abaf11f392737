"""Converts an engine's command to the values of an entry in sparkserve.toml."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Any

from sparkserve.checkpoint import cache, files
from sparkserve.core import secrets
from sparkserve.core.checkpoint import GGUF_FILE
from sparkserve.core.command import LOOPBACK
from sparkserve.core.errors import InputError
from sparkserve.core.launch_rules import Obstacle
from sparkserve.core.presets import Preset
from sparkserve.core.settings import Argument, Given
from sparkserve.core.table import Table
from sparkserve.engines import middleware, registry
from sparkserve.engines.installed import images, releases
from sparkserve.launchfiles import import_address, import_container, import_program, import_unplanned, named_builds
from sparkserve.launchfiles.formats import own_commands
from sparkserve.launchfiles.formats.source import Program, Source
from sparkserve.launchfiles.launch import ParsedLaunch, find_version, name_snapshot, parse_launch
from sparkserve.launchfiles.shell.caveats import Caveat, Caveats
from sparkserve.launchfiles.shell.invocation import Invocation, Reading
from sparkserve.launchfiles.shell.unknowns import is_known, is_unset
from sparkserve.placement import pages

_EXPANSION = re.compile(r"\$[({A-Za-z_]|`")


@dataclass
class ImportedEntry:
    name: str
    values: dict[str, Any]
    lost: list[str] = field(default_factory=list)
    caveats: Caveats = frozenset()
    has_key: bool = False  # the file's server asked for one
    unplanned: str = ""  # why an engine's command stays a command
    presets: dict[str, Preset] = field(default_factory=dict)


def build_entry(source: Source, reading: Reading) -> ImportedEntry:
    """Return the sparkserve.toml entry for one server, with a list of what could not be imported."""
    if source.invocation:
        entry = _build_engine_entry(source, source.invocation, reading)
    elif source.program and source.program.words:
        entry = _build_command_entry(source, source.program, reading)
    elif source.is_peer:
        entry = ImportedEntry(str(source.name), dict(source.values))
    else:
        raise InputError(" ".join(["No engine's command was found in it.", *source.lost]), "")
    entry.lost, entry.has_key = [*source.lost_settings, *entry.lost], entry.has_key or source.has_key
    entry.presets = dict(source.presets)
    return entry


def _build_command_entry(source: Source, program: Program, reading: Reading) -> ImportedEntry:
    values, lost = import_program.build_values(program, reading.secrets)
    return ImportedEntry(source.name or PurePath(values["command"][0]).name, {**values, **source.values}, lost)


def _build_engine_entry(source: Source, found: Invocation, reading: Reading) -> ImportedEntry:
    """Return a planned entry, or else one that runs the command as it is and says why."""
    if not (obstacle := import_unplanned.find_obstacle(source, found)):
        try:
            return _build_model_entry(source, found, reading)
        except InputError as error:
            if not (source.program and found.engine and found.engine.launch_rules):
                raise
            obstacle = Obstacle(error.message[0].lower() + error.message[1:].rstrip("."), error.fix)
    entry = _build_command_entry(source, import_unplanned.build_program(source, found, obstacle, reading), reading)
    entry.unplanned = obstacle.reason
    if not source.program:
        entry.lost += [*source.lost, *(f"the wrapper {name}" for name in found.call.wrappers)]
        entry.caveats = found.call.caveats
    return entry


def _build_model_entry(source: Source, found: Invocation, reading: Reading) -> ImportedEntry:
    if not found.engine:
        return _adopt_own_command(source, found, reading)
    engine, container = found.engine, found.call.container
    version = find_version(container) or releases.find_newest(engine)
    table = _load_table(engine.name, version)
    launch = parse_launch(engine, found.call, table, reading)
    launch = named_builds.settle_model(launch, is_offline=cache.is_offline_by_environment())
    flags = engine.traits.flags
    # The entry must stand without the engine's config file, so what that holds becomes flags. So do such variables.
    typed = [a for a in launch.typed if a.flag != flags.config_file or not launch.filed]
    # `up` adds the one where there is a key, and the other where there is none.
    no_pages = engine.traits.keys.pages_flag, pages.NO_PAGES
    typed = [a for a in typed if a.value != middleware.NAME and (a.flag, a.value) != no_pages]
    filed = [a for a in launch.filed if all(a.flag != other.flag for other in typed)]
    implied = [a for found in launch.implied.values() for a in found if all(a.flag != other.flag for other in typed)]
    given = engine.read([word for argument in (*implied, *typed, *filed) for word in argument.words], {}, table)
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
    if rules := engine.launch_rules:
        _note_bad_values(entry, source, launch, given)
        _carry_names(entry, source, served)
        _carry_file(entry, launch, loads_projector=rules.loads_projector(given.arguments))
        entry.lost += [f"{flag}, {why}" for flag, why in rules.refused_flags.items() if given.value(flag) is not None]
        taken |= {flags.served_name, *rules.refused_flags}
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


def _note_bad_values(entry: ImportedEntry, source: Source, launch: ParsedLaunch, given: Given) -> None:
    """Warn of each value that a plan would refuse. The engine may take it, so a proxy's command is kept as it is."""
    for each in (each for each in given.misspelt if all(map(is_known, each.argument.words))):
        text = f"has {' '.join(each.argument.words)}, where a plan needs {each.needs}"
        if source.program:
            raise InputError(f"It {text}.", "")
        entry.caveats |= {Caveat(launch.call.place, "guess", text, "Correct it in the entry's `args`.")}


def _carry_names(entry: ImportedEntry, source: Source, served: list[str]) -> None:
    """Name the entry as the file does, or by its first served name or its GGUF file. Other served names are aliases."""
    given = [name.strip() for names in served for name in names.split(",") if name.strip()]
    stem = entry.values["model"].partition("@")[0].rpartition("/")[2]
    stem = match["stem"] if (match := GGUF_FILE.fullmatch(stem)) else stem.replace(":", "-")
    entry.name = source.name or (given[0].rpartition("/")[2] if given else stem)
    if not source.program:  # a proxy's clients know it only by the proxy's names
        entry.values["aliases"] = [name for name in dict.fromkeys(given) if name != entry.name]


def _carry_file(entry: ImportedEntry, launch: ParsedLaunch, *, loads_projector: bool) -> None:
    """Keep a projector that lies beside the model out of the entry, if the command did not load it."""
    model = entry.values["model"]
    if model.startswith(("/", ".")) and not os.path.exists(model):
        text = f"names {model}, which is not on this machine"
        entry.caveats |= {Caveat(launch.call.place, "guess", text, "Put it there, or set `model` in the entry.")}
    elif model.startswith("/") and not loads_projector:
        with contextlib.suppress(InputError):
            entry.values["text_only"] = bool(files.read_folder(Path(model)).projector) or None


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
    elif launch.engine.packaging and program != launch.engine.program:  # a build of the user's own
        if is_known(program) and "/" in program:
            entry.values["engine_path"] = launch.reading.locate_file(os.path.expanduser(program), launch.call)
        else:
            entry.lost.append(f"the program {program}, which is not known without running it (set engine_path)")


def _carry_words(entry: ImportedEntry, launch: ParsedLaunch, arguments: list[Argument]) -> Iterator[str]:
    """Yield the words of the entry's `args`. Secrets and unknown values go to `entry.lost` instead."""
    for argument in arguments:
        concealed = launch.engine.conceal([], [argument], {})
        is_key = concealed.secret_env or concealed.secret_words or secrets.is_secret_flag(argument)
        if is_key or any(secrets.holds_secret(value, launch.reading.secrets) for value in argument.values):
            entry.lost.append(f"{argument.flag}, which is a secret")
            continue
        values = [_locate_paths_in_json(value, launch) for value in launch.locate_values(argument)]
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
    env = {name: value for name, value in env.items() if name not in launch.implied}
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
