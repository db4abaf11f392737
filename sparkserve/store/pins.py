"""The commits and releases that models and engines stay at: in sparkserve.lock, or remembered from a first start."""

import functools
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path

import msgspec
from msgspec import Struct

from sparkserve import disk
from sparkserve.catalog import documents
from sparkserve.checkpoint import adapter, files, gguf_names
from sparkserve.checkpoint.reference import Repo, is_commit, split_name
from sparkserve.core.checkpoint import File
from sparkserve.core.errors import InputError
from sparkserve.store import formats, ledger

VERSION = 3
_VERSION_WITHOUT_GGUF = 2  # a file that pins no GGUF build is the same as it was then
_RELEASE = re.compile(r"[a-z]?[0-9][\w.!-]*", re.ASCII)


class Pin(Struct, frozen=True):
    commit: str
    files: dict[str, File]
    from_cache: bool = False  # the Hub was out of reach, so the list has only the files that were on disk
    draft: str = ""  # the repo of the trained draft that sparkserve chose when it pinned this model
    quant: str = ""  # of a GGUF build, as it was named or chosen


class EnginePin(Struct, frozen=True, forbid_unknown_fields=True):
    release: str  # without a build's label, such as +cpu
    previous: str | None = None  # where `engine upgrade --undo` goes
    on_request: bool = False  # it came after the others, and only a model that names it gets it
    path: str | None = None  # where it was found; never in a lock, which other machines share


