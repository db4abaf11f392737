"""What a MODEL argument and the options beside it amount to, with sparkserve.toml beneath them."""

import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sparkserve.checkpoint import cache
from sparkserve.core.engine import Engine
from sparkserve.core.entry_kinds import find_kind
from sparkserve.core.errors import InputError, closest
from sparkserve.core.options import DRAFT_METHODS, Options, list_options, parse_values
from sparkserve.core.project import Project
from sparkserve.core.settings import Argument
from sparkserve.core.table import Table
from sparkserve.engines import registry
from sparkserve.engines.installed import releases
from sparkserve.store import config

PATHS = ("model", *list_options("path"))


def list_names(project: Project) -> list[str]:
    """Return the keys of the entries that have a model, which leaves out programs and peers."""
    return [key for key, table in config.load(project).models.items() if find_kind(table) == "model"]


def choose_names(named: Sequence[str], project: Project) -> Sequence[str]:
    """Return the named models, or with none every entry."""
    if not (names := named or list_names(project)):
        raise explain_no_models(project)
    return names


def explain_no_models(project: Project) -> InputError:
    message = f"No model was named, and there is none in {project.config}."
    if config.load(project).models:
        message += " Its entries have `command` or `url`, which this command passes over."
    return InputError(message, "Name one, or add one with: sparkserve add MODEL", code="no-models")


def resolve_model(model: str, overrides: Options) -> tuple[str, Options]:
    """Return the folder or repo that `model` stands for, and its options: the defaults, its entry, then `overrides`."""
    project = overrides.project
    found = config.load(project)
    word, _, revision = (model, "", "") if find_entry(model, found, project) else model.partition("@")
    layers = [_read_layer(found.defaults, "defaults", project)]
    if name := find_entry(word, found, project):
        require_model(name, found)
        layers.append(_read_layer({"name": name, **found.models[name]}, f"models.{name}", project))
        model = _set_revision(anchor_path(found.models[name]["model"], found.path.parent), revision)
    else:
        _refuse_misspelt_name(word, found, project)
    layers.append(overrides.given)
    merged: dict[str, Any] = {key: value for layer in layers for key, value in layer.items()}
    for table in ("env", "lora"):
        merged[table] = {key: value for layer in layers for key, value in layer.get(table, {}).items()}
    if merged.get("hosts"):
        merged["nodes"] = overrides.nodes or len(merged["hosts"])
    merged["args"] = ()
    for layer in layers:
        merged["args"] = tuple(overlay_flags(merged["args"], layer.get("args", ()), merged.get("engine")))
    return model, Options(project=project, **merged)


def require_model(key: str, found: config.ConfigFile) -> None:
    if (kind := find_kind(found.models[key])) != "model":
        message = f"{key} is an entry with `{kind}`. It has no checkpoint or plan, so this command does not apply."
        raise InputError(message, "`sparkserve serve` serves it, and `plan --serve` shows how.", code="not-a-model")


def find_entry(word: str, found: config.ConfigFile, project: Project) -> str | None:
    """Return the key of the entry that a MODEL means. A key outranks a folder or a repo; an alias does not."""
    key = found.find_entry(word)
    is_other = key and key != word and ("/" in word or os.path.isdir(project.folder / word) or cache.list_commits(word))
    return None if is_other else key


def read_table(table: Mapping[str, Any], project: Project) -> Options:
    """Parse a table of the project's config."""
    return Options(project=project, **_read_layer(table, "", project))


def advise_on_clash(word: str, project: Project) -> str:
    """Return the fix for two models that answer to `word`."""
    found = config.load_file(project.config)
    if key := next((key for key in reversed([*found.models]) if word in found.list_names(key)[1:]), None):
        return f"Take the alias from one: {shlex.join(['sparkserve', 'add', key, '--unset', f'alias.{word}'])}"
    return f"Name each model once, or give each a name of its own in {found.path}."


def find_name(repo: str, options: Options) -> str:
    """Return what to type for this repo with these options: their entry's name, or else the repo's."""
    entry = config.load(options.project).models.get(options.name or "", {})
    return str(options.name) if entry.get("model", "").partition("@")[0] == repo else repo


