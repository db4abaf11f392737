"""Reads a llama.cpp build's table: its flags from `--help`, and its architectures from its library."""

from dataclasses import replace
from pathlib import Path

from sparkserve.core.table import Table
from sparkserve.engines.llamacpp import builds
from sparkserve.engines.llamacpp.help_text import read_help

# The library exports llm_arch_name, which names each member of the enum. Some numbers have no name.
_LIST_ARCHITECTURES = """
name = library._Z13llm_arch_name8llm_arch
name.restype = ctypes.c_char_p
print(*{name(number).decode() for number in range(1000)})
"""


def extract(executable: Path, release: str) -> Table:
    """Return a build's table. A static build has no library to ask, so its architectures are unknown."""
    table = read_help(builds.run_program(executable, "--help"), release)
    names = {*builds.ask_library(executable, "llama", _LIST_ARCHITECTURES)} - {"clip", "unknown", "(unknown)"}
    return replace(table, architectures=tuple(sorted(names)))
