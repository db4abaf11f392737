"""Parses the flags in the output of `llama-server --help`."""

import re
from collections.abc import Iterator
from dataclasses import replace

from sparkserve.core.table import Flag, Table

_HELP_COLUMN = 40
_SPELLINGS = re.compile(r"(?:--?[A-Za-z][\w.-]*, +)*--?[A-Za-z][\w.-]*")
_NEGATION = re.compile(r"--?no-")
_SYNONYMS = {"on": ("enabled", "true", "1"), "off": ("disabled", "false", "0"), "auto": ("-1",)}


def read_help(text: str, release: str) -> Table:
    """Parse the output of `llama-server --help`. A flag is named by its last long spelling, which is the oldest."""
    flags: dict[str, Flag] = {}
    removed: dict[str, str] = {}
    methods: tuple[str, ...] = ()
    for spellings, hint, description in _list_entries(text):
        if gone := re.match(r"the argument has been removed\.? *(.*?) *(\(env: .*)?$", " ".join(description.split())):
            removed |= dict.fromkeys(spellings, gone[1])
            continue
        flags |= _read_entry(spellings, hint, description)
        if "--spec-type" in spellings:
            methods = tuple(name for name in re.findall(r"[\w-]+", hint) if name != "none")
    variables = tuple(sorted({flag.variable for flag in flags.values() if flag.variable}))
    table = Table("llama.cpp", release, dict(sorted(flags.items())), variables, speculative_methods=methods)
    return replace(table, removed=removed, whole_flags=True)


def _list_entries(text: str) -> Iterator[tuple[list[str], str, str]]:
    """Yield each option's spellings, the hint for its value, and its description."""
    for entry in re.split(r"(?m)^(?=-)", text):
        if not (spellings := _SPELLINGS.match(entry)):
            continue
        first, _, rest = entry.partition("\n")
        # The description starts on the next line unless three spaces fit before its column.
        end = _HELP_COLUMN if first[_HELP_COLUMN - 3 : _HELP_COLUMN].isspace() else len(first)
        yield re.split(r", +", spellings[0]), first[spellings.end() : end].strip(), f"{first[end:]}\n{rest}"


def _read_entry(spellings: list[str], hint: str, description: str) -> dict[str, Flag]:
    """Return an option's flag, and for a switch with two sides, also the flag that turns it off."""
    variable = re.search(r"\(env: (\w+)\)", description)
    flag = Flag(
        takes="many" if re.fullmatch(r"[A-Z_]+ [A-Z_]+", hint) else "one" if hint else "nothing",
        choices=_list_choices(hint, description),
        variable=variable[1] if variable else "",
    )
    on, off = _split_sides(spellings) if not hint else (spellings, [])
    name = _choose_name(on)
    found = {name: replace(flag, aliases=tuple(each for each in on if each != name))}
    if off:
        opposite = _choose_name(off)
        found[opposite] = Flag("nothing", tuple(each for each in off if each != opposite), negates=name)
    return found


def _split_sides(spellings: list[str]) -> tuple[list[str], list[str]]:
    """Split `-kvo, --kv-offload, -nkvo, --no-kv-offload` after the last long spelling that turns the switch on."""
    is_off = [bool(_NEGATION.match(each)) for each in spellings]
    on = [index for index, each in enumerate(spellings) if each.startswith("--") and not is_off[index]]
    end = on[-1] + 1 if on and any(is_off[on[-1] :]) else len(spellings)
    return spellings[:end], spellings[end:]


def _choose_name(spellings: list[str]) -> str:
    return next((each for each in reversed(spellings) if each.startswith("--")), spellings[-1])


def _list_choices(hint: str, description: str) -> tuple[str, ...]:
    if listed := re.fullmatch(r"\{([\w,+-]+)\}", hint):
        return tuple(listed[1].split(","))
    if listed := re.fullmatch(r"\[(on\|off(?:\|auto)?)\]", hint):
        words = listed[1].split("|")
        return (*words, *(synonym for word in words for synonym in _SYNONYMS[word]))
    listed = re.search(r"allowed values: ((?:\w+,\s+)*\w+)", description)
    return tuple(re.split(r",\s+", listed[1])) if listed else ()