class _Document(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    pins: dict[str, Pin] = {}
    engines: dict[str, EnginePin] = {}


def locate_remembered() -> Path:
    return disk.locate_state_folder() / "pins.toml"


def locate_remembered_engines() -> Path:
    return disk.locate_state_folder() / "engines.toml"


def make_key(repo: Repo) -> str:
    return repo.name if repo.revision == "main" else str(repo)


def find(repo: Repo, lock: Path) -> Pin | None:
    """Return a repo's pin from the lock, or else the remembered one.

    A commit, or its first digits, finds any pin that is at that commit.
    """
    for path in (lock, locate_remembered()):
        pins = load(path)
        same = (pin for key, pin in pins.items() if repo.is_at(pin.commit) and _is_named(repo, key, pin))
        if pin := pins.get(make_key(repo)) or next(same, None):
            return pin
    return None


def find_quant(repo: Repo, lock: Path) -> str | None:
    """Return the quant that a name was pinned with, at this revision or else at its default one."""
    pin = find(repo, lock) or find(repo.at(None), lock)
    return pin.quant or None if pin else None


def _is_named(repo: Repo, key: str, pin: Pin) -> bool:
    held = split_name(key)
    return held.id == repo.id and repo.quant in (held.quant, pin.quant)


def list_movable(path: Path) -> list[str]:
    """Return the pinned names that do not themselves name a commit."""
    return [name for name, pin in load(path).items() if not split_name(name).is_at(pin.commit)]


def load(path: Path) -> dict[str, Pin]:
    return _load_document(path).pins


def load_engines(path: Path) -> dict[str, EnginePin]:
    return _load_document(path).engines


def load_last_seen(lock: Path) -> tuple[dict[str, Pin], dict[str, EnginePin]]:
    """Return a lock's models and engines: if it is missing, as they were when it was last read."""
    if os.path.lexists(lock):
        return load(lock), load_engines(lock)
    document = _parse_document(ledger.read_references("lock", lock).text or "", lock)
    return document.pins, document.engines


def save(path: Path, changes: dict[str, Pin], *, move: bool) -> dict[str, Pin]:
    """Write pins to a file, and return all its pins. A pin at another commit is replaced only with `move`."""
    with disk.hold_lock(path.resolve()):
        before = load(path)
        taken = {name: pin for name, pin in changes.items() if move or before.get(name, pin).commit == pin.commit}
        _write_changes(path, before | taken, load_engines(path))
        return before | taken


def save_engines(path: Path, changes: Mapping[str, EnginePin], *, move: bool) -> None:
    """Write engines' pins to a file. An existing pin is replaced only with `move`."""
    with disk.hold_lock(path.resolve()):
        before = load_engines(path)
        _write_changes(path, load(path), {**before, **changes} if move else {**changes, **before})


def remove(path: Path, *, models: Collection[str] = (), engines: Collection[str] = ()) -> None:
    with disk.hold_lock(path.resolve()):
        kept = {name: pin for name, pin in load(path).items() if name not in models}
        _write_changes(path, kept, {name: pin for name, pin in load_engines(path).items() if name not in engines})


def _load_document(path: Path) -> _Document:
    return _load_version(path, documents.stamp_file(path)) if os.path.lexists(path) else _Document(VERSION)


@functools.lru_cache(maxsize=8)
def _load_version(path: Path, stamp: object) -> _Document:
    """Parse the lock once for each stamp, since a command looks up each of its models in turn."""
    _note_lock(path)
    return _parse_document(None, path)


def _parse_document(copy: str | None, path: Path) -> _Document:
    """Parse the file, or a copy of its text."""
    fix = "Restore it from version control, or delete it and pin again. It was left as it is."
    try:
        parsed = documents.parse(path) if copy is None else documents.parse_text(copy, path)
    except InputError as error:
        raise InputError(error.message, fix, code="bad-lock") from None
    formats.require_known(parsed, VERSION, path)
    try:
        document = msgspec.convert(parsed, _Document)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is damaged: {error}.", fix, code="bad-lock") from None
    if unsound := next((name for name, pin in document.pins.items() if not _is_sound(pin)), None):
        raise InputError(f"{path} is damaged: {unsound} has a bad commit or list of files.", fix, code="bad-lock")
    for name, pin in document.engines.items():
        if not all(_RELEASE.fullmatch(release) for release in (pin.release, pin.previous or pin.release)):
            raise InputError(f"{path} is damaged: the engine {name} has a bad release.", fix, code="bad-lock")
    return document


def _is_sound(pin: Pin) -> bool:
    inside = all(files.is_inside(name) and file.size >= 0 for name, file in pin.files.items())
    if pin.quant:
        has_model = any(map(gguf_names.is_part, pin.files)) and gguf_names.spell_tag(pin.quant) == pin.quant
    else:
        has_model = files.has_config(pin.files) or adapter.is_adapter(pin.files)
    return is_commit(pin.commit) and has_model and inside


def _write_changes(path: Path, pins: dict[str, Pin], engines: dict[str, EnginePin]) -> None:
    if (pins, engines) != (load(path), load_engines(path)):
        disk.write(path, _render_lock(pins, engines))
        _note_lock(path)


def _note_lock(path: Path) -> None:
    if path.suffix == ".lock":
        ledger.note_files("lock", [path], lambda _, text: ledger.References(text=text))


def _render_lock(pins: dict[str, Pin], engines: dict[str, EnginePin]) -> str:
    """Return the lock's text: sorted, with a line for each file, so that a moved pin reads well in a diff."""
    import tomlkit

    def quoted(text: str) -> str:
        return tomlkit.string(text).as_string()

    version = VERSION if any(pin.quant for pin in pins.values()) else _VERSION_WITHOUT_GGUF
    lines = ["# Written by sparkserve. To move a pin, run: sparkserve pin --update", f"version = {version}"]
    for name, engine in sorted(engines.items()):
        keys = {key: value for key, value in msgspec.structs.asdict(engine).items() if value}
        lines += ["", tomlkit.dumps({"engines": {name: keys}}).rstrip()]
    for name, pin in sorted(pins.items()):
        lines += ["", f"[pins.{quoted(name)}]", f'commit = "{pin.commit}"']
        if pin.quant:
            lines.append(f"quant = {quoted(pin.quant)}")
        if pin.from_cache:
            lines.append("from_cache = true")
        if pin.draft:
            lines.append(f"draft = {quoted(pin.draft)}")
        for path, file in sorted(pin.files.items()):
            digest = f", hash = {quoted(file.hash)}" if file.hash else ""
            lines.append(f"files.{quoted(path)} = {{ size = {file.size}{digest} }}")
    return "\n".join(lines) + "\n"
