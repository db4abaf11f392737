"""Which snapshots of the Hugging Face cache are sparkserve's own, and deleting them without touching any other.

A snapshot is a folder of links into its repo's blobs, and commits that have the same file share its blob. Each
GGUF build in a snapshot is an item of its own, and their projector goes with the last of them.
"""

import contextlib
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from sparkserve.checkpoint import cache, download, files, gguf_names
from sparkserve.core.checkpoint import Snapshot, is_projector
from sparkserve.core.errors import SparkserveError
from sparkserve.library.cleanup.items import Item
from sparkserve.store import ledger
from sparkserve.store.ledger import Download

_NOT_DOWNLOADED = "sparkserve has no record of downloading it"
_SHARED = "another tool has downloaded it too"


def list_snapshots(repos: Collection[str] | None = None) -> list[Item]:
    """Return the cached snapshots of these repos, or of all."""
    repos = cache.list_repos() if repos is None else sorted(repos)
    return [item for repo in repos for commit in cache.list_commits(repo) for item in _describe_snapshot(repo, commit)]


def is_build(item: Item, tag: str | None) -> bool:
    """Return True if an item is a GGUF build that a QUANT may mean."""
    return bool(item.quant) and (tag == item.quant or gguf_names.has_build(item.files, tag))


def measure_deletions(items: Sequence[Item], pinned: Sequence[Snapshot]) -> list[Item]:
    """Return the items with what each frees if deleted in this order. A shared blob counts for the last."""
    measured, gone = [], set[Path]()
    for item in items:
        ours = _read_claimed(item, gone)
        edits = _list_edits(ours, item)
        gone |= {item.path / name for name in ours.files} - edits
        freed = sum(_measure_files(_list_blob_files(blob)) for blob in _list_unshared_blobs(ours, gone, pinned))
        measured.append(replace(item, bytes=freed, shared_bytes=max(item.bytes - freed, 0), edits=tuple(sorted(edits))))
    return measured


def delete_snapshot(item: Item, pinned: Sequence[Snapshot]) -> None:
    """Delete a snapshot, but for the blobs that `pinned` ones need.

    At every step the cache is sound, and doing it again finishes the work.
    """
    ours, top, is_last = _read_claimed(item), item.path.parent.parent, not _list_others(item)
    links = {item.path / name for name in ours.files} - _list_edits(ours, item)
    for ref in list(top.glob("refs/**/*")) if is_last else ():
        if ref.is_file() and ref.read_bytes().strip() == item.version.encode():
            ref.unlink()
    # The weights go first, so that what is left never passes for a whole model.
    for link in sorted(links, key=lambda link: (not files.is_weights(link.name), link)):
        link.unlink(missing_ok=True)
    for blob in _list_unshared_blobs(ours, links, pinned):
        with _hold_blob(item, blob):
            _delete_blob(blob)
    for heir in pinned:
        _hand_over_blobs(ours, heir)
    for folder in (*_list_folders(item.path), top / "snapshots", *_list_folders(top / "refs"), top / "blobs", top):
        with contextlib.suppress(OSError):  # it goes only if it is empty
            folder.rmdir()
    _forget_claimed(ours, is_last)


def _forget_claimed(ours: Snapshot, is_last: bool) -> None:
    record = ledger.read(Download, str(ours.folder))
    if is_last or not (left := {name: file for name, file in record.files.items() if name not in ours.files}):
        ledger.forget(Download, str(ours.folder))
    else:
        linked = {name: time for name, time in record.linked.items() if name in left}
        ledger.write(structs.replace(record, files=left, linked=linked))


def _describe_snapshot(repo: str, commit: str) -> Iterator[Item]:
    """Yield an item for each GGUF build of a snapshot, and one for the rest unless the builds are all of it."""
    folder = cache.locate_snapshot(repo, commit).resolve()
    record, present = ledger.read(Download, str(folder)), cache.list_entries(folder)
    known = {*present, *record.files}
    projectors = {*filter(is_projector, known)}
    builds = gguf_names.list_builds(known, is_repo=True, is_partial=True)
    groups = {each.tag: {*each.parts, *projectors} for each in builds}
    if (rest := known.difference(*groups.values())) or not groups:
        groups[""] = rest
    for quant, names in groups.items():
        ours, here = Snapshot(folder, record.files, repo, commit, quant or None), names.intersection(present)
        partial = (download.locate_partial(download.locate_blob(ours, name)) for name in names - here)
        size = _measure_files([*(folder / name for name in here), *partial])
        own = names - projectors if quant else names
        spared = _explain_sparing(record, own, own & here)
        item = Item("snapshot", ours.label, folder, size, spared=spared, owner=repo, version=commit)
        yield replace(item, quant=quant, files=frozenset(names))


