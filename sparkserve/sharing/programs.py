"""Gives the programs of `command` entries their GPUs and memory, beside a gateway's models."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from sparkserve.core.entry_kinds import ProgramEntry
from sparkserve.core.errors import SparkserveError
from sparkserve.core.machine import VISIBLE
from sparkserve.core.units import MIB, size
from sparkserve.planning import fit
from sparkserve.sharing.allotments import Division, ProgramShare

_MARGIN, _MARGIN_BYTES = 1.1, 256 * MIB  # above a measured peak


def _share_out(entry: ProgramEntry, room: Mapping[int, int]) -> ProgramShare:
    """Return a program's share. It counts on every GPU, unless its `env` chooses some."""
    chosen = entry.options.env.get(VISIBLE, "").split(",")
    gpus, memory = tuple(gpu for gpu in room if str(gpu) in chosen) or tuple(room), entry.options.memory
    if isinstance(memory, int):
        return ProgramShare(entry, gpus, memory, "declared")
    if entry.peak_bytes is not None:
        wanted = int(_MARGIN * entry.peak_bytes) + _MARGIN_BYTES
        return ProgramShare(entry, gpus, min(wanted, *(room[gpu] for gpu in gpus)), "measured")
    # A resident cannot run alone. Until it is measured, the room is found smaller before each load.
    if entry.options.resident:
        return ProgramShare(entry, gpus, MIB, "unmeasured")
    return ProgramShare(entry, gpus, max(room[gpu] for gpu in gpus), "alone")


def add_to_division(division: Division, entries: Sequence[ProgramEntry]) -> Division:
    """Return the division with these programs. One that does not fit beside the residents is among its faults."""
    left = {gpu: division.room[gpu] - held for gpu, held in division.sum_resident_bytes().items()}
    programs, faults = {}, dict(division.faults)
    for entry in sorted(entries, key=lambda each: not each.options.resident):
        share = _share_out(entry, division.room)
        if share.least_bytes > (most := min(left[gpu] for gpu in share.gpus)):
            message = f"{share.name} needs {size(share.awake_bytes)}, and at most {size(max(most, 0))} can be freed."
            fix = "Lower its `memory`, or give a resident less."
            faults[share.name] = SparkserveError(message, fix, code=fit.NOT_TOGETHER)
            continue
        programs[share.name] = share
        left |= {gpu: left[gpu] - share.awake_bytes for gpu in share.gpus if share.resident}
    return replace(division, programs=programs, faults=faults)
