"""Finds the snapshot that a MODEL argument means, and reads it."""

from pathlib import Path

from sparkserve.checkpoint import cache, files, read, reference
from sparkserve.checkpoint.reference import Repo
from sparkserve.core.checkpoint import Checkpoint, Snapshot
from sparkserve.core.errors import InputError
from sparkserve.core.rules import Rulebook
from sparkserve.resolve.options import Options


def checkpoint(model: str, options: Options, rulebook: Rulebook) -> Checkpoint:
    return read.checkpoint(snapshot(model, options), rulebook.config_defaults)


def snapshot(model: str, options: Options) -> Snapshot:
    """A repo resolves to one commit: a complete one in the cache, or else the Hub's."""
    named = reference.parse(model)
    if isinstance(named, Path):
        return files.in_folder(named)
    offline = options.offline or cache.offline_by_environment()
    if found := _cached(named):
        return found
    if offline:
        raise _not_cached(named)
    from sparkserve.checkpoint import hub

    return hub.snapshot(named)


def _cached(repo: Repo) -> Snapshot | None:
    commit = cache.commit_for(repo)
    # A cache that was filled by commit has no refs.
    commits = [commit] if commit else [] if repo.revision else cache.commits(repo.id)
    return next(filter(None, (cache.snapshot(repo.id, commit) for commit in commits)), None)


def _not_cached(repo: Repo) -> InputError:
    return InputError(
        f"{repo} is no folder here and is not wholly in the cache at {cache.root()}, and sparkserve is offline.",
        "Run this once with a network, without --offline and HF_HUB_OFFLINE; or give a local folder.",
        code="not-cached",
    )
