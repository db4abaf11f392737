"""Waits until a GPU's free memory can be trusted: no other engine is starting, and none is still giving memory back."""

import contextlib
import time
from collections.abc import Callable

from sparkserve import disk
from sparkserve.core.events import Reporter, Waiting
from sparkserve.core.plan import Plan
from sparkserve.core.planned import PlannedModel
from sparkserve.core.units import MIB
from sparkserve.planning import policy
from sparkserve.resolve import machines, plans
from sparkserve.store import servers

_LONGEST_SECONDS = 30
_RECENT_SECONDS = 180
_RISE_BYTES = 256 * MIB
_EMPTY_BYTES = 768 * MIB  # in use; too little to be an engine's


def hold_start_lock(plan: Plan, reporter: Reporter) -> contextlib.AbstractContextManager[bool]:
    """Hold the lock that lets one engine start at a time, and yield True if that took a wait.

    Engines size themselves by the memory that is free, so two must not start at once.
    """
    machine = plan.facts.machine
    if not (machine.gpus and machine.detected):
        return contextlib.nullcontext(False)
    return disk.hold_lock("starting", lambda: reporter.report(Waiting("start")))


def replan_if_memory_freed(model: PlannedModel, reporter: Reporter) -> PlannedModel:
    return plans.replan(model) if wait_for_memory(model, reporter) else model


def wait_for_memory(model: PlannedModel, reporter: Reporter) -> bool:
    """Wait while a stopped engine gives its memory back. Return True if more is free than the plan assumed."""
    plan, options, machine = model.plan, model.options, model.plan.facts.machine
    if not machine.gpus or not machine.detected or options.hardware or options.free_memory is not None:
        return False
    if machine.total_bytes - machine.free_bytes < _EMPTY_BYTES:
        return False
    live = {server.log for server in servers.list_running()}
    just_stopped = any(time.time() - log.stat().st_mtime < _RECENT_SECONDS for log in set(servers.list_logs()) - live)
    fits = policy.fits(plan)
    if fits and not just_stopped:
        return False
    used = {gpu.index for gpu in machine.gpus}

    def measure_free() -> int:
        gpus = machines.describe_machine(options, model.inputs).gpus
        return min((gpu.free_bytes for gpu in gpus if gpu.index in used), default=0)

    # Wait longest where a stop may still free the memory that the plan lacks.
    quiet = (2 if fits else 10) if just_stopped else 0.5
    return wait_while_rising(measure_free, machine.free_bytes, quiet, lambda: reporter.report(Waiting("memory")))


def wait_while_rising(free: Callable[[], int], start: int, quiet_seconds: float, on_wait: Callable[[], None]) -> bool:
    """Wait until the free memory has not risen for a while. Return True if it rose."""
    began = rose = time.monotonic()
    level, told = start, False
    while (now := time.monotonic()) - rose < quiet_seconds and now - began < _LONGEST_SECONDS:
        time.sleep(quiet_seconds / 10)
        if (figure := free()) > level + _RISE_BYTES:
            level, rose = figure, time.monotonic()
        if not told and (level > start or now - began > 2):
            told = True
            on_wait()
    return level > start
