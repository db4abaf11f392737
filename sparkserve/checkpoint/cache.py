"""The Hugging Face cache on disk. This reads it directly: importing huggingface_hub would double a plan's time."""

import contextlib
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from sparkserve.checkpoint import files, gguf_names, headers
from sparkserve.checkpoint.reference import Repo, is_commit
from sparkserve.core.checkpoint import File, Snapshot, name_repo
from sparkserve.core.errors import InputError


def locate_root(env: Mapping[str, str] = os.environ) -> Path:
    home = env.get("HF_HOME") or f"{env.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    path = env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expanduser(os.path.expandvars(path))).absolute()


def is_offline_by_environment() -> bool:
    return is_switched_on("HF_HUB_OFFLINE" if os.environ.get("HF_HUB_OFFLINE") else "TRANSFORMERS_OFFLINE")


def is_switched_on(variable: str) -> bool:
    """Return True if an environment variable is true, as huggingface_hub reads its variables."""
    return os.environ.get(variable, "").upper() in ("1", "ON", "YES", "TRUE")


def locate_repo(repo: str) -> Path:
    return locate_root() / f"models--{repo.replace('/', '--')}"


def locate_snapshot(repo: str, commit: str) -> Path:
    return locate_repo(repo) / "snapshots" / commit


def list_repos() -> list[str]:
    return sorted(name_repo(path.name) for path in locate_root().glob("models--*"))


def list_commits(repo: str) -> list[str]:
    """List the cached commits of a repo, the newest download first."""
    folders = [path for path in locate_repo(repo).glob("snapshots/*") if is_commit(path.name) and path.is_dir()]
    return [path.name for path in sorted(folders, key=lambda path: (-path.stat().st_mtime, path.name))]


def list_entries(folder: Path) -> list[str]:
    """List the names of all the files and links in a snapshot's folder, broken links too."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def read_link_time(path: Path) -> int:
    """Return when a symlink itself was last written, in nanoseconds, or 0 if the path is no link."""
    return path.lstat().st_mtime_ns if path.is_symlink() else 0


def find_commit(repo: Repo) -> str | None:
    """Return the commit that a repo's revision names, as far as the cache knows."""
    revision = repo.revision or "main"
    if is_commit(revision):
        return revision
    with contextlib.suppress(OSError, UnicodeDecodeError):
        if is_commit(commit := (locate_repo(repo.id) / "refs" / revision).read_text("utf-8-sig").strip()):
            return commit
    if not re.fullmatch(r"[0-9a-f]{4,39}", revision):
        return None
    matches = [commit for commit in list_commits(repo.id) if commit.startswith(revision)]
    if len(matches) > 1:
        raise InputError(f"{repo} could be {' or '.join(commit[:12] for commit in matches)}.", "Give more digits.")
    return next(iter(matches), None)


def list_candidates(repo: Repo) -> list[str]:
    """List the cached commits that a repo's revision may mean, the likeliest first.

    A cache that was filled by commit has no refs, so `main` may mean any of them.
    """
    named, cached = find_commit(repo), list_commits(repo.id)
    others = cached if repo.revision in (None, "main") else []
    return list(dict.fromkeys([commit for commit in cached if commit == named] + others))


def find_complete(repo: Repo) -> Snapshot | None:
    """Return the likeliest cached snapshot of a repo that has its config and all its weights, or None."""
    if repo.quant:
        builds = [] if repo.quant == gguf_names.ANY_QUANT else find_gguf_builds(repo)
        return replace(builds[0], quant=repo.quant) if len(builds) == 1 else None
    return next(filter(None, (read_complete(repo.id, commit) for commit in list_candidates(repo))), None)


def find_gguf_builds(repo: Repo) -> list[Snapshot]:
    """Return the whole GGUF builds that a name means in the likeliest commit that has any, the smallest first."""
    for commit in list_candidates(repo):
        folder = locate_snapshot(repo.id, commit)
        names = [name for name in list_entries(folder) if gguf_names.is_gguf(name) and (folder / name).is_file()]
        found = {name: File((folder / name).stat().st_size, _read_blob_name(folder / name)) for name in names}
        builds = gguf_names.list_matches(gguf_names.list_builds(found, is_repo=True, is_partial=True), repo.quant)
        everything = Snapshot(folder, found, repo.id, commit)
        if whole := [gguf_names.take_build(everything, each) for each in builds if not each.missing]:
            return sorted(whole, key=lambda each: each.size)
    return []


def read_partial(repo: str, commit: str) -> Snapshot:
    """Return a snapshot with whichever of its files are in the cache."""
    folder = locate_snapshot(repo, commit)
    found = files.select_wanted(files.list_folder(folder)) if folder.is_dir() else {}
    # A blob is named by the hash of its content.
    return Snapshot(
        folder, {name: File(file.size, _read_blob_name(folder / name)) for name, file in found.items()}, repo, commit
    )


def read_complete(repo: str, commit: str) -> Snapshot | None:
    """Return a cached snapshot if its config and all its weights are here, or else None."""
    candidate = read_partial(repo, commit)
    found = candidate.files
    if not files.has_config(found) or (files.INDEX not in found and _lacks_a_shard(list(found))):
        return None
    try:
        return candidate if headers.list_shards(candidate) else None
    except InputError:
        return None


def _read_blob_name(path: Path) -> str | None:
    name = path.readlink().name if path.is_symlink() else ""
    return name if re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", name) else None


def _lacks_a_shard(names: list[str]) -> bool:
    """Return True if the names of the shards, such as 00001-of-00004, show that one is missing."""
    parts = [int(match[1]) for name in names if (match := re.search(r"-\d+-of-(\d+)\.(safetensors|bin)$", name))]
    return len(parts) < max(parts, default=0)
