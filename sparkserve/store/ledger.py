"""What sparkserve has put on this machine and what it has seen there, which `rm` and `prune` go by.

Each record is a small file of its own, so that two commands at once cannot lose each other's.
"""

import contextlib
import os
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import ClassVar, Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from sparkserve import disk
from sparkserve.checkpoint import cache, links
from sparkserve.core.checkpoint import File, Snapshot
from sparkserve.core.errors import InputError
from sparkserve.core.project import locate_lock
from sparkserve.store import formats

_VERSION = 1
_LONGEST_TEXT = 2**23
FileKind = Literal["config", "lock", "emitted"]


class Record(Struct, frozen=True):
    FOLDER: ClassVar[str]
    key: str = ""  # a path, unless the kind of record says otherwise; empty if the record is missing or damaged
    version: int = _VERSION


class References(Record, frozen=True):
    """What a config, a lock or an emitted file referred to when it was last read, in case it goes missing."""

    text: str | None = None  # a lock's text, or else the repos or commits that it named; None if they are not known
    paths: tuple[str, ...] = ()  # the snapshots and engines that its paths led to
    releases: tuple[str, ...] = ()  # of engines
    stamp: str = ""  # changes with the file, and stays when the file is renamed


class Download(Record, frozen=True):
    """The files that sparkserve downloaded into a snapshot's folder in the Hugging Face cache."""

    FOLDER = "download"
    files: dict[str, File] = {}  # those that sparkserve put there
    found: tuple[str, ...] = ()  # those that were there before
    # The time on each link, which tells it from one that another tool made later. None while it is being fetched.
    linked: dict[str, int | None] = {}


class Use(Record, frozen=True):
    """When the model in a folder was last started."""

    FOLDER = "use"
    started: dict[str, float] = {}  # the latest time, by the server's name


class PinUsers(Record, frozen=True):
    """The projects that have used a remembered pin. The key is the pin's name."""

    FOLDER = "askers"
    locks: tuple[str, ...] = ()  # each project's lock, which need not exist


class CompileCache(Record, frozen=True):
    FOLDER = "compilecache"
    engine: str = ""
    engine_version: str = ""
    executables: tuple[str, ...] = ()
    models: tuple[str, ...] = ()  # their folders
    label: str = ""


R = TypeVar("R", bound=Record)


def list_link_targets(text: str, base: Path) -> tuple[str, ...]:
    """Return the snapshots and engines that the paths in a text lead to, for a `References` record."""
    found = (re.match(r".*/(snapshots|engines)/[^/]+", str(path)) for path in links.follow_text(text, [base]))
    return tuple(sorted({match[0] for match in found if match}))


def _describe_text(path: Path, text: str) -> References:
    commits = re.findall(r"(?<=/snapshots/)[0-9a-f]{40}", text)
    return References(text=" ".join(sorted(set(commits))), paths=list_link_targets(text, path.parent))


def note_files(
    kind: FileKind, paths: Iterable[Path], describe: Callable[[Path, str], References] = _describe_text
) -> None:
    """Record files that may name a snapshot or an engine. A state folder that cannot be written stops no command."""
    for path in paths:
        file = path.resolve() if kind == "emitted" else path.absolute()
        with contextlib.suppress(OSError, UnicodeError):
            if file.is_file():
                _note_file(kind, file, describe)


def _note_file(kind: FileKind, path: Path, describe: Callable[[Path, str], References]) -> None:
    text, status, before = read_start(path), path.stat(), read_references(kind, path)
    stamp = disk.digest_key((status.st_ino, status.st_mtime_ns, text))
    if before.stamp == stamp:
        return
    record = replace(describe(path, text), key=str(path), stamp=stamp)
    formats.write_state(_locate_folder(kind) / _name_file(record.key), record)
    with contextlib.suppress(InputError):
        for other in () if before.key else list_references(kind):
            if other.stamp == stamp and not os.path.lexists(other.key):  # this is that file, renamed
                forget_file(kind, other.key)
                if kind != "emitted":
                    move_pin_user(locate_lock(Path(other.key)), locate_lock(path))


