"""Divides one GPU among the models that are seated on it.

Residents come first. Each other model gets what they leave: a modest part if another can then be awake beside it, and
otherwise all of it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from sparkserve.core.plan import Request
from sparkserve.core.planned import PlannedModel
from sparkserve.core.units import MIB
from sparkserve.planning import budget
from sparkserve.sharing import memory_shares
from sparkserve.sharing.memory_shares import Need


class Claim(NamedTuple):
    model: PlannedModel
    need: Need
    asleep_bytes: int

    @property
    def takes_all(self) -> bool:
        return self.model.options.memory == "max"


def divide_gpu(claims: Sequence[Claim], room: int, extra: int, *, one_at_a_time: bool) -> list[int]:
    """The share of each. `extra` is what an engine takes beside its share."""
    modest = [_limit_need(claim) for claim in claims]
    residents = [number for number, claim in enumerate(claims) if claim.model.options.resident]
    others = [number for number in range(len(claims)) if number not in residents]
    # Residents share with the largest of the others, so that it is not left with a tiny context.
    rivals = [*residents, *sorted(others, key=lambda number: modest[number].most)[-1:]]
    divided = memory_shares.divide_room([modest[number] for number in rivals], room - extra * len(rivals))
    shares = dict(zip(rivals, divided, strict=True))
    left = room - sum(shares[number] + extra for number in residents)
    sociable = [] if one_at_a_time else [number for number in others if not claims[number].takes_all]
    for number in others:
        own = modest[number].most + extra
        sleepers = sum(claims[other].asleep_bytes for other in others if other != number)
        wakings = [modest[other].most + extra - claims[other].asleep_bytes for other in sociable if other != number]
        has_company = number in sociable and any(own + sleepers + waking <= left for waking in wakings)
        # One that is awake alone leaves room for the sleepers, unless that would cost it context.
        share = own if has_company else max(left - sleepers, min(own, left))
        shares[number] = max(share - extra, MIB)
    return [shares[number] for number in range(len(claims))]


def _limit_need(claim: Claim) -> Need:
    """Its full context and a pool for its users, as on unified memory, where alone it would fill the GPU."""
    plan, options, need = claim.model.plan, claim.model.options, claim.need
    if not need.lean or (claim.takes_all and options.resident):
        return need
    memory = plan.memory
    pool = budget.size_wanted_pool(plan.facts, Request(users=options.users), plan.effective, memory)
    modest = memory.used_bytes - max(memory.kv_bytes, 0) + pool + memory.error_bytes
    return replace(need, most=min(need.most, max(modest, need.fixed) + memory_shares.ROUNDING_BYTES))
