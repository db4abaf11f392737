"""What `add` makes of sparkserve.toml: a new entry, a copy of one, or changes to an entry or to the defaults."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from sparkserve.checkpoint import files, reference
from sparkserve.checkpoint.gguf_names import UnclearQuant
from sparkserve.core import secrets
from sparkserve.core.errors import InputError, suggest
from sparkserve.core.finding import Finding
from sparkserve.core.options import DECLARATIONS, DRAFT_METHODS, Options, list_options, spell_flag
from sparkserve.core.project import Project
from sparkserve.engines import registry
from sparkserve.library import replacements
from sparkserve.resolve import entries
from sparkserve.store import config, trust
from sparkserve.store.config import ConfigFile

Table = dict[str, Any]
_OWN_NAMES = ("name", "aliases")  # only one entry can answer to each, so a copy goes without them


@dataclass(frozen=True)
class Addition:
    name: str | None  # of the entry; None for [defaults]
    project: Project
    before: ConfigFile
    table: Table  # the whole of it, as it is to be
    source: str | None = None  # the entry that it is a copy of

    @property
    def old_table(self) -> Mapping[str, Any]:
        return self.before.defaults if self.name is None else self.before.models.get(self.name, {})

    @property
    def replaced_model(self) -> str | None:
        """Return the model that the entry served until now, if it is to serve another."""
        old: str | None = self.old_table.get("model")
        return None if old == self.table.get("model") else old

    @property
    def changes(self) -> dict[str, tuple[Any, Any]]:
        """Return the old and the new value of each key that changes. None means unset."""
        old, new = self.old_table, self.table
        return {key: (old.get(key), new.get(key)) for key in {**new, **old} if old.get(key) != new.get(key)}

    @property
    def after(self) -> ConfigFile:
        if self.name is None:
            return msgspec.structs.replace(self.before, defaults=self.table)
        return msgspec.structs.replace(self.before, models={**self.before.models, self.name: self.table})


def prepare_addition(
    found: ConfigFile, model: str | None, options: Options, written: Mapping[str, Any], unset: Sequence[str] = ()
) -> Addition:
    """Work out what `add` would write for a model, or with no model for the defaults.

    `written` has the options as they were typed, such as 32K, which is how the file keeps them.
    """
    project = options.project
    _require_no_secret(options)
    given = make_portable(config.convert_values({**written, "lora": options.lora, "hosts": options.hosts}), project)
    addition = (
        _prepare_defaults(found, given, project)
        if model is None
        else _prepare_entry(found, model, options.name, project)
    )
    given.pop("name", None)
    kept = addition.old_table
    if addition.replaced_model:
        kept = replacements.keep_general_options(kept, addition.table["model"], _find_engine(dict(kept), found))
    table = _merge_tables(kept, addition.table, found)
    for word in unset:
        table = _unset_option(table, word, found)
    return replace(addition, table=_merge_tables(table, given, found))


def record_trust(added: Addition) -> list[Finding]:
    """Trust an entry that this user has written. One that keeps a part of an untrusted entry gets a warning."""
    if added.name is None:
        return []
    if not {added.name, added.source} & {*trust.list_untrusted(added.before)}:
        trust.grant(added.before.path, {added.name: added.table})
    try:
        trust.require_trusted(added.after, added.name)
    except InputError as error:
        return [error.finding(level="warning")]
    return []


def hide_secrets(key: str, value: Any) -> Any:
    """Return an entry's value with its secrets masked, since a file written by hand may hold a key."""
    if key in ("command", "stop_command") and value:
        words = [*map(str, value)]
        return [secrets.redact(word, secrets.find_in_program(words, {})) for word in words]
    if key not in ("args", "env") or not value:
        return value
    for engine, table in entries.list_flag_readers(None):
        if key == "args":
            value = engine.conceal((), engine.read([*map(str, value)], {}, table).arguments, {}).shown_argv
        else:
            value = engine.conceal((), (), {name: str(each) for name, each in value.items()}).shown_env
    return value


def _prepare_defaults(found: ConfigFile, given: Table, project: Project) -> Addition:
    if own := next((key for key in given if DECLARATIONS[key].per_model), None):
        raise InputError(f"{spell_flag(own)} is each model's own, so it has no default.", "Give it to one MODEL.")
    return Addition(None, project, found, {})


def _name_local(path: Path) -> str:
    try:
        return files.read_folder(path).name
    except UnclearQuant:  # each plan chooses among them
        return path.name


