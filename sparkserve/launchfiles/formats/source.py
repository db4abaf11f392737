"""The launch that every format's reader returns, and the helpers that the readers share."""

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sparkserve.catalog.yaml_text import Text
from sparkserve.core.presets import Preset
from sparkserve.launchfiles.shell.caveats import Place, list_findings
from sparkserve.launchfiles.shell.invocation import Call, Invocation, Reading

# Commands that change nothing about the server, and so are no loss.
_HARMLESS = frozenset({"tee", "exec", "grep", "head", "tail", "date", "clear"})
_PLAIN_NAME = re.compile(r"[\w./-]*/[\w.-]+|[a-z][a-z-]{0,14}[\d.]{0,4}")


@dataclass(frozen=True)
class Program:
    """A server's command, as a proxy's config gives it. It can be carried over without being understood."""

    words: tuple[str, ...]
    env: Mapping[str, str]
    folder: str
    url: str
    health: str | None
    stop_words: tuple[str, ...]
    served_name: str | None


@dataclass(frozen=True)
class Source:
    """One launch that a file describes."""

    name: str | None
    invocation: Invocation | None  # None where it starts no engine that we know
    values: Mapping[str, Any] = field(default_factory=dict)  # options that the file states beside the command
    lost: tuple[str, ...] = ()  # what cannot be carried over; with no invocation, what stood in the way
    published: bool = False  # a stranger's recipe for DGX Sparks, and not the user's own file
    has_key: bool = False  # a proxy in front of the server asks for an API key
    is_fenced: bool = False  # the file limits who reaches the server, whatever address it listens on
    program: Program | None = None  # what to import if it starts none of our engines
    presets: Mapping[str, Preset] = field(default_factory=dict)
    lost_settings: tuple[str, ...] = ()  # of the file, whichever kind of entry it becomes

    @property
    def is_peer(self) -> bool:
        return "url" in self.values

    @property
    def is_server(self) -> bool:
        return bool(self.invocation or self.program or self.is_peer)

    def add_losses(self, lost: Iterable[str]) -> "Source":
        """Return the source with more that cannot be carried over. One that launches nothing stays as it is."""
        return replace(self, lost=(*self.lost, *lost)) if self.invocation else self


def name_keys(table: Iterable[str], carried: Collection[str], prefix: str = "") -> list[str]:
    """Return a loss for each key of `table` that is not carried."""
    return [f"the setting `{prefix}{key}`" for key in table if key not in carried]


def find_sources(name: str | None, search: Callable[[], list[Invocation]], reading: Reading) -> list[Source]:
    """Run `search` and return a Source for each distinct launch that it finds.

    If the scripts launch nothing as they stand, it runs again, taking any branch that leads to a launch.
    """
    reading.other_commands, reading.unread = [], []
    if not (found := search()):
        reading.is_eager = True
        found = search()
        reading.is_eager = False
    if not found:
        return [Source(name, None, lost=tuple(each.message for each in list_findings(reading.unread)))]
    lost = _name_commands(reading.other_commands)
    distinct = {each.identity: each for each in found}
    return [Source(name or each.name, each, lost=lost) for each in distinct.values()]


def find_call_sources(name: str | None, call: Call, reading: Reading) -> list[Source]:
    """Return the launches that a command would start. Nothing is run."""
    return find_sources(name, lambda: reading.start(call, reading), reading)


def place_at(call: Call, value: object) -> Call:
    """Return the call with its place set to the first line of a YAML value."""
    first = next(iter(value), None) if isinstance(value, list) else value
    if not isinstance(first, Text):
        return call
    return replace(call, place=Place(call.place.file, first.line + (2 if first.style in ("|", ">") else 1)))


def _name_commands(commands: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """Return a loss for each other command of a script.

    A command is named by its first words, and only if they look like names, since any other may be a secret.
    """
    notable = (words for words in commands if words[0] not in _HARMLESS)
    starts = (" ".join(itertools.takewhile(_PLAIN_NAME.fullmatch, words[:2])) for words in notable)
    return tuple(f"the command {start}" if start else "another command" for start in dict.fromkeys(starts))
