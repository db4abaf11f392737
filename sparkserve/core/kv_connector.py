"""How an engine keeps the KV of earlier requests outside the GPU."""

from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from sparkserve.core.plan import Plan


class KvConnector(Struct, frozen=True):
    find_obstacle: Callable[[Plan], str | None]  # says why a plan cannot keep KV safely
    spell: Callable[[str, int, Path | None], tuple[str, ...]]  # the flags, from a label, the RAM and the disk's folder
    shared_files: str  # a pattern for the names of its files in shared memory; {label} is the run's
    neutral: frozenset[str]  # flags and variables that cannot change KV; any other may
