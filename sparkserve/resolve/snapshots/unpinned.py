"""Finds the snapshot that a folder or repo id means by itself, with no regard to pins, and reads it."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from sparkserve.checkpoint import adapter, cache, files, gguf_names, read, reference
from sparkserve.checkpoint.reference import Repo
from sparkserve.core.checkpoint import Checkpoint, Snapshot
from sparkserve.core.errors import InputError
from sparkserve.core.options import Options
from sparkserve.core.rules import Rulebook
from sparkserve.resolve.snapshots import quants

if TYPE_CHECKING:
    from sparkserve.checkpoint.hub import Sibling


def load_checkpoint(model: str, options: Options, rulebook: Rulebook) -> Checkpoint:
    return read.read_checkpoint(find_snapshot(model, options), rulebook.config_defaults)


def find_snapshot(model: str, options: Options) -> Snapshot:
    """Return a folder's snapshot, or a repo's: a complete one in the cache, or else the Hub's."""
    named = reference.parse(model, options.project.folder)
    if isinstance(named, Path):
        return read_local(named, options)
    return refuse_adapter(cache.find_complete(named) or fetch_upstream(named, options))


def read_local(path: Path, options: Options) -> Snapshot:
    """Return the snapshot of a folder or a GGUF file. Of a folder's several quants, it is the best for the machine."""
    try:
        return files.read_folder(path, prefer_gguf=quants.wants_gguf(options))
    except gguf_names.UnclearQuant as error:
        return quants.choose_build(error.choices, options)


def choose_cached_quant(repo: Repo, options: Options) -> Snapshot | None:
    """Return the best GGUF build in the cache, for a name with no QUANT that the Hub cannot be asked about."""
    builds = cache.find_gguf_builds(repo) if repo.quant in (None, gguf_names.ANY_QUANT) else []
    return quants.choose_build(builds, options, " in the cache") if builds else None


def refuse_adapter(found: Snapshot) -> Snapshot:
    """Return the snapshot, unless it is an adapter that was named in place of a model."""
    if adapter.is_adapter(found.files):
        files.require_model(found.name, found.files)
    return found


def fetch_upstream(repo: Repo, options: Options) -> Snapshot:
    """Return the snapshot that the Hub has under this name now."""
    if is_offline(options):
        raise explain_not_cached(repo)
    from sparkserve.checkpoint import hub

    # Some mirrors do not resolve the first digits of a commit.
    commit = cache.find_commit(repo)
    repo = repo.at(commit) if commit and repo.is_at(commit) else repo
    commit, listing = hub.fetch_listing(repo)
    if repo.quant or files.is_only_gguf(listing):
        return _select_gguf(repo, commit, listing, options)
    if not adapter.is_adapter(listing):
        files.require_model(repo.id, listing)
    wanted = hub.describe_files(repo, commit, files.select_wanted(listing))
    return Snapshot(cache.locate_snapshot(repo.id, commit), wanted, repo.id, commit)


def _select_gguf(repo: Repo, commit: str, listing: Mapping[str, "Sibling"], options: Options) -> Snapshot:
    from sparkserve.checkpoint import hub

    wanted = {name: each for name, each in listing.items() if ".gguf" in name.lower() and files.is_inside(name)}
    described = hub.describe_files(repo, commit, wanted)
    try:
        return gguf_names.select_build(
            Snapshot(cache.locate_snapshot(repo.id, commit), described, repo.id, commit), repo.quant
        )
    except gguf_names.UnclearQuant as error:
        return quants.choose_build(error.choices, options)


def is_offline(options: Options) -> bool:
    return options.offline or cache.is_offline_by_environment()


def explain_not_cached(repo: Repo) -> InputError:
    state = "is only partly" if cache.list_candidates(repo) else "is no folder here and is not"
    return InputError(
        f"{repo} {state} in the cache at {cache.locate_root()}, and sparkserve is offline.",
        f"With a network, and without --offline and HF_HUB_OFFLINE, run: sparkserve pull {repo}",
        code="not-cached",
    )
