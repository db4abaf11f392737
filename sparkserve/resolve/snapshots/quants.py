"""Chooses a GGUF build for this machine where no QUANT was given, from the files' sizes and one build's header."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from sparkserve.catalog import profiles
from sparkserve.checkpoint import gguf_names, read
from sparkserve.core.checkpoint import Shape, Snapshot
from sparkserve.core.finding import Finding
from sparkserve.core.machine import Machine
from sparkserve.core.options import Options
from sparkserve.core.plan import POLICY, Decision
from sparkserve.core.planned import IDLE
from sparkserve.core.units import GIB, size
from sparkserve.engines import registry
from sparkserve.planning.budget import TYPICAL_CONTEXT, UNIFIED_SHARE
from sparkserve.resolve import machines

_BUFFER_BYTES = 3 * GIB // 2  # on each GPU: CUDA's context, the compute buffer and the plan's margin
_GOOD_BITS = 4  # below this, answers get worse quickly
_SHORT_CONTEXT = 8192
_OLD = re.compile(r"Q[45]_[01]")  # a K-quant of as many bits answers better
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
    if len(choices) == 1:
        return _mark_chosen(choices[0], f"The only build{among}.")
    machine, usable = machines.describe_machine(options, IDLE), _drop_needless(choices)
    fast, spare = _measure_room(machine, options)
    likeliest = next((each for each in reversed(usable) if each.size < fast), usable[0])
    shape = read.read_checkpoint(likeliest, profiles.load_rulebook().config_defaults).shape
    wanted = options.context or min(shape.context, TYPICAL_CONTEXT)
    short = options.context or min(wanted, _SHORT_CONTEXT)

    def list_fitting(bits: int, context: int, room: int) -> list[Snapshot]:
        left = room - _measure_cache(shape, context, options)
        return [each for each in usable if _count_bits(each) >= bits and each.size <= left]

    def describe_fit(context: int) -> str:
        return f"fits this {machine.name} with {context:,} tokens of context"

    good, spilling = f"The smallest of {_GOOD_BITS} bits or more", ", partly in the host's RAM" if spare else ""
    spilled = list_fitting(_GOOD_BITS, short, fast + spare)[:1]
    # Context is given up before bits are. Experts run well from the host's RAM, and dense layers do not.
    preferences = [
        (list_fitting(_GOOD_BITS, wanted, fast), f"The largest up to 8 bits that {describe_fit(wanted)}"),
        (list_fitting(_GOOD_BITS, short, fast)[:1], f"{good}, which {describe_fit(short)}"),
        (spilled if shape.experts else [], f"{good}, which {describe_fit(short)}{spilling}"),
        (list_fitting(_GOOD_BITS - 1, short, fast), f"The largest that {describe_fit(short)}"),
        (spilled, f"{good}, which {describe_fit(short)}{spilling}"),
        (list_fitting(0, short, fast + spare), f"The largest that {describe_fit(short)}{spilling}"),
        (usable[:1], f"The smallest, since none wholly {describe_fit(short)}"),
    ]
    best, why = next((found[-1], why) for found, why in preferences if found)
    return _mark_chosen(best, f"{why}: {size(best.size)}, of {len(choices)} builds{among}.")


def explain_pinned(repo: str) -> str:
    return f"It was chosen when the model was pinned. For another, give {repo}:QUANT."


def list_decisions(snapshot: Snapshot) -> list[Decision]:
    """Return the choice of a snapshot's quant as a decision, if sparkserve made it."""
    why = snapshot.why_quant if isinstance(snapshot, ChosenSnapshot) else ""
    return [Decision("quant", snapshot.quant or snapshot.name, why, POLICY)] if why else []


def list_notes(snapshot: ChosenSnapshot) -> list[Finding]:
    """Return the choice of a snapshot's quant as a note, for a command that shows no plan."""
    message = f"Chose {snapshot.source}. {snapshot.why_quant}"
    return [Finding("note", "quant-chosen", message, "")] if snapshot.why_quant else []


def _mark_chosen(build: Snapshot, why: str) -> ChosenSnapshot:
    why += f" For another, give {build.repo}:QUANT." if build.repo else " For another, give its file."
    return ChosenSnapshot(build.folder, build.files, build.repo, build.commit, build.quant, why_quant=why)


def _drop_needless(choices: Sequence[Snapshot]) -> list[Snapshot]:
    """Leave out what llama.cpp cannot load, old types where there is a K-quant, and all that is above Q8_0."""
    loadable = [each for each in choices if not _UNLOADABLE.fullmatch(_read_quant(each))] or [*choices]
    most = max((each.size for each in loadable if _read_quant(each) == "Q8_0"), default=loadable[-1].size)
    newer = {_count_bits(each) for each in loadable if "_K" in _read_quant(each)}
    current = [each for each in loadable if not (_OLD.fullmatch(_read_quant(each)) and _count_bits(each) in newer)]
    return [each for each in current if _count_bits(each) <= 8 and each.size <= most] or current[:1]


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


def _measure_cache(shape: Shape, context: int, options: Options) -> int:
    """Return the bytes of the KV cache. A plan takes 8 bits for it only to reach what was asked for."""
    width = 1 if options.context or options.users else 2
    layers = (each.layers * each.token_bytes(width) * min(each.window or context, context) for each in shape.attention)
    return sum(layers) * (options.users or 1)
