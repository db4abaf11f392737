"""Chooses among conda-forge's builds of llama.cpp, by the GPU and its driver."""

import re
from collections.abc import Iterable

from sparkserve.core.machine import Machine
from sparkserve.engines.installed.conda import CondaBuild

_OLDEST_SM_OF_CUDA_13 = 75


def choose_variants(builds: Iterable[CondaBuild], machine: Machine) -> dict[int, str]:
    """Return the best variant for the machine of each release that has one, such as cuda130, the newest first."""
    variants = {(int(each.version), each.build.partition("_")[0]) for each in builds if each.version.isdecimal()}
    ranked = sorted((number, rank, name) for number, name in variants if (rank := _rank_variant(name, machine)))
    return dict(reversed({number: name for number, _, name in ranked}.items()))


def _rank_variant(name: str, machine: Machine) -> tuple[int, ...] | None:
    """Rank a variant, the higher the better, or return None if it does not suit the machine."""
    if not machine.gpus:
        return (0,) if name == "cpu" else None
    if not (match := re.fullmatch(r"cuda(\d\d)(\d)", name)):
        return None
    cuda = int(match[1]), int(match[2])
    driver = machine.cuda_version or cuda
    if cuda[0] > driver[0] or (cuda[0] >= 13 and any(gpu.sm < _OLDEST_SM_OF_CUDA_13 for gpu in machine.gpus)):
        return None
    return cuda <= driver, *cuda  # an older driver of the same major version runs its native code, but not its PTX
