"""Follows paths and links to what they lead to, which may be a snapshot of the cache under another name."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

# A path with spaces is a whole line, or stands in quotes.
_PATH_SHAPES = (r"[^\s\"'=,:;\[\]{}]+", r'"([^"\n]+)"', r"'([^'\n]+)'", r"[^\n]+")
_HOME = re.compile(r"^(~|%h|\$HOME|\$\{HOME\})(?=/)")


def resolve_parents(path: Path) -> Path:
    """Return a path with the links in its folders resolved, so that a file has one name. Its last part is kept."""
    return Path(os.path.realpath(path.parent), path.name)


def follow_links(path: Path) -> Iterator[Path]:
    """Yield the path, and each that it leads to in turn. A blob stands for every snapshot of its repo."""
    hops: list[Path] = []
    while (path := resolve_parents(path)) not in hops:
        hops.append(path)
        with contextlib.suppress(OSError):
            path = path.parent / path.readlink()
    yield from hops
    if not any("snapshots" in hop.parts for hop in hops):
        repos = (hop.parents[1] for hop in hops if hop.parent.name == "blobs")
        yield from (snapshot for repo in repos for snapshot in repo.glob("snapshots/*"))


def follow_folder(folder: Path) -> Iterator[Path]:
    """Yield what a folder leads to, and what the links in it do. A user's model may be made of links."""
    yield from follow_links(folder)
    with contextlib.suppress(OSError):
        for path in (*folder.glob("*"), *folder.glob("*/*")):
            yield from follow_links(path) if path.is_symlink() else ()


def follow_text(text: str, bases: Iterable[Path]) -> frozenset[Path]:
    """Return what the paths in a command or a file lead to. A relative one may start from any of `bases`."""
    words = {word for shape in _PATH_SHAPES for word in re.findall(shape, text)}
    words |= {word.partition("=")[2] for word in words}
    home = os.path.expanduser("~")
    named = {base / _HOME.sub(lambda _: home, word) for base in bases for word in words if word}
    present = filter(os.path.lexists, named)
    return frozenset(each for path in present for each in (follow_folder if _is_model(path) else follow_links)(path))


def _is_model(folder: Path) -> bool:
    """Return True for the folder of a model, an adapter or a tokenizer. Any other may be too large to look through."""
    names = ("config.json", "params.json", "adapter_config.json", "tokenizer.json", "tokenizer_config.json")
    return any(os.path.lexists(folder / name) for name in names)
