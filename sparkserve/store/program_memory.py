"""The memory that programs with no `memory` were seen to take."""

from pathlib import Path

from msgspec import Struct

from sparkserve import disk
from sparkserve.core.entry_kinds import ProgramEntry
from sparkserve.store import formats

VERSION = 1


class _Record(Struct):
    version: int = VERSION
    peak_bytes: dict[str, int] = {}  # by a digest of the config's path and all that the run depended on


def locate_record() -> Path:
    return disk.locate_state_folder() / "program-memory.json"


def find_peak(entry: ProgramEntry) -> int | None:
    return formats.read_state(locate_record(), _Record, VERSION).peak_bytes.get(_make_key(entry))


def record_peak(entry: ProgramEntry, count: int) -> None:
    with disk.hold_lock(locate_record()):
        record = formats.read_state(locate_record(), _Record, VERSION)
        record.peak_bytes[_make_key(entry)] = count
        formats.write_state(locate_record(), record)


def _make_key(entry: ProgramEntry) -> str:
    return disk.digest_key((str(entry.options.project.config), entry.launch))
