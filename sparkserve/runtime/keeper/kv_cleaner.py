"""Holds an engine's KV on disk to its size, and clears up once its input closes, which the keeper's death does too.

It runs as a script on the standard library alone, in a process of its own so that it never holds up the memory guard.

    kv_cleaner.py SHARED_MEMORY_PATTERN [RECORD MOST_BYTES]
"""

import contextlib
import ctypes
import os
import select
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

UNSYNCED = "unsynced"  # a file with the id of the boot in which blocks were written, until they are safely on disk
_LOOK_SECONDS = 0.1
_COUNTING_SHARE = 0.005  # of the time, at most, while the disk does not seem to fill
_TRIM_TO = 0.9
_DELETERS = 16  # as many as the engine has writers
_LEAST_FREE_BYTES = 2**30


def trim_folder(folder: Path, most_bytes: int) -> int:
    """Delete the oldest blocks if there are too many, or the disk is nearly full.

    Return the bytes left to fill, or -1 after a deletion, during which the engine may have written as much again.
    """
    blocks, used = [], 0
    for parent, folders, files in os.walk(folder):
        for name in (*folders, *files):
            with contextlib.suppress(OSError):  # the engine renames each file once it is written
                found = (path := Path(parent, name)).lstat()
                used += found.st_blocks * 512
                if name.endswith((".bin", ".tmp")):
                    blocks.append((max(found.st_atime, found.st_mtime), found.st_blocks * 512, path))
    most_bytes = min(most_bytes, used + shutil.disk_usage(folder).free - _LEAST_FREE_BYTES)
    if used <= most_bytes:
        return most_bytes - used
    doomed = []
    for _, count, path in sorted(blocks):
        if used > _TRIM_TO * most_bytes:
            doomed.append(path)
            used -= count
    with ThreadPoolExecutor(_DELETERS) as pool:
        pool.map(_delete_block, doomed)
    return -1 if doomed else 0


def _delete_block(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
        os.removedirs(path.parent)  # only empty ones, and the record is in the topmost


def remove_shared_memory(pattern: str) -> None:
    for path in Path(pattern).parent.glob(Path(pattern).name):
        with contextlib.suppress(OSError):
            path.unlink()


def _hold_to_size(folder: Path, most_bytes: int) -> None:
    """Trim the folder until the input closes. Counting is slow, so it waits until the disk has filled by enough."""
    room, free, recount = 0, 0, 0.0
    while not select.select([sys.stdin], [], [], _LOOK_SECONDS)[0]:
        with contextlib.suppress(OSError):
            earlier, free = free, shutil.disk_usage(folder).free
            room -= max(earlier - free, 0)
            if (began := time.monotonic()) > recount or room < 0:
                room = trim_folder(folder, most_bytes)
                recount = began + min(max((time.monotonic() - began) / _COUNTING_SHARE, 1), 60)


def _close_folder(record: Path, most_bytes: int) -> None:
    folder = record.parent
    if not record.exists():  # it was erased while the engine ran
        shutil.rmtree(folder)
        return
    trim_folder(folder, most_bytes)
    if ctypes.CDLL(None).syncfs(os.open(folder, os.O_RDONLY)) == 0:
        (folder / UNSYNCED).unlink()


def main(shared_memory: str, record: str = "", most_bytes: str = "") -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    if record:
        _hold_to_size(Path(record).parent, int(most_bytes))
    sys.stdin.read()
    remove_shared_memory(shared_memory)
    if record:
        with contextlib.suppress(OSError):
            _close_folder(Path(record), int(most_bytes))


if __name__ == "__main__":
    main(*sys.argv[1:])
