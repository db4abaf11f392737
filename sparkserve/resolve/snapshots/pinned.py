"""Finds the snapshot that sparkserve serves for a name: the pinned one, else a cached one, else the Hub's."""

import contextlib
import os
import time
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path

from sparkserve import disk
from sparkserve.checkpoint import adapter, cache, files, read, reference
from sparkserve.checkpoint.reference import Repo
from sparkserve.core.checkpoint import Checkpoint, Snapshot
from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.core.finding import Finding
from sparkserve.core.options import Options
from sparkserve.core.project import Project
from sparkserve.core.rules import Rulebook
from sparkserve.resolve.snapshots import unpinned
from sparkserve.store import ledger, pins
from sparkserve.store.pins import Pin

_GLANCE_SECONDS = 2  # the wait for an answer that only feeds a note
_FRESH_SECONDS = 300


@dataclass(frozen=True)
class Resolved(Snapshot):
    """A snapshot of a repo, with how it was arrived at."""

    repo: str = field()
    commit: str = field()
    _: KW_ONLY
    asked: Repo
    pinned: bool = False
    from_cache: bool = False  # its files are those on disk, and the Hub may have more
    draft: str = ""  # the trained draft that its pin names, or will name
    notes: tuple[Finding, ...] = ()

    @property
    def is_fixed(self) -> bool:
        return self.pinned or self.asked.is_at(self.commit)

    @property
    def pin(self) -> Pin:
        return Pin(self.commit, dict(self.files), self.from_cache, self.draft)


def load_checkpoint(model: str, options: Options, rulebook: Rulebook) -> Checkpoint:
    return read.read_checkpoint(find_snapshot(model, options), rulebook.config_defaults)


def find_snapshot(model: str, options: Options) -> Snapshot:
    named = reference.parse(model, options.project.folder)
    if isinstance(named, Path):
        return files.read_folder(named)
    return unpinned.refuse_adapter(_resolve_usable(named, options))


def find_adapter(place: str, options: Options) -> Snapshot:
    if place.startswith((".", "~", "/")) and not os.path.exists(options.project.folder / os.path.expanduser(place)):
        raise InputError(f"There is no folder {place}.", "Correct the path.", code="no-adapter")
    named = reference.parse(place, options.project.folder)
    if isinstance(named, Path):
        return Snapshot(named, files.select_wanted(files.list_folder(named)))
    return _resolve_usable(named, options)


def _resolve_usable(repo: Repo, options: Options) -> Resolved:
    """Resolve a repo, and offline require all its files, since none can be fetched later."""
    found = resolve_repo(repo, options)
    if unpinned.is_offline(options):
        require_whole(found)
    return found


def resolve_repo(repo: Repo, options: Options) -> Resolved:
    found = find_known(repo, options.project)
    if not found:
        return fetch_upstream(repo, options)
    found = replace(found, notes=tuple(files.describe_edits(found)))
    if found.is_fixed or unpinned.is_offline(options) or (head := glance_at_head(repo)) in (None, found.commit):
        return found
    message = f"{repo} has moved upstream to {str(head)[:7]}; this is {found.commit[:7]}, which is in your cache."
    fix = f"See what changed with: sparkserve outdated {repo}"
    return replace(found, notes=(*found.notes, Finding("note", "upstream-moved", message, fix)))


def find_known(repo: Repo, project: Project) -> Resolved | None:
    """Return the pinned or cached snapshot of a repo, without asking the Hub."""
    if pin := pins.find(repo, project.lock):
        folder = cache.locate_snapshot(repo.id, pin.commit)
        held = Resolved(folder, pin.files, repo.id, pin.commit, asked=repo, pinned=True)
        return replace(held, from_cache=pin.from_cache, draft=pin.draft)
    found = cache.find_complete(repo) or adapter.find_cached(repo)
    return _mark_resolved(found, repo, from_cache=True) if found else None


def fetch_upstream(repo: Repo, options: Options) -> Resolved:
    return _mark_resolved(unpinned.fetch_upstream(repo, options), repo)


def complete_listing(found: Resolved, options: Options) -> Resolved:
    """Return the snapshot with the Hub's list of files in place of the cache's, if the Hub answers."""
    if found.from_cache:
        with contextlib.suppress(SparkserveError):
            return replace(
                found, files=unpinned.fetch_upstream(Repo(found.repo, found.commit), options).files, from_cache=False
            )
    return found


def remember_commit(found: Resolved, project: Project) -> None:
    """Keep a name at this commit from now on. A pin that exists only ever gains a better list of files."""
    from sparkserve.checkpoint.verify import integrity  # a plan need not load the downloader

    if found.from_cache and not integrity.survey_headers(found).readable:
        return  # the size of a truncated file must not become the pinned one
    key, lock = pins.make_key(found.asked), project.lock
    if not found.pinned:
        pins.save(pins.locate_remembered(), {key: found.pin}, move=False)
    if key not in pins.load(lock):
        ledger.note_pin_user(key, lock)
    for path in () if found.from_cache else (lock, pins.locate_remembered()):
        names = [name for name, pin in pins.load(path).items() if pin.from_cache and pin.commit == found.commit]
        if better := {name: found.pin for name in names if name.partition("@")[0] == found.repo}:
            pins.save(path, better, move=False)


def is_settled(found: Snapshot) -> bool:
    """Return True if a snapshot can neither move nor need the network."""
    return isinstance(found, Resolved) and found.is_fixed and not files.list_missing(found)


def require_whole(found: Resolved) -> None:
    if missing := files.list_missing(found):
        error = unpinned.explain_not_cached(found.asked)
        fault = f"{missing[0]} of {found.label} {files.describe_shortfall(found, missing[0])}"
        raise InputError(f"{error.message} {fault}.", error.fix, code=error.code)


def _mark_resolved(found: Snapshot, repo: Repo, from_cache: bool = False) -> Resolved:
    return Resolved(found.folder, found.files, repo.id, str(found.commit), asked=repo, from_cache=from_cache)


def glance_at_head(repo: Repo) -> str | None:
    """Return the Hub's commit if it answers at once. The answer is cached, so that a repeated plan is quick."""
    path = disk.locate_cache_folder() / "heads" / disk.digest_key((os.environ.get("HF_ENDPOINT"), repo))
    with contextlib.suppress(OSError, ValueError):
        if 0 <= time.time() - path.stat().st_mtime < _FRESH_SECONDS:
            return path.read_text() or None
    from sparkserve.checkpoint import hub

    head = None
    with contextlib.suppress(SparkserveError):
        head = hub.fetch_head(repo, _GLANCE_SECONDS)
    with contextlib.suppress(OSError):
        disk.write(path, head or "")
    return head
