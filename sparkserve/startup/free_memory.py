"""Waits until a GPU's free memory can be trusted: no other engine is starting, and none is still giving memory back."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from sparkserve import disk
from sparkserve.core.events import Reporter, Waiting
from sparkserve.core.plan import Plan
from sparkserve.core.planned import PlannedModel
from sparkserve.core.units import MIB
from sparkserve.hardware import detect
from sparkserve.planning import policy
from sparkserve.resolve import machines, plans
from sparkserve.runtime import supervisor
from sparkserve.store import servers

_LONGEST_SECONDS = 30
_RECENT_SECONDS = 180
_RELEASE_SECONDS = 1
_START_LOCK = "starting"
_RISE_BYTES = 256 * MIB
_EMPTY_BYTES = 768 * MIB  # in use; too little to be an engine's


@contextlib.contextmanager
def hold_start_lock(plan: Plan, reporter: Reporter) -> Iterator[bool]:
    """Hold the lock that lets one engine start at a time, and yield True if the free memory may have changed.

    Engines size themselves by the memory that is free, so two must not start at once.
    """
    machine = plan.facts.machine
    lock = disk.hold_lock(_START_LOCK, lambda: reporter.report(Waiting("start")))
    with lock if machine.gpus and machine.detected else contextlib.nullcontext(False) as waited:
        yield end_rehearsals() or waited


def take_start_lock(on_busy: Callable[[], NoReturn]) -> contextlib.AbstractContextManager[bool]:
    """Hold the lock of `hold_start_lock` without waiting for it."""
    return disk.hold_lock(_START_LOCK, on_busy)


def end_rehearsals() -> bool:
    """Stop any engine on dummy weights, and wait for its memory. Return True if there was one."""
    if rehearsals := servers.list_rehearsals():
        supervisor.stop_servers(rehearsals)
        wait_for_release()
    return bool(rehearsals)


def wait_for_release() -> None:
    """Wait until the GPUs' free memory has stopped rising after an engine's end."""

    def measure_free() -> int:
        return sum(gpu.free_bytes for gpu in detect.detect_machine(None).gpus)

    if free := measure_free():
        wait_while_rising(measure_free, free, _RELEASE_SECONDS, lambda: None)


def replan_if_memory_freed(model: PlannedModel, reporter: Reporter) -> PlannedModel:
    return plans.replan(model) if end_rehearsals() | wait_for_memory(model, reporter) else model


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
