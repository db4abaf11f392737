"""The hidden folder in which a build is made. It takes the build's name only once it is whole."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from sparkserve import disk
from sparkserve.checkpoint import cache, download, files
from sparkserve.core.errors import InputError, SparkserveError, warn
from sparkserve.core.finding import Finding
from sparkserve.core.units import MIB, size
from sparkserve.quantize.job import BuildPart
from sparkserve.quantize.preview import BuildPreview

_SPARE_BYTES = 64 * MIB


@dataclass(frozen=True)
class StagedBuild:
    target: Path

    @property
    def folder(self) -> Path:
        return self.target.with_name(f".{self.target.name}.unfinished")

    @property
    def work(self) -> Path:
        """Return the folder of what the worker is told and tells, which no finished build has."""
        return self.folder / ".work"

    def has(self, part: BuildPart) -> bool:
        return (self.folder / part.name).exists()

    def drop_if_other(self, identity: str) -> None:
        """Delete what an earlier run left, unless it was making the very same build."""
        mark = self.work / "identity"
        if not os.path.lexists(self.folder) or (mark.is_file() and mark.read_text() == identity):
            return
        if self.folder.is_symlink() or not (self.work.is_dir() or not any(self.folder.iterdir())):
            message = f"{self.folder} is in the way, and is not a build that sparkserve has begun."
            raise InputError(message, "Move or delete it, or give another -o.", code="output-exists")
        message = "An unfinished build from another source, recipe or text was there, so this one starts afresh."
        warn(Finding("note", "build-restarted", message))
        shutil.rmtree(self.folder)

    def begin(self, identity: str) -> None:
        self.work.mkdir(parents=True, exist_ok=True)
        disk.write(self.work / "identity", identity)

    def publish(self) -> None:
        require_free_name(self.target)
        (self.work / "job.json").unlink()  # it holds the user's calibration text
        self.folder.rename(self.target)
        shutil.rmtree(self.target / self.work.name)


def check_target(preview: BuildPreview) -> None:
    """Raise InputError if the build's folder is taken, or lies where it would change the source."""
    target, snapshot = preview.folder, preview.source.snapshot
    for place, what in ((snapshot.folder, "the source's folder"), (cache.locate_root(), "the Hugging Face cache")):
        if target.resolve().is_relative_to(place.resolve()):
            message = f"{target} lies in {what}, which a build never changes."
            raise InputError(message, "Give another folder with -o.", code="output-in-source")
    require_free_name(target)
    if not (parent := _find_existing(target.parent)).is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        raise InputError(f"{parent} is not a folder that you may write to.", "Give another folder with -o.")


def require_free_name(target: Path) -> None:
    if os.path.lexists(target):
        fix = "Give a new folder with -o, or delete that one first."
        raise InputError(f"{target} exists already, and a build replaces nothing.", fix, code="output-exists")


def check_disk(preview: BuildPreview) -> None:
    """Raise if the disk cannot hold the rest of the build, with the download if that goes to the same disk."""
    staged, snapshot = StagedBuild(preview.folder), preview.source.snapshot
    done = sum(max(files.read_disk_size(staged.folder / part.name), 0) for part in preview.job.parts)
    needs = {"the build": preview.bytes - done}
    if preview.calibration and not (staged.work / "scales.json").exists():
        # The tool writes a copy of the experts, one by one. It is deleted before the weights are converted.
        parts = preview.source.checkpoint.weights
        needs = {"the build and its calibration": max(preview.bytes - done, 2 * parts.experts)}
    place = _find_existing(staged.target.parent)
    if snapshot.repo and _find_existing(cache.locate_root()).stat().st_dev == place.stat().st_dev:
        needs["the download"] = download.count_bytes_left(snapshot)
    if sum(needs.values()) + _SPARE_BYTES > (free := shutil.disk_usage(place).free):
        listed = " and ".join(f"{size(count)} for {what}" for what, count in needs.items() if count)
        fix = "Free some space (see sparkserve prune), or give -o a folder on another disk."
        raise SparkserveError(f"{place} has {size(free)} free, and this needs {listed}.", fix, code="disk-full")


def _find_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.lexists(each))
