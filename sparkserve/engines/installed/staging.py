"""The folders that sparkserve installs into. One takes its final name only once it is whole."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

_MARK = ".sparkserve"


def is_own(folder: Path) -> bool:
    """Return True if a folder among sparkserve's engines was built by it, and not put there by the user."""
    with contextlib.suppress(OSError):  # environments of earlier releases have no mark
        is_ours = (folder / _MARK).exists() or b"relocatable = true" in (folder / "pyvenv.cfg").read_bytes()
        return is_ours and not folder.is_symlink()
    return False


def locate_staging(target: Path) -> Path:
    """Return the hidden folder in which an environment lies while it is being built or deleted."""
    return target.with_name(f".{target.name}")


@contextlib.contextmanager
def stage_folder(target: Path) -> Iterator[Path]:
    """Yield a staging folder, which becomes `target` if the block succeeds and is deleted otherwise."""
    folder = locate_staging(target)
    shutil.rmtree(folder, ignore_errors=True)  # of an install that was killed
    folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield folder
        (folder / _MARK).touch()
        shutil.rmtree(target, ignore_errors=True)  # it no longer works, or we would not be here
        folder.rename(target)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
