"""This machine, as NVML and the kernel report it now."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import pynvml

from sparkserve.core.errors import SparkserveError
from sparkserve.core.machine import Gpu, GpuProcess, Machine
from sparkserve.hardware import named

_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)


def detect_host() -> Machine:
    """Return this machine's host memory as a Machine with no GPUs."""
    memory = psutil.virtual_memory()
    return Machine("CPU", (), memory.total, memory.available, profile="cpu", detected=True, cpu_limit=find_cpu_limit())


def find_cpu_limit(quota_file: Path = Path("/sys/fs/cgroup/cpu.max")) -> int | None:
    """Return the cores that affinity or a container's quota leaves this process, or None if it has them all."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError, ZeroDivisionError):  # with no quota, the file says `max`
        quota, period = map(int, quota_file.read_text().split())
        allowed = min(allowed, max(quota // period, 1))
    is_limited = allowed < (os.cpu_count() or 1) and allowed < (psutil.cpu_count(logical=False) or 1)
    return allowed if is_limited else None


def detect_machine(visible_gpus: str | None) -> Machine:
    try:
        pynvml.nvmlInit()
        try:
            return _add_gpus(detect_host(), visible_gpus)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        if error.value in _NO_DRIVER:
            return detect_host()
        raise SparkserveError(
            f"The NVIDIA driver does not answer: {error}.",
            "See what nvidia-smi says; after a driver upgrade, reboot. To plan without it, pass --hardware NAME.",
            code="driver-broken",
        ) from None


def select_visible(uuids: list[str], setting: str | None) -> list[int]:
    """Return the indices that CUDA_VISIBLE_DEVICES selects. Like CUDA, this stops at the first bad entry."""
    if setting is None:
        return list(range(len(uuids)))
    chosen: list[int] = []
    for entry in (entry.strip() for entry in setting.split(",")):
        found = [n for n, uuid in enumerate(uuids) if entry == str(n) or (entry[:4] == "GPU-" and entry in uuid)]
        if len(found) != 1 or found[0] in chosen:
            break
        chosen += found
    return chosen


def _add_gpus(host: Machine, setting: str | None) -> Machine:
    handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    if setting and setting.startswith("MIG-"):
        fix = "Describe the slice with --hardware NAME --total-memory SIZE."
        raise SparkserveError("sparkserve cannot measure a MIG slice.", fix, code="mig")
    indices = select_visible([pynvml.nvmlDeviceGetUUID(handle) for handle in handles], setting)
    if not indices:
        return host
    gpus, unified = zip(*(_describe_gpu(handles[index], index, host) for index in indices), strict=True)
    profile = named.match_profile(gpus[0].name, gpus[0].sm)
    cuda = pynvml.nvmlSystemGetCudaDriverVersion()
    return replace(
        host,
        name=profile.title if profile else gpus[0].name,
        gpus=gpus,
        unified=any(unified),
        driver=pynvml.nvmlSystemGetDriverVersion(),
        cuda=f"{cuda // 1000}.{cuda % 1000 // 10}",
        profile=profile.name if profile else None,
    )


def _describe_gpu(handle: Any, index: int, host: Machine) -> tuple[Gpu, bool]:
    """Return a GPU as NVML reports it, and whether it draws on the host's memory."""
    name = pynvml.nvmlDeviceGetName(handle)
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    sm = 10 * major + minor
    profile = named.match_profile(name, sm)
    # On GB10 and Thor the memory call fails with some drivers and not with others, so the chip decides.
    own = None if profile and profile.unified else _read_own_memory(handle)
    total, free = own or (host.host_total_bytes, host.host_free_bytes)
    bandwidth = profile.bandwidth_gb_s if profile else None
    return Gpu(name, sm, total, free, index, bandwidth, _list_processes(handle)), own is None


def _read_own_memory(handle: Any) -> tuple[int, int] | None:
    """Return a GPU's total and free bytes, or None if it has no memory of its own."""
    # CUDA's total leaves out what the driver reserves, which only the newer call reports.
    with contextlib.suppress(pynvml.NVMLError):
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
        return memory.total - memory.reserved, memory.free
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_NOT_SUPPORTED:
            return None
        raise
    return memory.total, memory.free


def _list_processes(handle: Any) -> tuple[GpuProcess, ...]:
    found: dict[int, int] = {}
    for listing in (pynvml.nvmlDeviceGetComputeRunningProcesses, pynvml.nvmlDeviceGetGraphicsRunningProcesses):
        with contextlib.suppress(pynvml.NVMLError):
            found |= {process.pid: process.usedGpuMemory or 0 for process in listing(handle)}
    return tuple(GpuProcess(pid, _name_process(pid), used) for pid, used in found.items())


def _name_process(pid: int) -> str:
    try:
        return psutil.Process(pid).name()
    except psutil.Error:
        return "unknown"  # in another container, or gone
