"""Streams a server's log, for `logs`."""

import os
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from sparkserve.core.errors import InputError
from sparkserve.store import servers

_PIECE_BYTES = 2**16
_POLL_SECONDS = 0.2


def stream_log(path: Path, follow: Path | None = None, tail: int | None = None) -> Iterator[bytes]:
    """Yield a log's bytes.

    With `follow`, which is the log of a server's first node, it goes on until that server ends. With `tail`, it begins
    that many lines from the end.
    """
    while True:
        with path.open("rb") as log:
            if tail is not None:
                yield b"".join(deque(log, tail))
                tail = None
            while True:
                alive = follow and any(server.log == follow for server in servers.list_running())
                # The file is replaced when it is full, and when a retry begins.
                replaced = follow and path.exists() and not os.path.samestat(path.stat(), os.fstat(log.fileno()))
                while piece := log.read(_PIECE_BYTES):
                    yield piece
                if replaced:
                    break
                if not alive:
                    return
                time.sleep(_POLL_SECONDS)


def find_node_log(first: Path, host: str) -> Path:
    if any(server.log == first and server.hosts[:1] == (host,) for server in servers.list_running()):
        return first
    if not (path := servers.locate_node_log(first, host)).exists():
        fix = "Name it as in --hosts. For this machine's own log, leave out --node."
        raise InputError(f"{first.stem} has no log of a node called {host}.", fix, code="no-such-node")
    return path
