"""What one engine release accepts, as read from its source."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Flag:
    takes: Literal["nothing", "one", "optional", "many"] = "one"
    aliases: tuple[str, ...] = ()
    choices: tuple[str, ...] = ()  # empty where any value may do


@dataclass(frozen=True)
class Table:
    engine: str
    release: str
    flags: Mapping[str, Flag] = field(default_factory=dict)
    variables: tuple[str, ...] = ()
    architectures: tuple[str, ...] = ()
    model_types: tuple[str, ...] = ()  # configs that load without the checkpoint's own code
    speculative_methods: tuple[str, ...] = ()
    speculative_keys: tuple[str, ...] = ()  # of vLLM's --speculative-config
    version: int = 1  # of this format

    def matches(self, word: str) -> list[str]:
        """The flags that a word may stand for. Both engines accept an unambiguous prefix."""
        if word in self.flags:
            return [word]
        spellings = [(spelling, name) for name, flag in self.flags.items() for spelling in (name, *flag.aliases)]
        exact = [name for spelling, name in spellings if spelling == word]
        return exact or sorted({name for spelling, name in spellings if word[:2] == "--" and spelling.startswith(word)})

    def accepts(self, name: str, value: str) -> bool:
        flag = self.flags.get(name)
        spell = plain if self.engine == "vllm" and name.endswith("-backend") else str
        return flag is not None and (not flag.choices or spell(value) in map(spell, flag.choices))


def plain(value: str) -> str:
    """vLLM takes backend names in any case, and with either kind of dash."""
    return value.lower().replace("-", "_")
