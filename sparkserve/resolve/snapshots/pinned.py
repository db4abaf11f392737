"""Finds the snapshot that sparkserve serves for a name: the pinned one, else a cached one, else the Hub's."""

import contextlib
import os
import time
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path

from sparkserve import disk
from sparkserve.checkpoint import adapter, cache, files, read, reference
from sparkserve.checkpoint.gguf_names import ANY_QUANT
from sparkserve.checkpoint.reference import Repo
from sparkserve.core.checkpoint import Checkpoint, Snapshot
from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.core.finding import Finding
from sparkserve.core.options import Options
from sparkserve.core.project import Project
from sparkserve.core.rules import Rulebook
from sparkserve.resolve.snapshots import quants, unpinned
from sparkserve.resolve.snapshots.quants import ChosenSnapshot
from sparkserve.store import ledger, pins
from sparkserve.store.pins import Pin

_GLANCE_SECONDS = 2  # the wait for an answer that only feeds a note
_FRESH_SECONDS = 300


@dataclass(frozen=True)
class Resolved(ChosenSnapshot):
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
    def name(self) -> str:
        """Return the name as it was asked for, so that clients need not know a quant that sparkserve chose."""
        return self.repo if self.asked.quant in (None, ANY_QUANT) else self.source

    @property
    def is_fixed(self) -> bool:
        return self.pinned or self.asked.is_at(self.commit)

    @property
    def is_stand_in(self) -> bool:
        """Return True if this GGUF build was taken from the cache, and the Hub might offer a better one."""
        return bool(self.quant) and self.from_cache and not self.pinned and self.asked.quant in (None, ANY_QUANT)

    @property
    def pin(self) -> Pin:
        return Pin(self.commit, dict(self.files), self.from_cache, self.draft, self.quant or "")


def load_checkpoint(model: str, options: Options, rulebook: Rulebook) -> Checkpoint:
    return read.read_checkpoint(find_snapshot(model, options), rulebook.config_defaults)


def parse_model(model: str, options: Options) -> Path | Repo:
    """Return what a MODEL names. For an engine that loads GGUF, a repo with no QUANT means one of its GGUF builds.

    That has a pin of its own, since the repo's plain name may stand for its safetensors.
    """
    named, lock = reference.parse(model, options.project.folder), options.project.lock
    if isinstance(named, Path) or named.quant or not quants.wants_gguf(options):
        return named
    as_gguf, plain = Repo(named.id, named.revision, ANY_QUANT), pins.find(named, lock)
    return named if plain and plain.quant and not pins.find(as_gguf, lock) else as_gguf


def find_snapshot(model: str, options: Options) -> Snapshot:
    named = parse_model(model, options)
    if isinstance(named, Path):
        return unpinned.read_local(named, options)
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
        return fetch_unknown(repo, options)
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
        held = Resolved(folder, pin.files, repo.id, pin.commit, pin.quant or None, asked=repo, pinned=True)
        why = quants.explain_pinned(repo.id) if pin.quant and repo.quant in (None, ANY_QUANT) else ""
        return replace(held, from_cache=pin.from_cache, draft=pin.draft, why_quant=why)
    found = cache.find_complete(repo) or (None if repo.quant else adapter.find_cached(repo))
    return _mark_resolved(found, repo, from_cache=True) if found else None


def fetch_upstream(repo: Repo, options: Options) -> Resolved:
    """Return the snapshot that the Hub has under this name now, in the quant that the name was pinned with."""
    held = pins.find_quant(repo, options.project.lock) or repo.quant
    return _mark_resolved(unpinned.fetch_upstream(Repo(repo.id, repo.revision, held), options), repo)


def fetch_unknown(repo: Repo, options: Options) -> Resolved:
    """Return the Hub's snapshot for a name that has no pin, or without the Hub a GGUF build from the cache.

    The Hub comes first, since the cache cannot tell which builds there are, or that there are safetensors too.
    """
    from sparkserve.checkpoint.outages import Unreachable

    try:
        return fetch_upstream(repo, options)
    except SparkserveError as error:
        is_cut_off = isinstance(error, Unreachable) or error.code == "not-cached"
        if is_cut_off and (cached := unpinned.choose_cached_quant(repo, options)):
            return _mark_resolved(cached, repo, from_cache=True)
        raise


def complete_listing(found: Resolved, options: Options) -> Resolved:
    """Return the snapshot with the Hub's list of files in place of the cache's, if the Hub answers."""
    if found.from_cache:
        with contextlib.suppress(SparkserveError):
            upstream = unpinned.fetch_upstream(Repo(found.repo, found.commit, found.quant), options)
            return replace(found, files=upstream.files, from_cache=False)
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
        same = (True, found.commit, found.pin.quant)
        names = [name for name, pin in pins.load(path).items() if (pin.from_cache, pin.commit, pin.quant) == same]
        if better := {name: found.pin for name in names if reference.split_name(name).id == found.repo}:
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
    why = found.why_quant if isinstance(found, ChosenSnapshot) else ""
    marked = Resolved(found.folder, found.files, repo.id, str(found.commit), found.quant, asked=repo)
    return replace(marked, from_cache=from_cache, why_quant=why)


def glance_at_head(repo: Repo) -> str | None:
    """Return the Hub's commit if it answers at once. The answer is cached, so that a repeated plan is quick."""
    path = (
        disk.locate_cache_folder() / "heads" / disk.digest_key((os.environ.get("HF_ENDPOINT"), repo.id, repo.revision))
    )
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
