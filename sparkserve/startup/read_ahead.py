"""Reads the weights into the page cache while the engine imports its libraries, when the disk would be idle."""

import contextlib
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sparkserve.core.plan import Plan
from sparkserve.core.units import GIB, MIB
from sparkserve.runtime.keeper import memory_guard

_THREADS = 4  # one alone does not keep an NVMe or network disk busy
_BLOCK_BYTES = 8 * MIB
_PIECE_BYTES = 256 * MIB
_ENGINE_BYTES = 8 * GIB  # for the engine's own processes and libraries


@contextlib.contextmanager
def read_ahead(plan: Plan) -> Iterator[None]:
    """Read the weights in the background until the block ends."""
    is_over, pool = threading.Event(), ThreadPoolExecutor(_THREADS, "read-ahead")
    try:
        for path, start in list_pieces(plan, memory_guard.measure_memory()[0]):
            pool.submit(_read_piece, path, start, is_over)
        yield
    finally:
        is_over.set()
        pool.shutdown(wait=False, cancel_futures=True)


def list_pieces(plan: Plan, available_bytes: int) -> list[tuple[Path, int]]:
    """List the pieces of the weights in the order in which they load, up to what the page cache can keep."""
    # On unified memory CUDA counts the page cache as used, so filling it can shrink the KV pool or stop the start.
    if plan.facts.machine.unified or plan.settings.load_format == "dummy":
        return []
    room = available_bytes - _ENGINE_BYTES - (0 if plan.facts.machine.gpus else plan.memory.used_bytes)
    room -= int((plan.settings.offload_gib or 0) * GIB)
    pieces = []
    for snapshot in plan.snapshots:
        for name, file in sorted(snapshot.files.items()):
            if name.endswith(".safetensors"):
                pieces += [(snapshot.folder / name, start) for start in range(0, min(file.size, room), _PIECE_BYTES)]
                room -= file.size
    return pieces


def _read_piece(path: Path, start: int, is_over: threading.Event) -> None:
    """Read one piece of a file. A fault is left for the engine to meet and report."""
    # The kernel reads and discards. Buffers of our own would stay in a gateway's memory after every start.
    with contextlib.suppress(OSError), path.open("rb") as file, Path(os.devnull).open("wb") as nowhere:
        for offset in range(start, start + _PIECE_BYTES, _BLOCK_BYTES):
            if is_over.is_set() or not os.sendfile(nowhere.fileno(), file.fileno(), offset, _BLOCK_BYTES):
                return
