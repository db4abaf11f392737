"""The snapshots that inspect, diff and verify look at."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sparkserve.checkpoint import cache, files, reference
from sparkserve.checkpoint.reference import Repo
from sparkserve.core.checkpoint import Snapshot
from sparkserve.core.errors import InputError
from sparkserve.resolve import entries, models, pinned


def as_typed(name: str, values: Mapping[str, Any]) -> Snapshot:
    """What `up` would serve, except that a branch or tag after the name means what the Hub has there now."""
    model, options = entries.resolve(name, values)
    repo = reference.parse(model)
    if isinstance(repo, Path):
        return files.in_folder(repo)
    found, offline = pinned.known(repo), models.is_offline(options)
    if "@" in name and name not in entries.names() and not (found and repo.is_at(found.commit)):
        return models.snapshot(model, options) if offline else models.upstream(repo, options)
    if found and offline:
        pinned.require_whole(found)
    return found or models.upstream(repo, options)


def on_disk(name: str) -> Snapshot:
    """What `up` would serve, however little of it is here."""
    repo = reference.parse(entries.resolve(name, {})[0])
    if isinstance(repo, Path):
        return files.in_folder(repo)
    return pinned.known(repo) or _partial(repo)


def _partial(repo: Repo) -> Snapshot:
    found = next((cache.partial(repo.id, commit) for commit in cache.candidates(repo)), None)
    if not found or not {files.CONFIG, files.INDEX} <= found.files.keys():
        message = f"{repo} is no folder here, and is not wholly in the cache at {cache.root()}."
        raise InputError(message, f"Run: sparkserve pull {repo}", code="not-cached")
    return found
