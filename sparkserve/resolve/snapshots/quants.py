"""Chooses a GGUF build for this machine where no QUANT was given, from the files' sizes and one build's header."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from sparkserve.catalog import profiles
from sparkserve.checkpoint import gguf_names, read
from sparkserve.core.checkpoint import Shape, Snapshot
from sparkserve.core.machine import Machine
from sparkserve.core.options import Options
from sparkserve.core.plan import Decision
from sparkserve.core.planned import IDLE
from sparkserve.core.units import GIB, size
from sparkserve.engines import registry
from sparkserve.planning.budget import POLICY, TYPICAL_CONTEXT, UNIFIED_SHARE
from sparkserve.resolve import machines

_BUFFER_BYTES = 3 * GIB // 2  # on each GPU: CUDA's context, the compute buffer and the plan's margin
_GOOD_BITS = 4  # below this, answers get worse quickly
_UNLOADABLE = re.compile(r"Q4_0_\d_\d|.*_R[48]")  # repacked for ARM before b4282, or for ik_llama.cpp


@dataclass(frozen=True)
class ChosenSnapshot(Snapshot):
    """A snapshot whose quant sparkserve may have chosen."""

    why_quant: str = field(default="", kw_only=True)  # empty if the user named it, or there was no choice


def wants_gguf(options: Options) -> bool:
    """Return True if the engine that was asked for loads GGUF."""
    return bool(options.engine and registry.find_engine(options.engine).weight_format == "gguf")


def choose_build(choices: Sequence[Snapshot], options: Options, among: str = "") -> ChosenSnapshot:
    """Return the best of one model's builds, which come smallest first.

    The machine counts as idle, since the choice is pinned and outlasts whatever runs now.
    """
    machine, usable = machines.describe_machine(options, IDLE), _drop_needless(choices)
    fast, spare = _measure_room(machine, options)
    likeliest = next((each for each in reversed(usable) if each.size < fast), usable[0])
    shape = read.read_checkpoint(likeliest, profiles.load_rulebook().config_defaults).shape
    context = options.context if isinstance(options.context, int) else min(shape.context, TYPICAL_CONTEXT)
    room = fast - _measure_cache(shape, context) * (options.users or 1)
    whole = [each for each in usable if each.size <= room]
    spilled = [each for each in usable if each.size <= room + spare and _count_bits(each) <= _GOOD_BITS]
    fits = f"fits this {machine.name} with {context:,} tokens of context"
    is_poor = not whole or _count_bits(whole[-1]) < _GOOD_BITS
    if is_poor and spilled and (not whole or (shape.experts and spilled[-1] not in whole)):
        best, why = spilled[-1], f"The largest up to {_GOOD_BITS} bits that {fits}, partly in the host's RAM"
    elif whole:
        best, why = whole[-1], f"The largest up to 8 bits that {fits}"
    else:
        best, why = usable[0], f"The smallest, since none {fits}"
    why += f": {size(best.size)}, of {len(choices)} builds{among}. {_explain_naming(best)}"
    return ChosenSnapshot(best.folder, best.files, best.repo, best.commit, best.quant, why_quant=why)


def explain_pinned(repo: str) -> str:
    return f"It was chosen when the model was pinned. For another, give {repo}:QUANT."


def list_decisions(snapshot: Snapshot) -> list[Decision]:
    """Return the choice of a snapshot's quant as a decision, if sparkserve made it."""
    why = snapshot.why_quant if isinstance(snapshot, ChosenSnapshot) else ""
    return [Decision("quant", snapshot.quant or snapshot.name, why, POLICY)] if why else []


def _explain_naming(build: Snapshot) -> str:
    return f"For another, give {build.repo}:QUANT." if build.repo else "For another, give its file."


def _drop_needless(choices: Sequence[Snapshot]) -> list[Snapshot]:
    """Leave out what llama.cpp cannot load, and all above Q8_0, which is slower and answers no better."""
    loadable = [each for each in choices if not _UNLOADABLE.fullmatch(_read_quant(each))] or [*choices]
    most = max((each.size for each in loadable if _read_quant(each) == "Q8_0"), default=loadable[-1].size)
    return [each for each in loadable if _count_bits(each) <= 8 and each.size <= most] or loadable[:1]


def _read_quant(build: Snapshot) -> str:
    return gguf_names.read_quant(build.gguf_parts[0])


def _count_bits(build: Snapshot) -> int:
    return int(digits[0]) if (digits := re.search(r"\d+", _read_quant(build))) else _GOOD_BITS


def _measure_room(machine: Machine, options: Options) -> tuple[int, int]:
    """Return the bytes for weights and cache where they are fast, and those that the host has beside a GPU."""
    asked = options.memory if isinstance(options.memory, int) else machine.free_bytes
    if machine.shares_host_memory:
        safe = min(int(UNIFIED_SHARE * machine.total_bytes), machine.free_bytes - machine.host_reserve_bytes)
        return min(safe, asked) - min(_BUFFER_BYTES, asked // 4), 0
    count = options.gpus or (len(machine.gpus) if machine.detected else 1)
    spare = int(UNIFIED_SHARE * machine.host_total_bytes) - machine.host_reserve_bytes
    return count * (min(machine.free_bytes, asked) - _BUFFER_BYTES), spare


def _measure_cache(shape: Shape, context: int) -> int:
    """Return the bytes of one request's KV cache in 16 bits."""
    return sum(each.layers * each.token_bytes(2) * min(each.window or context, context) for each in shape.attention)
