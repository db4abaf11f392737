"""Measures the room that a machine has for models. All sizes are per GPU."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from sparkserve.core.errors import InputError
from sparkserve.core.machine import Machine
from sparkserve.core.planned import PlannedModel
from sparkserve.core.units import GIB
from sparkserve.planning import budget
from sparkserve.resolve import machines

_DISCRETE_SHARE = 0.94  # above a lone plan's share, since each model's own already allows for its error
PROCESS_BYTES = 4 * GIB  # of unified memory, for each engine's own processes; a profile allows for the first's


def require_one_machine(models: Sequence[PlannedModel]) -> None:
    described = {(m.options.hardware, m.options.total_memory, m.options.free_memory) for m in models}
    if len(described) > 1 or len({bool(model.plan.facts.machine.gpus) for model in models}) > 1:
        fix = "Give them the same hardware, total_memory and free_memory, and engines for the same device."
        raise InputError("These models are planned for different machines, so they cannot be together.", fix)


def find_common_machine(models: Sequence[PlannedModel]) -> Machine:
    """Return the machine that the models are planned for, with all its GPUs."""
    require_one_machine(models)
    widest = max((model.plan.facts.machine for model in models), key=lambda machine: len(machine.gpus))
    if not (widest.detected and widest.gpus):
        return widest
    return machines.describe_machine(replace(models[0].options, env={}), models[0].inputs)


def list_free_bytes(machine: Machine) -> dict[int, int]:
    """Return the free bytes by GPU. A machine with no GPU has its RAM under 0."""
    return {gpu.index: gpu.free_bytes for gpu in machine.gpus} or {0: machine.free_bytes}


def measure_process_bytes(machine: Machine) -> int:
    """Return what an engine's own processes take of the GPU's memory, beside its plan."""
    return PROCESS_BYTES if machine.unified else 0


def measure_room(machine: Machine, free_bytes: int, engines: int) -> int:
    """Return the bytes that the plans of this many engines may take together."""
    if not machine.shares_host_memory:
        return int(_DISCRETE_SHARE * free_bytes)
    left = free_bytes - machine.host_reserve_bytes - measure_process_bytes(machine) * (engines - 1) - GIB // 4
    return min(int(budget.UNIFIED_SHARE * machine.total_bytes), left)


def measure_engine_room(machine: Machine, free_bytes: int) -> int:
    """Return the bytes that any number of engines may be given together, their own processes included."""
    return measure_room(machine, free_bytes, 1) + measure_process_bytes(machine)


def measure_room_by_gpu(machine: Machine, free: Mapping[int, int]) -> dict[int, int]:
    """Return the bytes that allotments may hold on each GPU, given what is free there while none of them runs.

    On a discrete GPU this is more than is given out, since engines round their fractions, and a model alone may take
    what `up` would give it.
    """
    room = {gpu: measure_engine_room(machine, count) for gpu, count in free.items()}
    if machine.shares_host_memory:
        return room
    return {gpu: count + max(free[gpu] - count, 0) // 2 for gpu, count in room.items()}