def _prepare_entry(found: ConfigFile, model: str, name: str | None, project: Project) -> Addition:
    """Begin the addition of an entry, with only what MODEL itself brings."""
    is_named = name is not None
    if source := entries.find_entry(model, found, project):
        entries.require_model(source, found)
        name = name or source
        table = {key: v for key, v in found.models[source].items() if name == source or key not in _OWN_NAMES}
    else:
        named = reference.parse(model, project.folder)
        own = _name_local(named) if isinstance(named, Path) else named.name
        name = name or own.rpartition("/")[2]
        is_as_typed = isinstance(named, Path) and (model.startswith("~") or os.path.exists(project.folder / model))
        text = os.path.relpath(named, project.folder) if isinstance(named, Path) else str(named)
        table = make_portable({"model": model if is_as_typed else text}, project)  # FOLDER:QUANT is kept as its file
    if name in found.models:
        entries.require_model(name, found)
    held = found.models.get(name, table)["model"]
    if entries.anchor_path(held, found.path.parent) == entries.anchor_path(table["model"], found.path.parent):
        table["model"] = held
    elif not is_named:
        message = f"{found.path} already has a model called {name}, which is {held}."
        fix = f"Give this one another --name. To replace that model, add: --name {shlex.quote(name)}"
        raise InputError(message, fix, code="name-taken")
    return Addition(name, project, found, table, None if source == name else source)


def _merge_tables(old: Mapping[str, Any], new: Table, found: ConfigFile) -> Table:
    """Put `new` on top of `old`. Single values are replaced; flags, names and variables are merged."""
    merged = {**old, **new}
    for key in (key for key in old.keys() & new.keys() if old[key] != new[key]):
        if key == "args":
            merged[key] = entries.overlay_flags(
                [*map(str, old[key])], [*map(str, new[key])], _find_engine(merged, found)
            )
        elif isinstance(new[key], list) and key != "hosts":
            merged[key] = list(dict.fromkeys([*old[key], *new[key]]))
        elif isinstance(new[key], dict):
            merged[key] = {**old[key], **new[key]}
    return merged


def _unset_option(table: Table, word: str, found: ConfigFile) -> Table:
    """Remove an option from a table, or a part of one such as env.NAME, or an engine flag. It need not be set."""
    spellings = {each: name for name in DECLARATIONS for each in (name.replace("_", "-"), spell_flag(name)[2:])}
    head, _, part = word.partition(".")
    key = spellings.get(head.removeprefix("--").replace("_", "-"))
    if word.startswith("-") and key not in table:
        key, part = "args", word
    if not key or (part and DECLARATIONS[key].form not in ("names", "words", "variables", "named paths")):
        raise InputError(f"--unset: {word} is not an option.", suggest(word, spellings))
    return drop_part(table, key, part, _find_engine(table, found))


def drop_part(table: Table, key: str, part: str, engine: str | None = None) -> Table:
    """Return a table without one flag, name or variable of a key, or with no `part` without the whole key."""
    if not part or not isinstance(table.get(key), list | dict):
        rest: Any = None
    elif key == "args":
        rest = entries.drop_flags([*map(str, table[key])], [part], engine)
    elif isinstance(table[key], list):
        rest = [name for name in table[key] if name != part]
    else:
        rest = {name: value for name, value in table[key].items() if name != part}
    return table | {key: rest} if rest else {name: value for name, value in table.items() if name != key}


def _find_engine(table: Table, found: ConfigFile) -> str | None:
    engine: str | None = table.get("engine", found.defaults.get("engine"))
    return engine


def make_portable(entry: Mapping[str, Any], project: Project) -> dict[str, Any]:
    """Return an entry with numbers as numbers, and with paths that mean the same from the config's folder."""
    written = dict(entry)
    for key, value in entry.items():
        if key in list_options("number") and str(value).isascii() and str(value).isdigit():
            written[key] = int(value)
        elif key in entries.PATHS and value not in DRAFT_METHODS:
            written[key] = _rebase_path(value, project)
        elif key == "args" and project.config.parent in project.folder.parents:
            written[key] = entries.map_flag_files(value, lambda text: _rebase_path(text, project))
        elif key == "lora":
            written[key] = {name: _rebase_path(place, project) for name, place in value.items()}
    return written


def _rebase_path(text: str, project: Project) -> str:
    """Rewrite a typed path to start from the config's folder. A repo or a profile stays as it is."""
    if not (text and os.path.exists(project.folder / text)):
        return text
    path, base = Path(os.path.normpath(project.folder / text)), project.config.parent  # abspath keeps links
    is_near = not Path(text).is_absolute() and path.is_relative_to(base)
    return f"./{path.relative_to(base)}" if is_near else str(path)


def _require_no_secret(options: Options) -> None:
    if options.engine:
        registry.find_engine(options.engine)
    for engine, table in entries.list_flag_readers(options.engine) if options.args or options.env else ():
        command = engine.conceal((), engine.read(options.args, {}, table).arguments, options.env)
        if command.secret_env or command.secret_words:
            variable = next(iter(command.secret_env), None)
            fix = f"Export {variable} where you run sparkserve." if variable else "Give it after -- when you run up."
            raise InputError("sparkserve.toml is meant to be shared, so add writes no key or token to it.", fix)