def list_flag_readers(engine: str | None) -> Iterator[tuple[Engine, Table]]:
    """Yield each engine that flags may be meant for, with its table, before one has been chosen."""
    for each in [registry.find_engine(engine)] if engine else registry.load_engines().values():
        if engine or (each.traits.abilities.production and releases.list_versions(each)):
            yield each, releases.load_newest_table(each)


def _read_layer(table: Mapping[str, Any], place: str, project: Project) -> dict[str, Any]:
    """Parse the options in a table of the config, with its paths made whole."""
    base = project.config.parent
    layer = {key: anchor_path(v, base) if key in PATHS else v for key, v in table.items() if key != "model"}
    if "args" in table:
        layer["args"] = map_flag_files(table["args"], lambda text: _anchor_flag_file(text, project))
    parsed = parse_values(layer, f"{project.config}: {place}")
    return parsed | {"lora": {name: anchor_path(path, base) for name, path in parsed.get("lora", {}).items()}}


def anchor_path(text: str, base: Path) -> str:
    """Make a path in the config whole, starting from the config's folder. A repo or a profile stays as it is."""
    path = os.path.normpath(base / os.path.expanduser(text))
    is_path = text.startswith((".", "~", "/")) or (text not in DRAFT_METHODS and _is_present(text, base))
    return path if is_path else text


def _is_present(text: str, base: Path) -> bool:
    """Return True if a text names something on disk, or is FOLDER:QUANT."""
    folder = text.rpartition(":")[0]
    return os.path.exists(base / text) or bool(folder and os.path.isdir(base / folder))


def map_flag_files(words: Sequence[object], change: Callable[[str], str]) -> list[str]:
    """Apply `change` to each value among an engine's flags that looks like a relative path."""
    pattern = r"^(--[\w-]+=)?(\.\.?/.*|\w[\w/.-]*\.[a-z]\w*)$"
    return [re.sub(pattern, lambda match: (match[1] or "") + change(match[2]), str(word)) for word in words]


def _anchor_flag_file(text: str, project: Project) -> str:
    """Make a flag's path whole if needed, since the engine runs in the command's folder and not the config's."""
    base, here = project.config.parent, project.folder
    path = os.path.normpath(base / text)
    is_meant_here = base not in here.parents and os.path.lexists(here / text)
    return path if os.path.lexists(path) and not is_meant_here else text


def _set_revision(model: str, revision: str) -> str:
    if revision and model.startswith("/"):
        raise InputError(f"{model} is a folder, and has no revisions.", f"Leave out @{revision}.")
    return f"{model.partition('@')[0]}@{revision}" if revision else model


def _refuse_misspelt_name(name: str, found: config.ConfigFile, project: Project) -> None:
    """Refuse a bare word that is no entry, folder or cached repo, if there is a config."""
    is_word, repo = re.fullmatch(r"\w[\w.:-]*(?<!\.gguf)", name), name.partition(":")[0]
    if not is_word or any(os.path.lexists(project.folder / each) for each in (name, repo)):
        return
    if found.path.exists() and not cache.list_commits(repo):
        meant = closest(name, (each for key in found.models for each in (key, *found.list_names(key))))
        fix = f"Did you mean {meant}?" if meant else "Give a path or org/name, or name it with: sparkserve add MODEL"
        raise InputError(f"{found.path} has no model called {name}.", fix, code="no-such-model")


def overlay_flags(lower: Sequence[str], upper: Sequence[str], engine: str | None) -> list[str]:
    """Join two lists of flags. One in `upper` replaces the same in `lower`, however each is spelled."""
    return [*drop_flags(lower, upper, engine), *upper]


def drop_flags(lower: Sequence[str], upper: Sequence[str], engine: str | None) -> list[str]:
    """Return `lower` without the flags that `upper` has."""
    for reader, table in list_flag_readers(engine) if lower and upper else ():
        replaced = {
            _identify_argument(argument) for argument in reader.read(upper, {}, table).arguments if argument.flag
        }
        kept = (
            argument
            for argument in reader.read(lower, {}, table).arguments
            if _identify_argument(argument) not in replaced
        )
        lower = [word for argument in kept for word in argument.words]
    return [*lower]


def _identify_argument(argument: Argument) -> tuple[str, str]:
    return argument.flag.replace("--no-", "--", 1), argument.key
