"""Something that refers to snapshots or engines, and how to tell which."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sparkserve.checkpoint import cache, gguf_names
from sparkserve.checkpoint.links import resolve_parents
from sparkserve.checkpoint.reference import split_name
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
        inside = [path for path in self.paths if path.is_relative_to(item.path)]
        if item.kind == "snapshot":
            texts = (_drop_other_builds(text, item) for text in (self.text, *self.names))
            return _lead_to(inside, item) or any(_mentions_snapshot(text, item.owner, item.version) for text in texts)
        if inside:
            return True
        is_mentioned = re.search(rf"/engines/{re.escape(item.path.name)}(?![\w.+-])", self.text)
        return (item.owner, item.version) in self.releases or bool(is_mentioned)


def locate_place(path: Path, name: str) -> Place:
    return resolve_parents(path), name


def locate_pinned(key: str, pin: Pin) -> Snapshot:
    """Return the snapshot that a pin needs, which may not be downloaded yet."""
    repo = split_name(key).id
    return Snapshot(cache.locate_snapshot(repo, pin.commit).resolve(), pin.files, repo, pin.commit, pin.quant or None)


def list_paths(snapshots: Iterable[Snapshot]) -> frozenset[Path]:
    """Return the paths of the snapshots' files. Their folders would hold every GGUF build in them."""
    return frozenset(each.folder / name for each in snapshots for name in each.files)


def _lead_to(paths: Sequence[Path], item: Item) -> bool:
    """Return True if some paths within a snapshot's folder may mean this item of it.

    A folder means all that is in it. A projector means every build, unless a build is named beside it.
    """
    names = {path.relative_to(item.path).as_posix() for path in paths}
    if any(path == item.path or path.is_dir() for path in paths):
        return True
    if not item.quant:
        return any(name in item.files or not gguf_names.is_gguf(name) for name in names)
    return not item.files.isdisjoint([*filter(gguf_names.is_part, names)] or names)


def _drop_other_builds(text: str, item: Item) -> str:
    """Return a text without its mentions of the repo's other GGUF builds, and with no QUANT in those of this one."""
    parts = [*filter(gguf_names.is_part, item.files)]

    def rewrite_name(match: re.Match[str]) -> str:
        # llama.cpp's own -hf takes any file whose path holds the tag
        tag = gguf_names.spell_tag(match["tag"]).upper()
        is_meant = tag in (gguf_names.ANY_QUANT, "LATEST") or any(tag in gguf_names.spell_tag(n).upper() for n in parts)
        return item.owner + (match["revision"] or "") if is_meant or not item.quant else ""

    text = re.sub(rf"{re.escape(item.owner)}:(?P<tag>\w[\w./+-]*)(?P<revision>@[\w./+-]+)?", rewrite_name, text)
    path = rf"{re.escape(cache.locate_repo(item.owner).name)}/snapshots/{item.version}/([\w./+-]+\.gguf)"
    named = [*filter(gguf_names.is_part, re.findall(path, text))]
    return re.sub(path, "", text) if item.quant and named and item.files.isdisjoint(named) else text


def _mentions_snapshot(text: str, repo: str, commit: str) -> bool:
    """Return True if the text names the commit, or names the repo with no commit."""
    if commit in text:
        return True
    name = rf"(?<![\w./-]){re.escape(repo)}"
    before_commit = rf"{name}@|{re.escape(cache.locate_repo(repo).name)}/snapshots/"
    if digits := re.findall(rf"(?:{before_commit})([0-9a-f]{{4,}})\b", text):
        return any(map(commit.startswith, digits))
    return bool(re.search(rf"{name}(?![\w/-]|\.\w)", text))
