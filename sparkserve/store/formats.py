"""Reads what was stored, and keeps this release away from files that a later one wrote."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import msgspec

from sparkserve import disk
from sparkserve.core.errors import InputError
from sparkserve.core.version import __version__

T = TypeVar("T")


def require_known(document: Mapping[str, object], newest: int, path: Path) -> None:
    version = document.get("version")
    if isinstance(version, int) and version > newest:
        raise InputError(
            f"{path} has format version {version}, and sparkserve {__version__} reads up to version {newest}.",
            "Upgrade sparkserve. The file was left as it is.",
            code="newer-format",
        )


def read_state(path: Path, kind: type[T], newest: int) -> T:
    """Read a state file. One that is missing or damaged reads as empty."""
    with contextlib.suppress(OSError, msgspec.DecodeError):
        document = msgspec.json.decode(path.read_bytes(), type=dict)
        require_known(document, newest, path)
        return msgspec.convert(document, kind)
    return kind()


def write_state(path: Path, state: object) -> None:
    disk.write(path, msgspec.json.format(msgspec.json.encode(state)), 0o600)
