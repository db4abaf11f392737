"""Writes emitted text to disk. What the user had there is never lost."""

import contextlib
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from sparkserve import disk
from sparkserve.core import secrets
from sparkserve.core.errors import InputError

_LARGEST_OLD = 2**23


@dataclass(frozen=True)
class Written:
    path: Path
    text: str
    backup: Path | None = None


def write_files(files: Mapping[str, str], place: str) -> list[Written]:
    """Write the files to `place`, with a backup of each that changes.

    `place` is a folder if it exists as one, ends in a slash, or must hold several files.
    """
    path = _locate_place(place)
    if len(files) == 1 and not path.is_dir() and not place.endswith("/"):
        return [_replace_file(path, text, text.encode()) for text in files.values()]
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file, and the output needs a folder.", "Give -o a folder.")
    return [_replace_file(path / name, text, text.encode()) for name, text in files.items()]


def merge_file(ours: str, place: str) -> Written:
    """Merge our llama-swap config into the user's file at `place`, with a backup if it changes."""
    from sparkserve.emit.llama_swap_merge import merge_config

    path = _locate_place(place)
    with disk.hold_lock(path.resolve()):
        if not path.exists():
            return _replace_file(path, ours, ours.encode())
        before = _read_old(path)
        text = merge_config(disk.decode(before, path), ours, path)
        # The text may be printed, and the user's part of it may hold keys.
        return _replace_file(path, secrets.redact_document(text), disk.encode_like(text, before), before)


def remove_file(path: Path) -> Path:
    """Remove a file, and return the path of its backup."""
    backup = _back_up_file(path, _read_old(path), path.stat().st_mode & 0o777)
    path.unlink()
    return backup


def _locate_place(place: str) -> Path:
    """Return the output's path with ~ expanded."""
    try:
        path = Path(place).expanduser()
    except RuntimeError:
        message = f"There is no user {place[1:].partition('/')[0]}, whose home {place} would be in."
        raise InputError(message, "Give the full path.") from None
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        path.stat()  # a loop of links fails here with a plain cause, where resolve() would not
    return path


def _read_old(path: Path) -> bytes:
    """Return the bytes of a file that is about to be replaced. Raise if it cannot be a config."""
    if not path.is_file():
        raise InputError(f"{path} is not an ordinary file.", "Give another path, or leave it out to print the output.")
    if path.stat().st_size > _LARGEST_OLD:
        message = f"{path} is larger than {_LARGEST_OLD >> 20} MiB, so it is no config, and was left as it is."
        raise InputError(message, "Give another path.")
    return path.read_bytes()


def _replace_file(path: Path, text: str, data: bytes, before: bytes = b"") -> Written:
    if not path.exists():
        disk.write(path, data, 0o755 if text.startswith("#!") else None)
        return Written(path, text)
    before, mode = before or _read_old(path), path.stat().st_mode & 0o777
    if before == data:  # an untouched file does not make llama-swap reload
        return Written(path, text)
    disk.require_writable(path)
    backup = _back_up_file(path, before, mode) if before else None
    disk.write(path, data, mode | 0o100 if text.startswith("#!") else mode)
    return Written(path, text, backup)


def _back_up_file(path: Path, data: bytes, mode: int) -> Path:
    """Save `data` as NAME.bak, NAME.bak.1 and so on, and return the path. A backup with these bytes is reused."""
    suffixes = (f".bak.{number}" if number else ".bak" for number in itertools.count())
    names = (path.with_name(path.name + suffix) for suffix in suffixes)
    backup = next(name for name in names if not name.exists() or (name.is_file() and name.read_bytes() == data))
    if not backup.exists():
        disk.write(backup, data, mode, like=path)
    return backup