def read_start(path: Path) -> str:
    """Return as much of a file's text as is searched for models and engines."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(_LONGEST_TEXT)


def read_references(kind: FileKind, path: Path) -> References:
    return formats.read_state(_locate_folder(kind) / _name_file(str(path)), References, _VERSION)


def list_references(kind: FileKind) -> list[References]:
    """Return the records, also of files that are gone. A damaged one is an error, since its file may be in use."""
    found = []
    for path in sorted(_locate_folder(kind).glob("*.json")):
        if not (record := formats.read_state(path, References, _VERSION)).key:
            fix = "Delete it. Then run `sparkserve list` in each project's folder, and emit your files again."
            raise InputError(f"{path} is damaged, so sparkserve cannot tell what is in use.", fix, code="bad-ledger")
        found.append(record)
    return sorted(found, key=lambda record: record.key)


def list_files(kind: FileKind) -> list[Path]:
    return [Path(record.key) for record in list_references(kind)]


def forget_file(kind: FileKind, key: str) -> None:
    (_locate_folder(kind) / _name_file(key)).unlink(missing_ok=True)


def list_emitted_with(text: str) -> Iterator[Path]:
    """Yield the emitted files that still hold this text, skipping those that cannot be read."""
    with contextlib.suppress(InputError):
        for path in list_files("emitted"):
            with contextlib.suppress(InputError):  # it has been removed since
                yield from [path] if text in disk.read_text(path) else []


@contextlib.contextmanager
def record_download(snapshot: Snapshot, names: Collection[str]) -> Iterator[None]:
    """Claim the files that are fetched within the block. The record comes first, since a download may be killed."""
    key, present = str(snapshot.folder.resolve()), cache.list_entries(snapshot.folder)
    before = read(Download, key)
    if not (before.key and present):
        before = Download(key, found=tuple(present))
    claimed = {name: snapshot.files[name] for name in names if name not in before.found}
    record = replace(before, files=before.files | claimed, linked=before.linked | dict.fromkeys(claimed))
    with contextlib.suppress(OSError, UnicodeError):
        write(record)
    try:
        yield
    finally:
        times = {name: cache.read_link_time(snapshot.folder / name) for name in claimed}
        with contextlib.suppress(OSError, UnicodeError):
            write(replace(record, linked=record.linked | times))


def note_use(folder: Path, name: str) -> None:
    key = str(folder.resolve())
    write(Use(key, started=read(Use, key).started | {name: time.time()}))


def move_pin_user(old: Path, new: Path | None) -> None:
    """Record that a project's lock has moved to `new`, or with None that the project is gone."""
    for record in read_all(PinUsers):
        if str(old) in record.locks:
            locks = {*record.locks, str(new or old)} - {str(old)}
            with contextlib.suppress(OSError):
                write(replace(record, locks=tuple(sorted(locks))))


def note_pin_user(pin_name: str, lock: Path) -> None:
    with contextlib.suppress(OSError, UnicodeError):
        if str(lock) not in (before := read(PinUsers, pin_name)).locks:
            write(replace(before, key=pin_name, locks=(*before.locks, str(lock))))


def read(kind: type[R], key: str) -> R:
    return formats.read_state(_locate_record(kind, key), kind, _VERSION)


def read_all(kind: type[R]) -> list[R]:
    """Return the records of a kind, without the damaged ones. What those were about is never deleted."""
    records = (formats.read_state(path, kind, _VERSION) for path in _locate_records(kind).glob("*.json"))
    return sorted((record for record in records if record.key), key=lambda record: record.key)


def write(record: Record) -> None:
    formats.write_state(_locate_record(type(record), record.key), record)


def forget(kind: type[Record], key: str) -> None:
    _locate_record(kind, key).unlink(missing_ok=True)


def _locate_record(kind: type[Record], key: str) -> Path:
    return _locate_records(kind) / _name_file(key)


def _locate_records(kind: type[Record]) -> Path:
    return _locate_folder(kind.FOLDER)


def _locate_folder(kind: str) -> Path:
    return disk.locate_state_folder() / "ledger" / kind


def _name_file(key: str) -> str:
    return f"{disk.digest_key(key)}.json"
