"""The command that started each server. It outlives the server, so that one that has died can be started again."""

import contextlib
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from sparkserve import disk
from sparkserve.store import formats, servers
from sparkserve.store.servers import ServerRecord

VERSION = 1


class Origin(Struct, frozen=True, kw_only=True):
    folder: str  # where the command ran
    config: str | None  # the file that it was told to use; otherwise the nearest to its folder counts
    models: tuple[str, ...]  # as they were typed
    values: dict[str, Any]  # the options that were typed
    withheld: tuple[str, ...] = ()  # typed options that hold a secret, which is never stored
    variables: dict[str, str] = {}  # those of the shell that choose its GPUs
    is_managed: bool = False  # another program, such as systemd, ran the command and waits for it
    timeout: float | None = None
    verify: bool = True
    force: bool = False
    queue_limit: int | None = None  # as typed for a gateway, as are the next two
    hang_seconds: float | None = None
    drain_seconds: float | None = None


class _Document(Struct):
    server: ServerRecord
    origin: Origin
    version: int = VERSION


def save(server: ServerRecord, origin: Origin) -> None:
    with contextlib.suppress(OSError, UnicodeError):  # a server that works matters more than the notes of it
        formats.write_state(_locate(server.name), _Document(server, origin))


def load_last(name: str) -> tuple[ServerRecord, Origin] | None:
    """Return the record and origin of the last server that a command started under this name, running or not."""
    with contextlib.suppress(OSError, msgspec.DecodeError):
        found = msgspec.json.decode(_locate(name).read_bytes(), type=_Document)
        return (found.server, found.origin) if found.version <= VERSION else None
    return None


def find(server: ServerRecord) -> Origin | None:
    """Return a server's origin. A server of the Python API, of `bench` or of an earlier release has none."""
    last = load_last(server.name)
    return last[1] if last and last[0].started == server.started else None


def _locate(name: str) -> Path:
    return disk.locate_state_folder() / "origins" / f"{servers.locate_log(name).stem}.json"
