"""The snapshots that inspect, diff and verify look at."""

from pathlib import Path

from sparkserve.checkpoint import cache, files
from sparkserve.checkpoint.reference import Repo
from sparkserve.core.checkpoint import Snapshot
from sparkserve.core.errors import InputError
from sparkserve.core.options import Options
from sparkserve.core.project import Project
from sparkserve.resolve import entries
from sparkserve.resolve.snapshots import pinned, unpinned


def find_as_typed(name: str, overrides: Options) -> Snapshot:
    """Return the snapshot that `up` would serve. A branch or tag after the name means the Hub's commit now."""
    model, options = entries.resolve_model(name, overrides)
    repo = pinned.parse_model(model, options)
    if isinstance(repo, Path):
        return unpinned.read_local(repo, options)
    return unpinned.refuse_adapter(_find_repo_as_typed(name, repo, options))


def _find_repo_as_typed(name: str, repo: Repo, options: Options) -> Snapshot:
    found, offline = pinned.find_known(repo, options.project), unpinned.is_offline(options)
    if "@" in name and name not in entries.list_names(options.project) and not (found and repo.is_at(found.commit)):
        held = Repo(repo.id, repo.revision, found.quant if found else repo.quant)
        return unpinned.find_snapshot(str(held), options) if offline else pinned.fetch_upstream(repo, options)
    if found and offline:
        pinned.require_whole(found)
    return found or pinned.fetch_unknown(repo, options)


def find_on_disk(name: str, project: Project) -> Snapshot:
    """Return the snapshot that `up` would serve, however little of it is here."""
    model, options = entries.resolve_model(name, Options(project=project))
    repo = pinned.parse_model(model, options)
    if isinstance(repo, Path):
        return unpinned.read_local(repo, options)
    return pinned.find_known(repo, project) or unpinned.choose_cached_quant(repo, options) or _find_partial(repo)


def _find_partial(repo: Repo) -> Snapshot:
    found = next((cache.read_partial(repo.id, commit) for commit in cache.list_candidates(repo)), None)
    if repo.quant or not found or not {files.CONFIG, files.INDEX} <= found.files.keys():
        message = f"{repo} is no folder here, and is not wholly in the cache at {cache.locate_root()}."
        raise InputError(message, f"Run: sparkserve pull {repo}", code="not-cached")
    return found
