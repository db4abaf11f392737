"""Fills the Hugging Face cache with a snapshot.

huggingface_hub starts a file afresh after an interruption. This writes the same layout and carries on where it stopped.
"""

import contextlib
import os
import shutil
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from sparkserve import disk
from sparkserve.checkpoint import cache, edits, files, outages
from sparkserve.checkpoint.reference import Repo
from sparkserve.core.checkpoint import Snapshot
from sparkserve.core.errors import SparkserveError
from sparkserve.core.units import MIB, size

Advance = Callable[[int], None]
# Called a few times a second while only weights are left, with their bytes to come. Raising stops the download.
Meanwhile = Callable[[int], None]

_SPARE_BYTES = 64 * MIB
_LARGEST_OVER_HTTP = 50 * 10**9
_STREAMS = 8
_STALL_SECONDS = 20
_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class _Transfer:
    """The progress callback and the signals that the threads of one download share."""

    advance: Advance
    arrived: threading.Event  # set once any bytes have arrived, so the network did work
    stop: threading.Event


def count_bytes_left(snapshot: Snapshot) -> int:
    return _count_bytes_left(snapshot, files.list_missing(snapshot))


def _count_bytes_left(snapshot: Snapshot, names: list[str]) -> int:
    blobs = {locate_blob(snapshot, name): snapshot.files[name].size for name in names}
    return sum(
        max(0, total - max(files.read_disk_size(blob), files.read_disk_size(locate_partial(blob)), 0))
        for blob, total in blobs.items()
    )


def fetch(snapshot: Snapshot, advance: Advance = lambda _: None, meanwhile: Meanwhile | None = None) -> None:
    """Download a snapshot's missing files into the cache. Weights come last, so a snapshot with them all is whole."""
    names = files.list_missing(snapshot)
    if not names:
        return
    arrived = threading.Event()

    def count(amount: int) -> None:
        arrived.set()
        advance(amount)

    def fetch_file(name: str, stop: threading.Event) -> None:
        _fetch_file(snapshot, name, _Transfer(count, arrived, stop))

    weights = [name for name in names if files.is_weights(name)]
    try:
        _require_space(snapshot)
        snapshot.folder.mkdir(parents=True, exist_ok=True)
        protect_snapshot(snapshot)
        _run_in_threads([name for name in names if name not in weights], fetch_file)
        _run_in_threads(weights, fetch_file, lambda: meanwhile and meanwhile(_count_bytes_left(snapshot, weights)))
    except OSError as error:
        fix = "Make room or fix the permissions, or point HF_HUB_CACHE elsewhere. The download will resume."
        raise SparkserveError(f"Cannot write to {cache.locate_root()}: {error.strerror}.", fix, code="disk") from None


def record_refs(snapshot: Snapshot, repo: Repo) -> None:
    """Write the cache refs by which other tools find a whole snapshot offline. A ref that exists is left alone."""
    protect_snapshot(snapshot)
    if not repo.is_at(str(snapshot.commit)):
        _add_ref(snapshot, repo.revision or "main")


def protect_snapshot(snapshot: Snapshot) -> None:
    """Give a snapshot a ref of its own, since `hf cache prune` deletes those that have none."""
    _add_ref(snapshot, f"sparkserve-{snapshot.commit}")


def _add_ref(snapshot: Snapshot, name: str) -> None:
    """Write a ref to a snapshot, unless the ref exists or the snapshot's folder does not.

    huggingface_hub takes a ref to a missing snapshot for a corrupt cache.
    """
    ref = snapshot.folder.parent.parent / "refs" / name
    with contextlib.suppress(OSError):
        if snapshot.commit and snapshot.folder.is_dir() and not ref.exists():
            disk.write(ref, snapshot.commit)


def locate_blob(snapshot: Snapshot, name: str) -> Path:
    file = snapshot.files[name]
    blob_name = str(file.hash) if files.has_hash(file) else disk.digest_key((snapshot.commit, name))
    return snapshot.folder.parent.parent / "blobs" / blob_name


def locate_partial(blob: Path) -> Path:
    """Return the path of a blob's unfinished download."""
    return blob.with_suffix(".incomplete")


def locate_lock(repo: str, blob: Path) -> Path:
    """Return the path of a blob's lock, the same one that huggingface_hub takes."""
    return cache.locate_root() / ".locks" / cache.locate_repo(repo).name / f"{blob.name}.lock"


def _run_in_threads(
    names: list[str], work: Callable[[str, threading.Event], None], poll: Callable[[], object] = lambda: None
) -> None:
    """Run `work` on each name in a few threads and `poll` in this one, stop at the first error, and raise it.

    They are daemon threads: an executor would keep Ctrl-C waiting for a stalled stream or another process's lock.
    """
    waiting, stop = iter(names), threading.Event()
    errors: list[Exception] = []

    def run() -> None:
        try:
            while not stop.is_set() and (name := next(waiting, None)):
                work(name, stop)
        except Exception as error:
            errors.append(error)
            stop.set()

    threads = [threading.Thread(target=run, daemon=True) for _ in names[:_STREAMS]]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(_POLL_SECONDS)
            while thread.is_alive():
                poll()
                thread.join(_POLL_SECONDS)
    finally:
        stop.set()
    if errors:
        raise errors[0]


