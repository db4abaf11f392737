"""How an engine that is not a Python package is recognised and installed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from sparkserve.core.build import Build
from sparkserve.core.finding import Finding
from sparkserve.core.machine import Machine
from sparkserve.core.release import Install
from sparkserve.core.table import Table

# Takes a folder to install in, the name that it will then get, and a function to tell each step to. Raises OSError.
Installer = Callable[[Path, Path, Callable[[str], None]], None]


class ImageTag(NamedTuple):
    """What the name of one of the makers' images says."""

    release: str | None  # None for a tag that moves
    cpu: bool
    program: str  # its path inside
    starts_program: bool  # the program is the entrypoint


class Packaging(ABC):
    """The builds of an engine that is a program of its own. A subclass gives `describe`, and what else it has."""

    image_programs: tuple[str, ...] = ()  # where to look for the program in an image, in turn

    @abstractmethod
    def describe(self, executable: Path) -> Install | None:
        """Return the install that an executable belongs to, or None if it does not work."""

    def scan(self, install: Install) -> Build:
        """Return the CUDA code that an install holds."""
        return Build()

    def list_offers(self, machine: Machine) -> Mapping[str, Installer]:
        """Return the releases that can be installed for a machine, the newest first. Raise OSError on failure."""
        return {}

    def check(self, install: Install) -> list[Finding]:
        """Return what is wrong with an install, for `doctor`."""
        return []

    def read_image(self, image: str) -> ImageTag | None:
        """Return what an image's name says, or None if it is not one of the makers'."""
        return None

    def choose_image(self, machine: Machine, release: str | None) -> str | None:
        """Return the makers' image for a machine, if they publish one."""
        return None

    def probe(self, ask: Callable[[str], str]) -> Table | None:
        """Return the table of a build that can only be run, as in an image. `ask` gives what it prints for a flag."""
        return None
