"""Finds the snapshot that a folder or repo id means by itself, with no regard to pins, and reads it."""

from pathlib import Path

from sparkserve.checkpoint import adapter, cache, files, read, reference
from sparkserve.checkpoint.reference import Repo
from sparkserve.core.checkpoint import Checkpoint, Snapshot
from sparkserve.core.errors import InputError
from sparkserve.core.options import Options
from sparkserve.core.rules import Rulebook


def load_checkpoint(model: str, options: Options, rulebook: Rulebook) -> Checkpoint:
    return read.read_checkpoint(find_snapshot(model, options), rulebook.config_defaults)


def find_snapshot(model: str, options: Options) -> Snapshot:
    """Return a folder's snapshot, or a repo's: a complete one in the cache, or else the Hub's."""
    named = reference.parse(model, options.project.folder)
    if isinstance(named, Path):
        return files.read_folder(named)
    return refuse_adapter(cache.find_complete(named) or fetch_upstream(named, options))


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
    repo = Repo(repo.id, commit) if commit and repo.is_at(commit) else repo
    commit, listing = hub.fetch_listing(repo)
    if not adapter.is_adapter(listing):
        files.require_model(repo.id, listing)
    wanted = hub.describe_files(repo, commit, files.select_wanted(listing))
    return Snapshot(cache.locate_snapshot(repo.id, commit), wanted, repo.id, commit)


def is_offline(options: Options) -> bool:
    return options.offline or cache.is_offline_by_environment()


def explain_not_cached(repo: Repo) -> InputError:
    state = "is only partly" if cache.list_candidates(repo) else "is no folder here and is not"
    return InputError(
        f"{repo} {state} in the cache at {cache.locate_root()}, and sparkserve is offline.",
        f"With a network, and without --offline and HF_HUB_OFFLINE, run: sparkserve pull {repo}",
        code="not-cached",
    )
