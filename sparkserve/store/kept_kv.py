"""The folders in which servers keep KV. It derives from prompts, so only the user can open them.

Each server has one, with a record of whose it is, and in it a folder for each digest of what its KV depends on.
"""

import contextlib
import mmap
import os
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from sparkserve import disk
from sparkserve.core.units import MIB
from sparkserve.store import formats

_VERSION = 1
_RECORD = "owner.json"
_PIECES, _PIECE_BYTES = 16, 16 * MIB


@dataclass(frozen=True)
class KvOwner:
    """The server that a folder is for. All is empty where the record is lost."""

    name: str = ""
    config: str = ""  # the project's sparkserve.toml, which need not exist
    repo: str | None = None
    commit: str | None = None
    version: int = _VERSION


def open_folder(owner: KvOwner) -> Path:
    """Return a server's folder, made if need be."""
    folder = _make_top() / disk.digest_key((owner.config, owner.name))
    folder.mkdir(0o700, exist_ok=True)
    formats.read_state(folder / _RECORD, KvOwner, _VERSION)  # it raises for a later release's
    formats.write_state(folder / _RECORD, owner)
    return folder


def locate_record(folder: Path) -> Path:
    return folder / _RECORD


def list_owners() -> dict[Path, KvOwner]:
    """Return the owner of each folder."""
    folders = (path for path in sorted(_locate_top().resolve().glob("*")) if path.is_dir() and not path.is_symlink())
    return {folder: formats.read_state(folder / _RECORD, KvOwner, _VERSION) for folder in folders}


def erase_folder(folder: Path) -> None:
    """Erase a folder. Should its engine still be writing, the rest goes when that ends, for want of the record."""
    locate_record(folder).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)


def measure_read_rate() -> float | None:
    """Return the bytes a second that the folders' disk reads, measured once. None if the page cache is in the way."""
    with contextlib.suppress(OSError):
        top = _make_top()
        return disk.cache_result("disk-rates", (top.resolve(), top.stat().st_dev), float, lambda: _time_reads(top))
    return None


def _time_reads(folder: Path) -> float:
    """Write a file, and time reading it as the engine does: directly, and on many threads."""
    with tempfile.TemporaryFile(dir=folder) as file, mmap.mmap(-1, _PIECES * _PIECE_BYTES) as buffer:
        descriptor = os.open(f"/proc/self/fd/{file.fileno()}", os.O_RDWR | os.O_DIRECT)
        try:
            buffer.write(os.urandom(_PIECE_BYTES) * _PIECES)
            os.write(descriptor, buffer)
            os.fsync(descriptor)

            def read_piece(start: int) -> int:
                with memoryview(buffer)[start : start + _PIECE_BYTES] as piece:
                    return os.preadv(descriptor, [piece], start)

            began = time.perf_counter()
            with ThreadPoolExecutor(_PIECES) as pool:
                return sum(pool.map(read_piece, range(0, len(buffer), _PIECE_BYTES))) / (time.perf_counter() - began)
        finally:
            os.close(descriptor)


def _make_top() -> Path:
    top = _locate_top()
    top.mkdir(0o700, parents=True, exist_ok=True)
    top.chmod(0o700)
    return top


def _locate_top() -> Path:
    return disk.locate_cache_folder() / "kv"
