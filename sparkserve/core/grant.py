"""The memory that the planner grants an engine, and how most engines claim it."""

import math

from msgspec import Struct

from sparkserve.core.plan import POLICY, Decision, Facts, Memory
from sparkserve.core.settings import Settings
from sparkserve.core.units import MIB, round_up


class Grant(Struct, frozen=True):
    """What an engine may take of each GPU, or of the host if there is none. Its `outside_bytes` come on top."""

    limit_bytes: int
    why: str
    probe: Memory  # an estimate at any amount
    need_bytes: int | None = None  # less than the limit, where it should take only what it needs
    digits: int = 2  # of a fraction


def claim_pool(facts: Facts, settings: Settings, grant: Grant) -> list[Decision]:
    """Claim a grant as a fraction of the GPU's memory, or on a CPU as the KV pool's size, unless that is set."""
    machine, engine, probe = facts.machine, facts.engine, grant.probe
    if not machine.gpus:
        fixed = probe.weights_bytes + probe.overhead_bytes + probe.state_bytes - probe.outside_bytes
        pool = (grant.limit_bytes if grant.need_bytes is None else grant.need_bytes) - fixed
        value = max(round_up(pool - 64 * MIB + 1, 64 * MIB), 64 * MIB)
        return [Decision("kv_cache_bytes", value, grant.why, POLICY)] if settings.kv_cache_bytes is None else []
    base, scale = engine.fraction_base(machine), 10**grant.digits
    # An idle GPU reports a few MiB in use, which should not cost it a whole step.
    steps = math.floor(grant.limit_bytes / base * scale + (1e-6 if machine.shares_host_memory else scale / 2000))
    if grant.need_bytes is not None:
        steps = min(steps, math.ceil(grant.need_bytes / base * scale))
    fraction, why = min(max(steps, 1), scale) / scale, f"{grant.why} A fraction of {engine.fraction_of}."
    return [Decision("memory_fraction", fraction, why, POLICY)] if settings.memory_fraction is None else []
