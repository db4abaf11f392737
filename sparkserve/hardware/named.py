"""The hardware profiles, and machines saved by `sparkserve hardware --json`."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import msgspec
from msgspec import Struct

from sparkserve import disk
from sparkserve.catalog import profiles
from sparkserve.core.errors import InputError, suggest
from sparkserve.core.machine import Gpu, Machine
from sparkserve.core.units import GIB


class Profile(Struct, frozen=True):
    name: str
    title: str
    total_gib: float
    source: str
    allowance_gib: float = 0  # in use on an idle machine
    sm: int | None = None
    matches: str | None = None
    unified: bool = False
    bandwidth_gb_s: float | None = None
    tflops: float | None = None  # the peak of dense BF16 arithmetic
    driver: str | None = None  # the branch that such a machine ships with
    cuda: str | None = None  # the newest that this driver runs
    images: Mapping[str, str] = {}  # an engine's own image with no tag gets that of the default release
    lends_images: bool = False  # to machines whose own profile names none
    container_runtime: str | None = None  # where Docker reaches the GPU only through one
    rdma: bool = False  # every such machine has an RDMA link

    def build_machine(self) -> Machine:
        total, free = int(self.total_gib * GIB), int((self.total_gib - self.allowance_gib) * GIB)
        gpus = (Gpu(self.title, self.sm, total, free, bandwidth_gb_s=self.bandwidth_gb_s),) if self.sm else ()
        machine = Machine(self.title, gpus, total, free, self.unified, self.driver, self.cuda, profile=self.name)
        return _assume_driver(machine)


class Chip(Struct, frozen=True):
    """What all GPUs of one compute capability share."""

    first_cuda: str = "0"
    first_nvcc: str = "12.0"


def find_chip(sm: int | None) -> Chip | None:
    """Return what is known of a compute capability, or None if neither profiles/chips nor a hardware profile has it."""
    documents = profiles.load_by_name("chips").values()
    chips = {int(key): chip for document in documents for key, chip in document["sm"].items()}
    if sm in chips:
        return Chip(**chips[sm])
    return Chip() if any(profile.sm == sm for profile in load_profiles().values()) else None


def find_profile(machine: Machine) -> Profile | None:
    return load_profiles().get(machine.profile or "")


def list_images(machine: Machine) -> Mapping[str, str]:
    """Return the default container image of each engine on a machine."""
    if (own := find_profile(machine)) and own.images:
        return own.images
    lenders = (each for each in reversed(load_profiles().values()) if each.lends_images)
    return next((each.images for each in lenders if bool(each.sm) == bool(machine.gpus)), {})


def load_profiles() -> dict[str, Profile]:
    loaded = profiles.load_by_name("hardware")
    return {name: msgspec.convert(document | {"name": name}, Profile) for name, document in loaded.items()}


def match_profile(gpu_name: str, sm: int) -> Profile | None:
    known = reversed(load_profiles().values())
    return next((p for p in known if p.matches and p.sm == sm and re.search(p.matches, gpu_name)), None)


def load_machine(name: str, folder: Path = Path()) -> Machine:
    """Return the machine that a profile's name, or the path of a saved description, stands for."""
    known = load_profiles()
    if name.lower() in known:
        return known[name.lower()].build_machine()
    path = folder / os.path.expanduser(name)
    if not path.exists():
        raise InputError(f"{name} is neither a hardware profile nor a file.", suggest(name, known))
    fix = "Write it again with: sparkserve hardware --json > FILE"
    try:
        saved = msgspec.json.decode(disk.read_text(path), type=Machine)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path} does not describe a machine: {error}.", fix) from None
    if saved.total_bytes <= 0 or not 0 <= saved.free_bytes <= saved.total_bytes:
        raise InputError(f"The memory figures in {path} are impossible.", fix)
    return _assume_driver(saved)


def _assume_driver(machine: Machine) -> Machine:
    """Give a described machine that names no driver the first branch for CUDA 13."""
    is_unknown = machine.gpus and not (machine.driver or machine.cuda)
    return replace(machine, driver="580", cuda="13.0") if is_unknown else machine


def make_idle(machine: Machine) -> Machine:
    """Return the machine with nothing running on it: free is its total, less the allowance of its profile."""
    profile = find_profile(machine)
    allowance = int(profile.allowance_gib * GIB) if profile else 0
    return machine.with_memory(free=machine.total_bytes - min(allowance, machine.total_bytes // 8))
