"""sparkserve.toml: named models, the defaults that they share, and the gateway's presets and settings."""

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from sparkserve import disk
from sparkserve.catalog import documents
from sparkserve.checkpoint import cache
from sparkserve.core.entry_kinds import EntryKind
from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.core.options import drop_unset
from sparkserve.core.presets import Preset
from sparkserve.core.project import Project
from sparkserve.core.serving import ServeSettings
from sparkserve.store import config_presets, config_search, formats, ledger
from sparkserve.store.config_schema import VERSION, build_schema

# What comes along when text is copied from a web page.
_PASTED = {
    "```": "Remove the ``` lines of the Markdown fence.",
    "\u00a0": "The file has non-breaking spaces, which look like plain ones. Type the spaces of that line again.",
}
_KIND_KEYS = {*get_args(EntryKind)}


class ConfigFile(Struct, frozen=True):
    """A parsed sparkserve.toml, with its values as the user wrote them."""

    path: Path
    defaults: Mapping[str, Any] = {}
    models: Mapping[str, Mapping[str, Any]] = {}
    serve: ServeSettings = ServeSettings()
    presets: Mapping[str, Preset] = {}

    def find_entry(self, word: str) -> str | None:
        """Return the key of the entry that has this key, `name` or alias."""
        if word in self.models:
            return word
        return next((key for key in self.models if word in self.list_names(key)), None)

    def list_names(self, key: str) -> list[str]:
        """Return the names that an entry answers to: its server's, then its aliases."""
        entry = self.models[key]
        return [entry.get("name", key), *entry.get("aliases", ())]

    def resolve_presets(self) -> dict[str, Preset]:
        """Return the presets, each with a model that requests can name. The key of an entry with a `name` is none."""
        renamed = {key: self.list_names(key)[0] for key in self.models}
        return {name: replace(each, model=renamed.get(each.model, each.model)) for name, each in self.presets.items()}


def load(project: Project) -> ConfigFile:
    """Read the project's config. It need not exist, unless the user named it."""
    if project.is_named and not os.path.lexists(project.config):
        fix = f"Correct --config or {config_search.VARIABLE}, or begin the file with: sparkserve add MODEL"
        raise InputError(f"The config {project.config} does not exist.", fix, code="no-config")
    return load_file(project.config)


def load_file(path: Path) -> ConfigFile:
    """Read a config. One that does not exist yet is empty."""
    return _load_version(path, documents.stamp_file(path)) if os.path.lexists(path) else ConfigFile(path)


def expand_alias(word: str, project: Project) -> str:
    """Return the server name of the entry that answers to `word`, or else `word`.

    A broken config is ignored, so that it cannot keep a server from being stopped.
    """
    with contextlib.suppress(SparkserveError, OSError):
        found = load(project)
        if key := found.find_entry(word):
            return found.list_names(key)[0]
    return word


def edit_file(path: Path, change: Callable[[ConfigFile], ConfigFile]) -> ConfigFile:
    """Apply `change` to the config under a lock, and return the config as it was before."""
    with disk.hold_lock(path.resolve()):
        before = load_file(path)
        if (after := change(before)) != before:
            _write_changes(before, after)
    return before


def remove_entry(path: Path, name: str) -> None:
    edit_file(path, lambda old: replace(old, models={k: v for k, v in old.models.items() if k != name}))


def add_new_entries(path: Path, entries: Sequence[tuple[str, Mapping[str, Any]]]) -> list[str]:
    """Add entries without changing any that exist, and return their names.

    An equal entry is reused, and a different one gets a number. The names are chosen under the lock, so that two
    imports at once cannot choose the same.
    """
    names = []

    def add(before: ConfigFile) -> ConfigFile:
        models = dict(before.models)
        for wanted, given in entries:
            values = convert_values(given)
            numbered = (f"{wanted}-{number}" if number > 1 else wanted for number in itertools.count(1))
            names.append(next(name for name in numbered if models.setdefault(name, values) == values))
        return replace(before, models=models)

    edit_file(path, add)
    return names


