"""The things that take room on disk."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sparkserve.checkpoint import gguf_names

Kind = Literal["snapshot", "engine", "compile cache", "kept KV"]


@dataclass(frozen=True)
class Item:
    kind: Kind
    name: str
    path: Path  # with no link in it
    bytes: int  # what deleting it frees; of one that is spared, its size
    shared_bytes: int = 0  # what else it holds, which stays because something else has the same files
    spared: str = ""  # why it is not sparkserve's to delete
    edits: tuple[Path, ...] = ()  # the user's files in it, which stay
    owner: str = ""  # a snapshot's repo, or an engine's name
    version: str = ""  # a snapshot's commit, or an engine's release
    quant: str = ""  # of a GGUF build, which is an item of its own within its snapshot
    files: frozenset[str] = frozenset()  # those of the snapshot's files that are this item's

    @property
    def gguf_parts(self) -> list[str]:
        return sorted(filter(gguf_names.is_part, self.files)) if self.quant else []

    @property
    def place(self) -> Path:
        """Return the path to show: a GGUF build's first file, since its folder holds other builds too."""
        return self.path / min(self.gguf_parts, default="")


def measure_folder(folder: Path) -> tuple[int, int]:
    """Return a folder's own bytes, and those in hard links, which uv shares with its cache."""
    found = [Path(parent, name).lstat() for parent, _, names in os.walk(folder) for name in names]
    shared = sum(each.st_size for each in found if each.st_nlink > 1)
    return sum(each.st_size for each in found) - shared, shared