def _require_space(snapshot: Snapshot) -> None:
    cache.locate_root().mkdir(parents=True, exist_ok=True)
    need, free = count_bytes_left(snapshot), shutil.disk_usage(cache.locate_root()).free
    if need + _SPARE_BYTES > free:
        raise SparkserveError(
            f"{snapshot.label} needs {size(need)} more of disk space, and {cache.locate_root()} has {size(free)} free.",
            "Free some space (see sparkserve list, and sparkserve prune), or point HF_HUB_CACHE at a larger disk.",
            code="disk-full",
        )


def _fetch_file(snapshot: Snapshot, name: str, transfer: _Transfer) -> None:
    """Download one file into its blob, check its hash, and link it into the snapshot."""
    import filelock

    blob, link, file = locate_blob(snapshot, name), snapshot.folder / name, snapshot.files[name]
    if _should_use_xet(name, file.size):
        from sparkserve.checkpoint import hub

        outages.retry_while_busy(lambda: hub.download(snapshot, name, cache.locate_root()), outages.DOWNLOAD_SECONDS)
        if files.has_wrong_hash(link, file):
            raise _discard_file(snapshot, name, link)
        transfer.advance(file.size)
        return
    lock = locate_lock(str(snapshot.repo), blob)
    for folder in (blob.parent, link.parent, lock.parent):
        folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(lock):
        _keep_damaged_text(link)
        is_changed = edits.is_editable(name) and blob.is_file() and files.has_wrong_hash(blob, file)
        if is_changed or files.read_disk_size(blob) != file.size:
            received = _receive_file(snapshot, name, locate_partial(blob), transfer)
            if transfer.stop.is_set():
                return
            if files.has_hash(file) and received != file.hash:
                raise _discard_file(snapshot, name, locate_partial(blob))
            _detach_edits(blob, name)
            locate_partial(blob).replace(blob)
        link.unlink(missing_ok=True)
        link.symlink_to(os.path.relpath(blob, link.parent))


def _discard_file(snapshot: Snapshot, name: str, path: Path) -> SparkserveError:
    """Delete a file that arrived with the wrong hash, and any link to it at `path`. Return the error to raise."""
    path.resolve().unlink()
    path.unlink(missing_ok=True)
    message = f"{name} of {snapshot.label} arrived with the wrong hash, and was discarded."
    return SparkserveError(message, "Run this again. If it recurs, suspect the proxy or mirror.", code="hash")


def _should_use_xet(name: str, length: int) -> bool:
    """Return True if huggingface_hub should download this file with Xet, in place of our own HTTP.

    Xet does not resume, so it is used only where it is needed or the user has asked for it.
    """
    is_asked_for = cache.is_switched_on("HF_XET_HIGH_PERFORMANCE")
    return length > _LARGEST_OVER_HTTP or (is_asked_for and files.is_weights(name))


def _keep_damaged_text(path: Path) -> None:
    """Copy a damaged text file to NAME.damaged before it is repaired.

    A slip in an editor can look like a download that was cut.
    """
    if not files.is_weights(path.name) and files.read_disk_size(path) > 0:
        shutil.copyfile(path, path.with_name(f"{path.name}.damaged"))


def _detach_edits(blob: Path, name: str) -> None:
    """Give each commit that links to an edited blob a copy of its own, before the blob is replaced.

    Commits share a blob, and an editor writes through the link.
    """
    for folder in (blob.parent.parent / "snapshots").iterdir():
        link = folder / name
        if link.is_symlink() and link.resolve() == blob.resolve() and edits.is_whole_text(link):
            copy = shutil.copy2(blob, link.with_name(f".{link.name}.edited"))
            Path(copy).replace(link)


def _receive_file(snapshot: Snapshot, name: str, partial: Path, transfer: _Transfer) -> str:
    """Append the rest of a file to its partial download, with backoff when the network fails, and return its hash.

    It is hashed as it arrives, so that no start waits for gigabytes to be read again.
    """
    from sparkserve.checkpoint import hub

    total, backoff = snapshot.files[name].size, outages.Backoff(outages.DOWNLOAD_SECONDS)
    with partial.open("ab" if files.read_disk_size(partial) <= total else "wb") as target:
        digest = files.hash_file(partial, snapshot.files[name], total)
        while (start := target.tell()) < total and not transfer.stop.is_set():
            try:
                for chunk in hub.stream(snapshot, name, start, total, _STALL_SECONDS):
                    digest.update(chunk)
                    transfer.advance(target.write(chunk))
                    if transfer.stop.is_set():
                        break
            except outages.Unreachable as error:
                if target.tell() > start:
                    backoff = outages.Backoff(outages.DOWNLOAD_SECONDS)
                target.flush()
                try:
                    backoff.wait(error, was_reached=transfer.arrived.is_set())
                except outages.Unreachable:
                    message = f"The download stopped, and what arrived is kept. {error.message}"
                    raise outages.Unreachable(message, error.fix, code=error.code) from None
    return digest.hexdigest()
