"""The hardware that a plan is made for."""

import re
from dataclasses import dataclass, replace
from typing import Self

from sparkserve.core.units import GIB

VISIBLE = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class GpuProcess:
    """A process that holds memory on a GPU."""

    pid: int
    name: str
    used_bytes: int


@dataclass(frozen=True)
class Gpu:
    """One GPU, and its memory."""

    name: str
    sm: int
    total_bytes: int  # as CUDA reports it, which is what the engines multiply
    free_bytes: int
    index: int = 0  # in PCI order
    bandwidth_gb_s: float | None = None
    processes: tuple[GpuProcess, ...] = ()


@dataclass(frozen=True)
class Machine:
    """A host and its GPUs, detected or described."""

    name: str
    gpus: tuple[Gpu, ...]
    host_total_bytes: int
    host_free_bytes: int
    unified: bool = False  # the GPU draws on the host's memory
    driver: str | None = None
    cuda: str | None = None  # the newest CUDA that the driver runs
    profile: str | None = None
    detected: bool = False  # the GPUs are the ones that exist; a profile has as many as are asked for
    cpu_limit: int | None = None  # the cores that a process may use, where that is fewer than the host has

    @property
    def driver_assumed(self) -> bool:
        """Return True if the driver is a profile's, which names only the branch that its machine ships with."""
        return not self.detected and (self.driver or "").isdigit()

    @property
    def cuda_version(self) -> tuple[int, ...]:
        """Return the major and minor number of `cuda`, or () if there is no GPU or its driver is not known."""
        return tuple(map(int, re.findall(r"\d{1,9}", f"{self.cuda}.0")[:2])) if self.gpus and self.cuda else ()

    @property
    def sm(self) -> int | None:
        return min((gpu.sm for gpu in self.gpus), default=None)

    @property
    def total_bytes(self) -> int:
        return min((gpu.total_bytes for gpu in self.gpus), default=self.host_total_bytes)

    @property
    def free_bytes(self) -> int:
        return min((gpu.free_bytes for gpu in self.gpus), default=self.host_free_bytes)

    @property
    def shares_host_memory(self) -> bool:
        return self.unified or not self.gpus

    @property
    def cuda_context_bytes(self) -> int:
        """Return what CUDA takes of a discrete GPU before anything is loaded. It is less on the smaller chips."""
        return 0 if self.shares_host_memory else min(int(0.55 * GIB), self.total_bytes // 58)

    @property
    def host_reserve_bytes(self) -> int:
        """Return the memory that a plan leaves to the operating system."""
        return 8 * GIB if self.unified else min(2 * GIB, self.host_total_bytes // 10)

    @property
    def host_floor_bytes(self) -> int:
        """Return the available memory below which the host is about to freeze."""
        return self.host_reserve_bytes * 3 // 8

    def using(self, count: int) -> Self:
        """Return this machine with only its `count` freest GPUs."""
        if not self.detected:
            return replace(self, gpus=tuple(replace(gpu, index=n) for gpu in self.gpus[:1] for n in range(count)))
        freest = sorted(self.gpus, key=lambda gpu: -round(gpu.free_bytes / GIB))[:count]
        return replace(self, gpus=tuple(gpu for gpu in self.gpus if gpu in freest))

    def with_memory(self, total: int | None = None, free: int | None = None) -> Self:
        """Return this machine with other total or free bytes per GPU. A new total keeps the amount that is in use."""
        total, in_use = total or self.total_bytes, self.total_bytes - self.free_bytes
        free = max(total - in_use if free is None else free, 0)
        machine = replace(self, gpus=tuple(replace(gpu, total_bytes=total, free_bytes=free) for gpu in self.gpus))
        return replace(machine, host_total_bytes=total, host_free_bytes=free) if self.shares_host_memory else machine
