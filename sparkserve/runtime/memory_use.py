"""Measures the memory that the processes of running servers hold."""

import contextlib
from collections.abc import Sequence

import psutil

from sparkserve.core.errors import SparkserveError
from sparkserve.core.machine import Gpu
from sparkserve.hardware import detect
from sparkserve.store.servers import ServerRecord


def measure_servers(running: Sequence[ServerRecord]) -> dict[str, int]:
    """Return the bytes that each server holds, by its name: on its fullest GPU, or on the host for a CPU engine.

    A server that cannot be measured is left out, such as one in a container, whose processes do not descend from ours.
    """
    gpus: Sequence[Gpu] = ()
    if any(server.measured_on == "gpu" for server in running):
        with contextlib.suppress(SparkserveError):
            gpus = detect.detect_machine(None).gpus
    return {server.name: held for server in running if (held := _measure_server(server, gpus))}


def _measure_server(server: ServerRecord, gpus: Sequence[Gpu]) -> int:
    if not (server.pid and server.measured_on):
        return 0
    try:
        family = [engine := psutil.Process(server.pid), *engine.children(recursive=True)]
    except psutil.Error:
        return 0
    if server.measured_on == "host":
        return sum(map(_measure_process, family))
    pids = {process.pid for process in family}
    return max((sum(each.used_bytes for each in gpu.processes if each.pid in pids) for gpu in gpus), default=0)


def _measure_process(process: psutil.Process) -> int:
    """Return a process's resident bytes, with only its own part of the pages that it shares."""
    try:
        return int(process.memory_full_info().pss)
    except psutil.Error:  # it has just ended
        return 0