def _explain_sparing(record: Download, known: Collection[str], names: Collection[str]) -> str:
    """Return why some files of a snapshot, of which `names` are there, are not sparkserve's to delete, or "".

    A config that another tool had read first does not make the weights that tool's.
    """
    is_unclaimed = bool(known) and record.files.keys().isdisjoint(known)
    if not record.key or is_unclaimed or any(files.is_weights(name) for name in record.found if name in known):
        return _NOT_DOWNLOADED
    folder = Path(record.key)
    links = {name: cache.read_link_time(folder / name) for name in names if name not in record.found}
    is_joined = any(time and record.linked.get(name, 0) not in (None, time) for name, time in links.items())
    # huggingface_hub writes this when it is asked for a whole snapshot, even if all the files are there.
    is_asked_for = (folder.parent.parent / "trees" / f"{folder.name}.json").exists()
    return _SHARED if is_joined or is_asked_for else ""


def _read_claimed(item: Item, gone: Collection[Path] = ()) -> Snapshot:
    """Return an item's files that sparkserve downloaded, without a projector that another build still needs."""
    is_shared = any(gguf_names.is_part(name) and item.path / name not in gone for name in _list_others(item))
    claimed = ledger.read(Download, str(item.path)).files.items()
    own = {name: file for name, file in claimed if name in item.files and not (is_shared and is_projector(name))}
    return Snapshot(item.path, own, item.owner, item.version)


def _list_others(item: Item) -> set[str]:
    """Return the files in an item's snapshot, or on their way there, that belong to other items."""
    return {*cache.list_entries(item.path), *ledger.read(Download, str(item.path)).files} - item.files


def _list_edits(ours: Snapshot, item: Item) -> set[Path]:
    """Return the files that the user has edited: those that are no links, and texts that differ from the Hub's."""

    def is_changed(name: str) -> bool:
        path, file = ours.folder / name, ours.files.get(name)
        if not path.is_symlink():
            return True
        if not file or files.is_weights(name) or not path.is_file():
            return False
        return path.stat().st_size != file.size or files.has_wrong_hash(path, file)

    return {ours.folder / name for name in cache.list_entries(ours.folder) if name in item.files and is_changed(name)}


def _list_unshared_blobs(ours: Snapshot, gone: Collection[Path], pinned: Sequence[Snapshot]) -> list[Path]:
    """Return the blobs that no link leads to but the `gone` ones, and that no pin or other download needs."""
    wanted = {download.locate_blob(each, name).name for each in pinned if each.repo == ours.repo for name in each.files}
    for folder in ours.folder.parent.iterdir():
        links = {folder / name for name in cache.list_entries(folder)}.difference(gone)
        wanted |= {link.readlink().name for link in links if link.is_symlink()}
        other = Snapshot(folder, ledger.read(Download, str(folder)).files, ours.repo, folder.name)
        wanted |= {download.locate_blob(other, name).name for name in other.files if folder / name not in gone}
    return sorted({blob for name in ours.files if (blob := download.locate_blob(ours, name)).name not in wanted})


def _hand_over_blobs(ours: Snapshot, heir: Snapshot) -> None:
    """Make a pin that needs these blobs a download that has begun, so that they go with it if it is never pulled.

    It gets no links yet, since one with all its weights would pass for a whole model.
    """
    missing = files.list_missing(heir) if heir.repo == ours.repo else []
    blobs = {download.locate_blob(ours, name) for name in ours.files}
    if any(download.locate_blob(heir, name) in blobs for name in missing):
        with contextlib.suppress(OSError), ledger.record_download(heir, missing):
            heir.folder.mkdir(exist_ok=True)
            download.protect_snapshot(heir)


@contextlib.contextmanager
def _hold_blob(item: Item, blob: Path) -> Iterator[None]:
    import filelock

    try:
        with filelock.FileLock(download.locate_lock(item.owner, blob), blocking=False):
            yield
    except filelock.Timeout:
        message = f"A file of {item.name} is being downloaded, so it was not deleted."
        raise SparkserveError(message, "When the download has ended, run: sparkserve prune", code="busy") from None


def _delete_blob(blob: Path) -> None:
    """Delete a blob. One from Xet is a link into a store that all repos share, which only the library can tidy."""
    stored = blob.parent / blob.readlink() if blob.is_symlink() else None
    for path in _list_blob_files(blob):
        path.unlink(missing_ok=True)
    if stored:
        with contextlib.suppress(ImportError):  # a release from before the store
            from huggingface_hub.utils._shared_blobs import sweep_shared_blob

            sweep_shared_blob(Path(os.path.normpath(stored)), cache_dir=blob.parents[2])


def _list_blob_files(blob: Path) -> list[Path]:
    return [blob, download.locate_partial(blob)]


def _measure_files(paths: Sequence[Path]) -> int:
    """Return the files' total size, counting two names for one blob once."""
    found = (path.stat() for path in paths if path.is_file())
    return sum({each.st_ino: each.st_size for each in found}.values())


def _list_folders(top: Path) -> list[Path]:
    """Return the folders under `top`, the deepest first and `top` last."""
    return [Path(folder) for folder, _, _ in os.walk(top, topdown=False)]
