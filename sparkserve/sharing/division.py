"""Divides a machine's GPUs and memory among models. `--together`, the gateway and llama-swap all go by this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from sparkserve.core.machine import VISIBLE, Machine
from sparkserve.core.plan import Share
from sparkserve.core.planned import PlannedModel
from sparkserve.core.units import MIB
from sparkserve.planning import budget, policy
from sparkserve.sharing import needs, room
from sparkserve.sharing.needs import Need

# Which models run at once: all of them; the residents and whichever others fit; or the residents and one other.
Mode = Literal["together", "swapping", "one at a time"]


@dataclass(frozen=True)
class Claim:
    """What one model asks of the machine."""

    model: PlannedModel  # as it is planned alone
    need: Need
    asleep_bytes: int = 0
    gpus: tuple[int, ...] = ()  # those that it runs on already


@dataclass(frozen=True)
class Portion:
    """What one model is given."""

    gpus: tuple[int, ...]
    memory_bytes: int  # on each of them
    share: Share  # the same, as the planner takes it


def divide_machine(
    claims: Sequence[Claim], machine: Machine, mode: Mode, taken: Mapping[int, int] | None = None
) -> list[Portion]:
    """Return the portion of each claim. A model on several GPUs gets the least that any of them can give.

    `taken` has the bytes that resident programs hold, by GPU.
    """
    free = room.list_free_bytes(machine)
    places = _assign_gpus(claims, machine, free)
    amounts = [claim.need.most for claim in claims]
    for gpu, free_bytes in free.items():
        numbers = [number for number, place in enumerate(places) if gpu in place]
        here = [claims[number] for number in numbers]
        if mode == "together":
            found = _divide_evenly([claim.need for claim in here], room.measure_room(machine, free_bytes, len(here)))
        else:
            found = _divide_around_residents(
                here, machine, room.measure_engine_room(machine, free_bytes) - (taken or {}).get(gpu, 0), mode
            )
        for number, amount in zip(numbers, found, strict=True):
            amounts[number] = min(amounts[number], amount)
    has_choice = machine.detected and len(machine.gpus) > 1
    return [
        Portion(place, amount, Share(amount if claim.need.base_plan else None, place if has_choice else ()))
        for claim, place, amount in zip(claims, places, amounts, strict=True)
    ]


def _assign_gpus(claims: Sequence[Claim], machine: Machine, free: dict[int, int]) -> list[tuple[int, ...]]:
    """Return the GPUs of each claim. Of those that may move, the largest goes first, to the emptiest."""
    left = dict(free)
    places = [each.gpus or tuple(gpu.index for gpu in each.model.plan.facts.machine.gpus) or (0,) for each in claims]
    movable = [machine.detected and not each.gpus and VISIBLE not in each.model.options.env for each in claims]
    for number in sorted(range(len(claims)), key=lambda number: (movable[number], -claims[number].need.fixed)):
        need = claims[number].need
        if movable[number]:
            places[number] = tuple(sorted(sorted(left, key=lambda gpu: -left[gpu])[: len(places[number])]))
        for gpu in places[number]:
            left[gpu] -= need.fixed + need.size_pool(budget.TYPICAL_CONTEXT)
    return places


def _divide_evenly(wants: Sequence[Need], room_bytes: int) -> list[int]:
    """Give each what it cannot do without, and share out the rest as KV cache so that all reach the same context."""
    spare = room_bytes - sum(need.fixed for need in wants)
    reachable = (rung for rung in reversed(policy.LADDER) if sum(need.size_pool(rung) for need in wants) <= spare)
    context = next(reachable, policy.LADDER[0])
    pools = {number: need.size_pool(context) for number, need in enumerate(wants) if need.base_plan}
    amounts, unserved = [need.fixed for need in wants], sum(pools.values())
    # Start with the models that reach their cap first, so that what they leave goes to the others.
    for number in sorted(pools, key=lambda number: (wants[number].most - wants[number].fixed) / pools[number]):
        part = min(spare * pools[number] // unserved, wants[number].most - wants[number].fixed)
        amounts[number] = max(amounts[number] + part, MIB)
        spare -= part
        unserved -= pools[number]
    return amounts


def _divide_around_residents(claims: Sequence[Claim], machine: Machine, room_bytes: int, mode: Mode) -> list[int]:
    """Serve the residents first. Each other model gets all the rest, or less if that lets a second be awake too."""
    extra = room.measure_process_bytes(machine)
    wants = [needs.limit_to_wanted_pool(claim.model, claim.need) for claim in claims]
    residents = [number for number, claim in enumerate(claims) if claim.model.options.resident]
    others = [number for number, claim in enumerate(claims) if not claim.model.options.resident]
    # Residents share with the largest of the others, so that it is not left with a tiny context.
    first = [*residents, *sorted(others, key=lambda number: wants[number].most)[-1:]]
    sharers, shared_bytes = [wants[number] for number in first], room_bytes - extra * len(first)
    if others:  # where they do not all fit, that one offloads before a resident does
        lacking = sum(need.fixed + need.size_pool(policy.LADDER[0]) for need in sharers) - shared_bytes
        sharers[-1] = replace(sharers[-1], fixed=sharers[-1].fixed - min(max(lacking, 0), sharers[-1].movable))
    divided = _divide_evenly(sharers, shared_bytes)
    amounts = dict(zip(first, divided, strict=True))
    left = room_bytes - sum(amounts[number] + extra for number in residents)

    all_asleep = sum(claims[number].asleep_bytes for number in others)
    bytes_to_wake = {
        number: wants[number].most + extra - claims[number].asleep_bytes
        for number in others
        if mode == "swapping" and claims[number].model.options.memory != "max"
    }
    smallest = sorted(bytes_to_wake, key=bytes_to_wake.__getitem__)[:2]
    for number in others:
        own, sleepers = wants[number].most + extra, all_asleep - claims[number].asleep_bytes
        fits_with_another = number in bytes_to_wake and any(
            own + sleepers + bytes_to_wake[other] <= left for other in smallest if other != number
        )
        # One that is awake alone leaves room for the sleepers, unless that would cost it context.
        amount = own if fits_with_another else max(left - sleepers, min(own, left))
        amounts[number] = max(amount - extra, MIB)
    return [amounts[number] for number in range(len(claims))]
