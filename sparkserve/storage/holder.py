"""Something that refers to snapshots or engines, and how to tell which."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sparkserve.checkpoint import cache
from sparkserve.storage.items import Item

Place = tuple[Path, str]  # a file, and the name of an entry or a pin in it


@dataclass(frozen=True)
class Holder:
    kind: Literal["entry", "pin", "remembered", "default", "running", "file"]
    label: str
    place: Place | None = None
    paths: frozenset[Path] = frozenset()  # with no link in them, but for the last part
    releases: frozenset[tuple[str, str]] = frozenset()  # each an engine's name and its release
    text: str = ""  # in which a path or a repo may stand, quoted in any way
    relies_on: frozenset[Place] = frozenset()  # pins

    def holds(self, item: Item) -> bool:
        if any(path.is_relative_to(item.path) for path in self.paths):
            return True
        if item.kind == "snapshot":
            return _mentions_snapshot(self.text, item.owner, item.version)
        is_mentioned = re.search(rf"/engines/{re.escape(item.path.name)}(?![\w.+-])", self.text)
        return (item.owner, item.version) in self.releases or bool(is_mentioned)


def locate_place(path: Path, name: str) -> Place:
    return settle_folder(path), name


def settle_folder(path: Path) -> Path:
    """One name for a file that is reached by several. It may itself be a link, and its lock is then beside the link."""
    return Path(os.path.realpath(path.parent), path.name)


def follow_folder(folder: Path) -> Iterator[Path]:
    """A user's folder may be made of links into the cache."""
    yield from follow_links(folder)
    with contextlib.suppress(OSError):
        for path in (*folder.glob("*"), *folder.glob("*/*")):
            hops = list(follow_links(path)) if path.is_symlink() else []
            yield from hops
            if hops and not any("snapshots" in hop.parts for hop in hops):  # it may lead straight to a blob
                repos = (hop.parents[1] for hop in hops if hop.parent.name == "blobs")
                yield from (snapshot for repo in repos for snapshot in repo.glob("snapshots/*"))


def follow_links(path: Path) -> Iterator[Path]:
    """The path, and each that it leads to in turn."""
    seen = set[Path]()
    while (path := settle_folder(path)) not in seen:
        seen.add(path)
        yield path
        with contextlib.suppress(OSError):
            path = path.parent / path.readlink()


def _mentions_snapshot(text: str, repo: str, commit: str) -> bool:
    """A text that names a repo and no commit of it could mean any."""
    if commit in text:
        return True
    name = rf"(?<![\w./-]){re.escape(repo)}"
    before_commit = rf"{name}@|{re.escape(cache.locate_repo(repo).name)}/snapshots/"
    if digits := re.findall(rf"(?:{before_commit})([0-9a-f]{{4,}})\b", text):
        return any(map(commit.startswith, digits))
    return bool(re.search(rf"{name}(?![\w/-]|\.\w)", text))
