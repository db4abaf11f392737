"""Something that refers to snapshots or engines, and how to tell which."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sparkserve.checkpoint import cache
from sparkserve.checkpoint.links import resolve_parents
from sparkserve.core.checkpoint import Snapshot
from sparkserve.library.cleanup.items import Item
from sparkserve.store.pins import Pin

Place = tuple[Path, str]  # a file, and the name of an entry or a pin in it


@dataclass(frozen=True)
class Holder:
    kind: Literal["entry", "pin", "remembered", "default", "running", "file", "missing"]
    label: str
    place: Place | None = None
    paths: frozenset[Path] = frozenset()  # with no link in them, but for the last part
    releases: frozenset[tuple[str, str]] = frozenset()  # each an engine's name and its release
    text: str = ""  # in which a path or a repo may stand, quoted in any way
    relies_on: frozenset[Place] = frozenset()  # pins
    pinned: tuple[Snapshot, ...] = ()  # their files may so far be only in another snapshot
    names: frozenset[str] = frozenset()  # of repos, each with or without a revision
    folder: Path | None = None  # of a project that is missing
    holds_all: bool = False  # what it used is not known

    def holds(self, item: Item) -> bool:
        if self.holds_all:
            return item.kind in ("snapshot", "engine")
        if any(path.is_relative_to(item.path) for path in self.paths):
            return True
        if item.kind == "snapshot":
            return any(_mentions_snapshot(text, item.owner, item.version) for text in (self.text, *self.names))
        is_mentioned = re.search(rf"/engines/{re.escape(item.path.name)}(?![\w.+-])", self.text)
        return (item.owner, item.version) in self.releases or bool(is_mentioned)


def locate_place(path: Path, name: str) -> Place:
    return resolve_parents(path), name


def locate_pinned(key: str, pin: Pin) -> Snapshot:
    """Return the snapshot that a pin needs, which may not be downloaded yet."""
    repo = key.partition("@")[0]
    return Snapshot(cache.locate_snapshot(repo, pin.commit).resolve(), pin.files, repo, pin.commit)


def _mentions_snapshot(text: str, repo: str, commit: str) -> bool:
    """Return True if the text names the commit, or names the repo with no commit."""
    if commit in text:
        return True
    name = rf"(?<![\w./-]){re.escape(repo)}"
    before_commit = rf"{name}@|{re.escape(cache.locate_repo(repo).name)}/snapshots/"
    if digits := re.findall(rf"(?:{before_commit})([0-9a-f]{{4,}})\b", text):
        return any(map(commit.startswith, digits))
    return bool(re.search(rf"{name}(?![\w/-]|\.\w)", text))
