"""Finds the two rates by which a plan tells whether KV on disk comes back sooner than it is computed."""

from dataclasses import replace

from sparkserve.core.machine import Machine
from sparkserve.core.options import Options
from sparkserve.core.plan import Request


def add_rates(request: Request, options: Options, machine: Machine) -> Request:
    """Return the request with the GPU's peak rate and, unless it is for another machine, the disk's."""
    if not isinstance(options.keep_kv, int) or not machine.gpus:
        return request
    from sparkserve.hardware import named
    from sparkserve.store import kept_kv

    profile = named.load_profiles().get(machine.profile or "")
    disk_rate = None if options.hardware else kept_kv.measure_read_rate()
    return replace(request, disk_bytes_s=disk_rate, gpu_tflops=profile.tflops if profile else None)
