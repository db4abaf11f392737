"""Finds and installs llm-compressor, which `quantize` runs.

It has an environment of its own among the engines', since it would lower an engine's transformers.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from sparkserve import disk
from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.core.machine import Machine
from sparkserve.engines.installed import find, install

TITLE = "llm-compressor"
VERSION = "0.15.0"  # the worker calls more than its public entry points, so no other release will do
LABEL = f"{TITLE} {VERSION}"
FOLDERS = f"{TITLE}-[0-9]*"  # the glob for those of every release
_PACKAGE = "llmcompressor"
_NAMED_PACKAGES = (_PACKAGE, "compressed-tensors", "transformers", "torch")


@dataclass(frozen=True)
class Compressor:
    python: Path
    versions: Mapping[str, str]  # of the packages that decide a build

    @property
    def version(self) -> str:
        return self.versions[_PACKAGE]


def is_named(name: str) -> bool:
    return name.lower() in (TITLE, _PACKAGE)


def require_version(version: str | None) -> None:
    """Raise InputError if a release is asked for that is not the one that `quantize` runs."""
    if version not in (None, VERSION):
        fix = f"Run: sparkserve engine install {TITLE}"
        raise InputError(f"This release of sparkserve runs only {LABEL}.", fix)


def locate_own() -> Path:
    return find.locate_own_folder() / f"{TITLE}-{VERSION}"


def find_own() -> Compressor | None:
    return _find_at(locate_own())


def require_at(place: Path) -> Compressor:
    """Return the tool in the user's own environment, named by its folder or its Python."""
    found = _find_at(Path(os.path.expanduser(place)).absolute())
    if found and found.version == VERSION:
        return found
    message = f"{place} has {TITLE} {found.version}." if found else f"{place} is no Python environment with {TITLE}."
    raise InputError(message, f"Install {_PACKAGE}=={VERSION} there, or leave --tool-path out.", code="no-engine")


def install_own(machine: Machine, say: install.Say) -> Compressor:
    with disk.hold_lock(locate_own(), lambda: say("waiting for another install of the same release")):
        if not find_own():
            install.install_tool(locate_own(), LABEL, f"{_PACKAGE}=={VERSION}", machine, say)
    if not (found := find_own()):
        raise SparkserveError(f"{locate_own()} holds no working {TITLE}.", "Run this again.", code="install")
    return found


def _find_at(place: Path) -> Compressor | None:
    python = place if place.is_file() else place / "bin" / "python"
    packages = find.list_packages(python, _PACKAGE)
    if not all(name in packages for name in _NAMED_PACKAGES):
        return None
    return Compressor(python, {name: packages[name] for name in _NAMED_PACKAGES})
