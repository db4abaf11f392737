"""What one engine release accepts, as read from its source."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from sparkserve.core.build import Build


@dataclass(frozen=True)
class JsonValue:
    """What a flag that takes JSON, or one key in it, may hold. With no types and no choices, it may hold anything."""

    types: tuple[str, ...] = ()  # as JSON Schema names them
    choices: tuple[str, ...] = ()  # in any case
    keys: Mapping[str, "JsonValue"] = field(default_factory=dict)  # of an object; empty where any key may do
    takes_dashes: bool = False  # in its keys, for underscores


@dataclass(frozen=True)
class Flag:
    """What one flag of a release takes."""

    takes: Literal["nothing", "one", "optional", "many"] = "one"
    aliases: tuple[str, ...] = ()
    choices: tuple[str, ...] = ()  # empty where any value may do
    json: JsonValue | None = None
    variable: str = ""  # the one that does the same
    negates: str = ""  # the switch that this one turns off


@dataclass(frozen=True)
class Table:
    """The flags, variables and architectures of a release."""

    engine: str
    release: str
    flags: Mapping[str, Flag] = field(default_factory=dict)
    variables: tuple[str, ...] = ()
    architectures: tuple[str, ...] = ()
    model_types: tuple[str, ...] = ()  # configs that load without the checkpoint's own code
    speculative_methods: tuple[str, ...] = ()
    speculative_keys: tuple[str, ...] = ()  # of a draft's options, where they are one JSON value
    removed: Mapping[str, str] = field(default_factory=dict)  # flags that it names only to refuse, with its advice
    whole_flags: bool = False  # a flag cannot be cut to a prefix
    build: Build = field(default_factory=Build)  # of its wheels, for all processors together
    # Only a table that was read from an installed source has these two. They are not true of the releases near it.
    behaviours: tuple[str, ...] | None = None
    defaults: Mapping[str, float] = field(default_factory=dict)  # by setting
    version: int = 1  # of this format
    loose_suffix: str = ""  # from the engine's traits

    def matches(self, word: str) -> list[str]:
        """List the flags that a word may stand for. Most engines accept an unambiguous prefix."""
        if word in self.flags:
            return [word]
        spellings = [(spelling, name) for name, flag in self.flags.items() for spelling in (name, *flag.aliases)]
        exact = [name for spelling, name in spellings if spelling == word]
        if exact or self.whole_flags:
            return exact
        return sorted({name for spelling, name in spellings if word[:2] == "--" and spelling.startswith(word)})

    def accepts(self, name: str, value: str) -> bool:
        """Return True if the release has this flag, and the flag takes this value."""
        flag = self.flags.get(name)
        spell = plain if self.loose_suffix and name.endswith(self.loose_suffix) else str
        return flag is not None and (not flag.choices or spell(value) in map(spell, flag.choices))


def plain(value: str) -> str:
    """Return a name in lower case with underscores, since it may be typed in any case and with either dash."""
    return value.lower().replace("-", "_")
