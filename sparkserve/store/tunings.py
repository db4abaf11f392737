"""What `tune` tried and what won, in a file for each checkpoint, GPU, engine release and workload."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, get_args

from msgspec import Struct

from sparkserve import disk
from sparkserve.core.fidelity import Fidelity, PassageScores
from sparkserve.core.options import Workload
from sparkserve.core.plan import Facts
from sparkserve.store import formats, history

_VERSION = 1


@dataclass(frozen=True)
class Trial:
    """One set of settings that `tune` tried."""

    setup: str  # a digest of the load and the baseline
    changes: dict[str, Any]  # none for the baseline
    start: int = 1  # 2 for the fresh start that confirms a leader
    outcome: Literal["measured", "crashed", "wrong", "cut"] = "cut"
    rates: tuple[float, ...] = ()  # output tokens a second, for each repeat
    check: str = "skipped"  # the output check's verdict
    kernels: dict[str, str] = field(default_factory=dict)  # as the log named them
    detail: str = ""
    seconds: float = 0
    readings: tuple[PassageScores, ...] = ()  # of the first baseline, in a search that may try lossy settings
    fidelity: Fidelity | None = None  # to those readings


class TunedSetup(Struct, frozen=True):
    """The baseline's settings that decide which plans a result applies to."""

    gpus: int
    dummy: bool  # the weights were random, so the answers were not checked
    speculation: str | None
    users: int | None
    quantize: str | None = None


class Winner(Struct, frozen=True):
    changes: dict[str, Any]
    goal: str
    workload: str  # the load, in words
    gain: float  # a fraction, as is the noise
    noise: float
    circumstances: TunedSetup
    fidelity: Fidelity | None = None  # if a change is lossy


@dataclass(frozen=True)
class Tuning:
    """The stored file of trials, and their winner."""

    winner: Winner | None = None
    trials: tuple[Trial, ...] = ()
    about: str = ""
    version: int = _VERSION


def locate_file(facts: Facts, workload: Workload | None = None) -> Path:
    """Return a tuning's file. Other revisions and releases share its folder, so that an upgrade is noticed."""
    snapshot, gpus = facts.checkpoint.snapshot, facts.machine.gpus
    family = snapshot.source, gpus[0].name if gpus else "CPU", facts.engine.name
    folder = disk.locate_state_folder() / "tunings" / disk.digest_key(family)
    return folder / (workload or "") / history.locate_lesson(facts).name


def read(facts: Facts, workload: Workload | None = None) -> Tuning:
    return _read_file(locate_file(facts, workload))


def find_outdated(facts: Facts, workload: Workload | None) -> Tuning | None:
    """Return the latest winner for another revision or release, unless this one has been tuned too."""
    path = locate_file(facts, workload)
    others = [] if path.exists() else sorted(path.parent.glob("*.json"), key=lambda other: -other.stat().st_mtime)
    return next((tuning for tuning in map(_read_file, others) if tuning.winner), None)


def list_tuned_workloads(facts: Facts) -> list[Workload | None]:
    """Return the workloads that have a winner. None stands for the plan with no workload."""
    if not locate_file(facts).parent.exists():
        return []
    return [workload for workload in (None, *get_args(Workload)) if read(facts, workload).winner]


def write(facts: Facts, tuning: Tuning, workload: Workload | None = None) -> None:
    about = f"{facts.checkpoint.snapshot.label} with {facts.engine_label}"
    formats.write_state(locate_file(facts, workload), replace(tuning, about=about))


def forget(facts: Facts, workload: Workload | None) -> None:
    """Delete a model's tunings for every revision and release, and for every workload unless one is given."""
    for path in locate_file(facts, workload).parent.rglob("*.json"):
        _read_file(path)  # refuses a later format
        path.unlink()


def _read_file(path: Path) -> Tuning:
    return formats.read_state(path, Tuning, _VERSION)
