"""Measures the room that other programs leave for the gateway's models."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from sparkserve.core.machine import Machine
from sparkserve.core.units import GIB
from sparkserve.hardware import named
from sparkserve.resolve import machines
from sparkserve.sharing import room
from sparkserve.sharing.allotments import Division
from sparkserve.startup import free_memory
from sparkserve.store.servers import ServerRecord

_NOISE_BYTES = GIB  # the room has a margin, and a smaller loss is not worth an eviction
_QUIET_SECONDS = 1


def add_back_servers(machine: Machine, running: Sequence[ServerRecord]) -> Machine:
    """Return the machine as it will be once our running servers have ended. Until then, measuring finds them.

    A record does not say which GPUs its server uses, so each GPU gets all of it back, up to what it has when idle.
    """
    held, idle = sum(each.memory_bytes or 0 for each in running), named.make_idle(machine).free_bytes

    def add_back(free: int) -> int:
        return max(free, min(free + held, idle))

    if machine.shares_host_memory:
        return machine.with_memory(free=add_back(machine.free_bytes))
    return replace(machine, gpus=tuple(replace(gpu, free_bytes=add_back(gpu.free_bytes)) for gpu in machine.gpus))


def measure_room(division: Division, held: Mapping[int, int], *, is_after_stop: bool) -> dict[int, int]:
    """Return the room on each GPU of `held`, which has the bytes that our own models hold there.

    A stopped engine gives its memory back slowly, so after a stop a shortfall is waited out while it shrinks.
    """
    if not (planned := division.machine) or not division.tenants:
        return {}
    free_memory.end_rehearsals()  # of another command, since the scheduler has ended its own

    def read_room() -> dict[int, int]:
        machine = machines.describe_machine(replace(division.tenants[0].options, env={}))
        if machine.gpus and not planned.gpus:  # the engines are builds for the CPU
            machine = replace(machine, gpus=(), unified=False)
        free = {gpu: count + held[gpu] for gpu, count in room.list_free_bytes(machine).items() if gpu in held}
        found = room.measure_room_by_gpu(machine, free)
        return {
            gpu: count if count < division.room[gpu] - _NOISE_BYTES else division.room[gpu]
            for gpu, count in found.items()
        }

    found = read_room()
    if is_after_stop and any(count < division.room[gpu] for gpu, count in found.items()):
        free_memory.wait_while_rising(
            lambda: sum(read_room().values()), sum(found.values()), _QUIET_SECONDS, lambda: None
        )
        return read_room()
    return found
