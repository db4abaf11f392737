"""Turns the INI file of llama-server's router into a command for each model."""

import re
from collections.abc import Mapping, Sequence

from sparkserve.core.launch_rules import RoutedModel
from sparkserve.core.settings import Argument
from sparkserve.core.table import Table
from sparkserve.engines.llamacpp import values

_SECTION = re.compile(r"\[\s*([^\]]+?)\s*\]")
# The router keeps these for itself, and gives each model its own.
_ROUTERS_OWN = re.compile(r"--(?:(?:no-)?models-.*|host|port|alias)")
_REPO = re.compile(r"[\w.-]+/[\w.-]+(?::[\w.-]+)?")


def list_models(text: str, shared: Sequence[Argument], table: Table) -> list[RoutedModel]:
    """List each section's command. The router's own flags outrank a section's, and those outrank the section `*`."""
    sections = _read_sections(text)
    common = sections.pop("*", {})
    spellings = {
        spelling.lstrip("-"): name
        for name, flag in table.flags.items()
        for spelling in (name, *flag.aliases, *([flag.variable] if flag.variable and not flag.negates else []))
    }
    return [
        _build_model(name, [*common.items(), *own.items()], shared, spellings, table) for name, own in sections.items()
    ]


def _read_sections(text: str) -> dict[str, dict[str, str]]:
    sections: dict[str, dict[str, str]] = {}
    current: dict[str, str] = {}  # what stands above the first section is the file's version
    for line in text.splitlines():
        line = re.split("[;#]", line, maxsplit=1)[0].strip()
        if match := _SECTION.fullmatch(line):
            current = sections.setdefault(match[1], {})
        elif "=" in line:
            key, _, value = line.partition("=")
            current[key.strip()] = value.strip()
    return sections


def _build_model(
    name: str,
    settings: Sequence[tuple[str, str]],
    shared: Sequence[Argument],
    spellings: Mapping[str, str],
    table: Table,
) -> RoutedModel:
    chosen: dict[str, tuple[str, ...]] = {}  # a switch and its opposite have one place

    def choose(flag: str, words: tuple[str, ...]) -> None:
        if not _ROUTERS_OWN.fullmatch(flag):
            chosen[(flag in table.flags and table.flags[flag].negates) or flag] = words

    for key, value in settings:
        if flag := spellings.get(key):
            choose(flag, _spell_setting(flag, value, table))
    for argument in shared:
        choose(argument.flag, argument.words)
    if _REPO.fullmatch(name) and chosen.keys().isdisjoint({"--model", "--hf-repo"}):
        chosen["--hf-repo"] = ("--hf-repo", name)
    ignored = [key for key, _ in settings if key not in spellings or _ROUTERS_OWN.fullmatch(spellings[key])]
    return RoutedModel(name, tuple(word for words in chosen.values() for word in words), tuple(ignored))


def _spell_setting(flag: str, value: str, table: Table) -> tuple[str, ...]:
    if table.flags[flag].takes != "nothing":
        return flag, value
    if value.lower() not in values.FALSE:
        return (flag,)
    opposite = table.flags[flag].negates or next(
        (name for name, each in table.flags.items() if each.negates == flag), ""
    )
    return (opposite,) if opposite else ()
