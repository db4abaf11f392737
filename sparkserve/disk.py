"""The user's folders, and reads and writes that never leave half a file."""

import codecs
import contextlib
import errno
import hashlib
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import msgspec
import platformdirs

from sparkserve.core.errors import InputError, explain_unreadable
from sparkserve.core.version import __version__

T = TypeVar("T")
_APP = "sparkserve"


def locate_config_folder() -> Path:
    return platformdirs.user_config_path(_APP)


def locate_cache_folder() -> Path:
    return platformdirs.user_cache_path(_APP)


def locate_state_folder() -> Path:
    return platformdirs.user_state_path(_APP)


def locate_data_folder() -> Path:
    return platformdirs.user_data_path(_APP)


def decode(data: bytes, name: object) -> str:
    """Decode text as editors save it: UTF-8 with or without a BOM, or UTF-16, and with any line ends."""
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name} is not UTF-8 text (line {line}).", "Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def encode_like(text: str, before: bytes) -> bytes:
    """Encode text with the BOM and the line ends that the file had before."""
    data = text.replace("\n", "\r\n" if b"\r\n" in before else "\n").encode()
    return codecs.BOM_UTF8 + data if before.startswith(codecs.BOM_UTF8) else data


def read_text(path: Path, limit: int = 2**26) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise explain_unreadable(path, error) from None
    if len(data) > limit:
        raise InputError(f"{path} is larger than {limit >> 20} MiB.", "Check that it is the right file.")
    return decode(data, path)


def write(path: Path, data: str | bytes, mode: int | None = None, like: Path | None = None) -> None:
    """Replace a file in one step, through any link to it, keeping its owner and, unless one is given, its mode.

    A new file takes the owner of `like`, as a backup should. A file that is read-only is refused, even for root.
    """
    path, content = path.resolve(), data.encode() if isinstance(data, str) else data
    path.parent.mkdir(parents=True, exist_ok=True)
    before = path.stat() if path.exists() else None
    if before:
        require_writable(path)
        mode = stat.S_IMODE(before.st_mode) if mode is None else mode
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with partial.open("xb") as file:
            owner = before or (like.stat() if like else None)
            if owner and not _give_to_owner(file.fileno(), owner) and before:
                path.write_bytes(content)  # only root may give a file away, so another user's is written in place
                return
            if mode is not None:
                os.fchmod(file.fileno(), mode)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def require_writable(path: Path) -> None:
    """Raise PermissionError if a file is read-only.

    Replacing a file needs only the right to write to its folder, which would pass over its own protection.
    """
    if not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise PermissionError(errno.EACCES, "This file is read-only, so it was left as it is", str(path))


def _give_to_owner(descriptor: int, owner: os.stat_result) -> bool:
    """Give an open file another file's owner and group. Return False if that is not allowed."""
    now = os.fstat(descriptor)
    try:
        if (now.st_uid, now.st_gid) != (owner.st_uid, owner.st_gid):
            os.fchown(descriptor, owner.st_uid, owner.st_gid)
    except OSError:
        return False
    return True


@contextlib.contextmanager
def hold_lock(name: object, on_wait: Callable[[], None] = lambda: None) -> Iterator[bool]:
    """Hold a named lock against this user's other sparkserve processes. Yield whether we had to wait for it."""
    import filelock

    folder = locate_state_folder() / "locks"
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / digest_key(name))
    waited = False
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        waited = True
        on_wait()
        lock.acquire()
    try:
        yield waited
    finally:
        lock.release()


def digest_key(key: object) -> str:
    """Return a short hash of a key, to use as a file's name."""
    return hashlib.sha256(ascii(key).encode()).hexdigest()[:32]


def cache_result(kind: str, key: object, result_type: type[T], compute: Callable[[], T]) -> T:
    """Return the result cached on disk for a key, or compute and cache it.

    A cache that is damaged or cannot be written only costs time.
    """
    path = locate_cache_folder() / kind / f"{digest_key((__version__, key))}.json"
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=result_type)
    result = compute()
    with contextlib.suppress(OSError):
        write(path, msgspec.json.encode(result))
    return result
