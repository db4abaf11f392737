"""Reads a llama.cpp build's table: its flags from `--help`, and its architectures from its library."""

import contextlib
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from sparkserve.core.table import Flag, Table
from sparkserve.engines.llamacpp import builds

_HELP_COLUMN = 40
_SPELLINGS = re.compile(r"(?:--?[A-Za-z][\w.-]*, +)*--?[A-Za-z][\w.-]*")
_NEGATION = re.compile(r"--?no-")
_SYNONYMS = {"on": ("enabled", "true", "1"), "off": ("disabled", "false", "0"), "auto": ("-1",)}
# The library exports llm_arch_name, which names each member of the enum. Some numbers have no name.
_LIST_ARCHITECTURES = """
import ctypes, sys
name = ctypes.CDLL(sys.argv[1])._Z13llm_arch_name8llm_arch
name.restype = ctypes.c_char_p
print(*{name(number).decode() for number in range(1000)})
"""


def extract(executable: Path, release: str) -> Table:
    table = read_help(builds.run_program(executable, "--help"), release)
    return replace(table, architectures=_list_architectures(executable))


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
    table = Table(builds.NAME, release, dict(sorted(flags.items())), variables, speculative_methods=methods)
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


def _list_architectures(executable: Path) -> tuple[str, ...]:
    """Ask a build's library for its architectures, in another process. A static build gives none."""
    if library := builds.find_library(executable, "llama"):
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            command = [sys.executable, "-I", "-S", "-c", _LIST_ARCHITECTURES, str(library)]
            names = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout.split()
            return tuple(sorted({*names} - {"clip", "unknown", "(unknown)"}))
    return ()
