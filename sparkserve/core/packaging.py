"""How an engine that is not a Python package is recognised and installed."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

from sparkserve.core.build import Build
from sparkserve.core.errors import InputError
from sparkserve.core.machine import Machine
from sparkserve.core.release import Install


class Packaging(ABC):
    """The builds of an engine that is a program of its own. A subclass gives `describe`, and what else it has."""

    @abstractmethod
    def describe(self, executable: Path) -> Install | None:
        """Return the install that an executable belongs to, or None if it does not work."""

    def scan(self, install: Install) -> Build:
        """Return the CUDA code that an install holds."""
        return Build()

    def choose_release(self, machine: Machine, wanted: str | None) -> str:
        """Return the release to install: the wanted one if it can be had for the machine, or else the newest."""
        raise InputError("sparkserve cannot install this engine.", "Put it on PATH, or give --engine-path.")

    def install(self, release: str, machine: Machine, folder: Path, target: Path, say: Callable[[str], None]) -> None:
        """Install a release that `choose_release` gave into a folder, which is then renamed to `target`."""
        raise NotImplementedError
