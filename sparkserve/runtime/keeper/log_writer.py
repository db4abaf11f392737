"""Writes an engine's output to its log, without secrets and within a size. The keeper runs it."""

import contextlib
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from sparkserve.core.command import HIDDEN

LARGEST_BYTES = 32 * 2**20
_SHORTEST_SECRET = 4  # a shorter one would turn up all over the log, so it is masked only in quotes


def begin_log(path: Path) -> int:
    """Open an empty, private log. The one before it is kept as `.1`."""
    with contextlib.suppress(FileNotFoundError):
        path.replace(f"{path}.1")
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)


def read_tail(path: Path, count: int) -> bytes:
    """Return the last `count` bytes of a log, or none if it cannot be read."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - count, 0))
        return file.read()
    return b""


class Mask:
    """Hides secrets in a stream, wherever its pieces happen to end."""

    def __init__(self, secrets: Iterable[str]) -> None:
        spellings = set()
        for secret in filter(None, secrets):
            quoted = {repr(secret), json.dumps(secret)}
            spellings |= {secret, *(each[1:-1] for each in quoted)} if len(secret) >= _SHORTEST_SECRET else quoted
        self._secrets = sorted(map(os.fsencode, spellings), key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, self._secrets)) or b"(?!)")
        self._held = b""

    def feed(self, piece: bytes) -> bytes:
        """Take a piece of the stream, and return the masked bytes that are safe to write.

        An empty piece ends the stream.
        """
        text = self._pattern.sub(HIDDEN.encode(), self._held + piece) if self._secrets else piece
        starts = (n for secret in self._secrets for n in range(1, len(secret)) if text.endswith(secret[:n]))
        cut = len(text) - (max(starts, default=0) if piece else 0)
        self._held = text[cut:]
        return text[:cut]


class LogWriter:
    def __init__(self, path: Path, descriptor: int, largest: int = LARGEST_BYTES) -> None:
        self._path, self._descriptor, self._largest = path, descriptor, largest
        self._written = 0
        self._in_line = False

    def copy(self, source: int, mask: Mask) -> None:
        while piece := os.read(source, 2**16):
            self._write(mask.feed(piece))
        self._write(mask.feed(b""))

    def say(self, line: str) -> None:
        """Write a line of the keeper's own to the log."""
        start = "\n" if self._in_line else ""
        self._write(f"{start}sparkserve: {line}\n".encode(errors="replace"))

    def _write(self, text: bytes) -> None:
        with contextlib.suppress(OSError):  # a full disk must not stop the engine
            if self._written + len(text) > self._largest:
                fresh = begin_log(self._path)
                os.dup2(fresh, self._descriptor)
                os.close(fresh)
                self._written = 0
            self._written += os.write(self._descriptor, text)
            self._in_line = not text.endswith(b"\n") if text else self._in_line
