"""Keeps this release away from files that a later one wrote."""

from collections.abc import Mapping
from pathlib import Path

from sparkserve import __version__
from sparkserve.core.errors import InputError


def require_known(document: Mapping[str, object], newest: int, path: Path) -> None:
    version = document.get("version")
    if isinstance(version, int) and version > newest:
        raise InputError(
            f"{path} has format version {version}, and sparkserve {__version__} reads up to version {newest}.",
            "Upgrade sparkserve. The file was left as it is.",
            code="newer-format",
        )
