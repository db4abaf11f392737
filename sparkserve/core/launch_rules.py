"""What `check` and `import` must know of an engine whose command does not simply name a folder or a repo."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence

from msgspec import Struct

from sparkserve.core.settings import Argument
from sparkserve.core.table import Table


class Obstacle(Struct, frozen=True):
    """Why sparkserve cannot plan what a command serves."""

    reason: str  # it follows "since"
    fix: str
    can_be_judged: bool = False  # `check` can still say something of it
    is_one_model: bool = True  # so a `command` entry can stand for it


class ImageStart(Struct, frozen=True):
    """What one of an engine's own images does with a command."""

    words: tuple[str, ...]  # all that it runs
    folder: str
    host: str  # where it listens unless told


class RoutedModel(Struct, frozen=True):
    """One of the models that a command serves in turn, as a command of its own."""

    name: str
    words: tuple[str, ...]
    ignored: tuple[str, ...] = ()  # its settings that no flag stands for


class LaunchRules(ABC):
    """How an engine's typed command says what to serve. Every method is pure."""

    refused_flags: Mapping[str, str]  # an entry cannot have these, each for a reason

    @abstractmethod
    def find_model(self, arguments: Sequence[Argument]) -> str | None:
        """Return the command's model: a path that begins with no letter, or else `org/repo[:QUANT]`."""

    @abstractmethod
    def match_files(self, arguments: Sequence[Argument], paths: Sequence[str]) -> list[str]:
        """List those of a repo's files that the command may mean. The engine takes the first."""

    @abstractmethod
    def split_paths(self, argument: Argument) -> list[str]:
        """Split a value into paths and the text between them, in turn. The list is empty if the flag takes no path."""

    @abstractmethod
    def list_downloads(self, arguments: Sequence[Argument]) -> list[str]:
        """List the flags by which the engine fetches more weights by itself, which no plan counts or pins."""

    @abstractmethod
    def loads_projector(self, arguments: Sequence[Argument]) -> bool:
        """Return False if the command leaves out a vision projector that lies beside its model."""

    @abstractmethod
    def list_obstacles(
        self, places: Sequence[str], arguments: Sequence[Argument], env: Mapping[str, str]
    ) -> Iterator[Obstacle]:
        """Yield what keeps a command from being planned. `places` are its program, its image and that one's devices."""

    @abstractmethod
    def start_image(self, image: str, command: Sequence[str]) -> ImageStart | None:
        """Return what an image starts, or None if it is not one of the engine's own."""

    @abstractmethod
    def list_routed(
        self, arguments: Sequence[Argument], table: Table, read_file: Callable[[str], str | None]
    ) -> list[RoutedModel]:
        """List the models of a command that serves several, if its files show them all."""