def convert_values(table: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that are set, as they would be read back from the file."""
    return {key: _convert_value(value) for key, value in drop_unset(table).items()}


@functools.lru_cache(maxsize=4)
def _load_version(path: Path, stamp: object) -> ConfigFile:
    """Parse the config once for each stamp, since a command looks up each of its entries in turn."""
    try:
        found = _parse_file(path)
    except InputError:
        ledger.note_files("config", [path], lambda *_: ledger.References())
        raise
    _note_uses(found)
    return found


def _note_uses(found: ConfigFile) -> None:
    """Record what the entries refer to. Of flags and variables, which may hold secrets, only what is on disk counts."""

    def describe(path: Path, _: str) -> ledger.References:
        entries = [found.defaults, *found.models.values()]
        text = repr((found.defaults, found.models))
        named = [name for e in entries for name in (e.get("model"), e.get("draft"), *e.get("lora", {}).values())]
        words = set(re.findall(r"[\w./-]+", repr([(e.get("args"), e.get("env")) for e in entries])))
        names = {*filter(None, named), *words.intersection(cache.list_repos())}
        releases = {str(entry["engine_version"]) for entry in entries if "engine_version" in entry}
        paths = ledger.list_link_targets(text, path.parent)
        return ledger.References(text="\n".join(sorted(names)), paths=paths, releases=tuple(sorted(releases)))

    ledger.note_files("config", [found.path], describe)


def _parse_file(path: Path) -> ConfigFile:
    text = disk.read_text(path)
    try:
        document = documents.parse_text(text, path)
    except InputError as error:
        fix = next((fix for mark, fix in _PASTED.items() if mark in text), error.fix)
        raise InputError(error.message, fix) from None
    return _check_document(document, path)


def _write_changes(before: ConfigFile, after: ConfigFile) -> None:
    from sparkserve.store import config_text  # tomlkit is slow to import

    path, names = before.path, {**before.models, **after.models}
    entries = {name: after.models.get(name) for name in names if before.models.get(name) != after.models.get(name)}
    data = path.read_bytes() if path.exists() else f"version = {VERSION}\n".encode()
    defaults = None if after.defaults == before.defaults else after.defaults
    presets = {name: each for name, each in after.presets.items() if name not in before.presets}
    text = config_text.edit_text(disk.decode(data, path), defaults, entries, msgspec.to_builtins(presets))
    if _read_back(text, path) != after:  # an edit that disturbs anything else must never reach the disk
        edited = ", ".join([*entries, *presets][:5]) or "[defaults]"
        message = f"The change to {edited} cannot be written to {path}, which was left as it is."
        raise InputError(message, "Give each model a [models.NAME] table there, and use only UTF-8 text.")
    disk.write(path, disk.encode_like(text, data))
    _note_uses(after)


def _convert_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, tuple) else str(value) if isinstance(value, Path) else value


def _read_back(text: str, path: Path) -> ConfigFile | None:
    import tomllib

    try:
        return _check_document(tomllib.loads(text.encode().decode()), path)
    except (tomllib.TOMLDecodeError, UnicodeError):
        return None


def _check_document(document: dict[str, Any], path: Path) -> ConfigFile:
    if re.fullmatch(r"[0-9]{1,9}", str(document.get("version"))):
        document["version"] = int(document["version"])
    formats.require_known(document, VERSION, path)
    for table in document.keys() & {"defaults", "serve"}:
        document[table] = _respell_keys(document[table], table, path)
    if isinstance(models := document.get("models"), dict):
        for name, entry in models.items():
            _require_one_name("models", name, entry, path)
            models[name] = _respell_keys(entry, f"models.{name}", path)
    if isinstance(presets := document.get("presets"), dict):
        for name, preset in presets.items():
            _require_one_name("presets", name, preset, path)
    if stray := next((key for key, value in document.items() if _is_stray(key, value)), None):
        message = f"{path}: unknown key {stray} at the top of the file."
        raise InputError(message, "Options go under [defaults], [models.NAME] or [serve].")
    documents.validate(document, build_schema(), path)
    found = ConfigFile(path, document.get("defaults", {}), document.get("models", {}), _read_serve(document, path))
    return replace(found, presets=config_presets.read_presets(presets or {}, found.find_entry, path))


def _read_serve(document: Mapping[str, Any], path: Path) -> ServeSettings:
    try:
        return msgspec.convert(document.get("serve", {}), ServeSettings)
    except msgspec.ValidationError as error:  # the schema lets through nan, and 8000.0 for a whole number
        raise InputError(f"{path}: [serve]: {error}.", "Write a whole number above zero.") from None


def _is_stray(key: str, value: Any) -> bool:
    return not key.startswith(("ver", "defaults", "models", "serve", "presets")) and not isinstance(value, dict)


def _respell_keys(table: Any, place: str, path: Path) -> Any:
    """Turn the dashes in a table's keys into underscores, so that keys may be spelled like options."""
    if not isinstance(table, dict):
        return table
    if twice := next((key for key in table if "-" in key and key.replace("-", "_") in table), None):
        raise InputError(f"{path}: {place} has both {twice} and {twice.replace('-', '_')}.", "Keep one of them.")
    return {key.replace("-", "_"): value for key, value in table.items()}


def _require_one_name(section: str, name: str, entry: Any, path: Path) -> None:
    """Refuse an unquoted name with a dot: TOML reads [models.qwen3.5] as a table inside a table."""
    whole = name
    while isinstance(entry, dict) and not _KIND_KEYS & entry.keys() and entry:
        part, entry = next(iter(entry.items()))
        whole += f".{part}"
    if whole != name and isinstance(entry, dict) and _KIND_KEYS & entry.keys():
        raise InputError(f"{path}: the name in {section}.{whole} has a dot.", f'Quote it: [{section}."{whole}"]')
