"""Chooses llama.cpp's sizes for a context: where the layers go, the slots, the pool and the host's caches."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from msgspec import Struct

from sparkserve.core.checkpoint import Checkpoint
from sparkserve.core.grant import Grant
from sparkserve.core.plan import POLICY, Decision, Facts, Memory, Request
from sparkserve.core.settings import Settings
from sparkserve.core.units import GIB, MIB, plural, round_up, size
from sparkserve.engines.llamacpp import memory
from sparkserve.engines.llamacpp.layers import arrange_layers
from sparkserve.engines.llamacpp.memory import CELL_STEP, USUAL_SLOTS

_SHORTEST_CONTEXT = 4096  # llama.cpp's own fitting goes down to it before it offloads
_OFFLOADED_CONTEXT = 32768
_SLOTS, _BATCH_SLOTS = 8, 32
_SLOT_TOKENS = 16384  # of the pool for each further slot, so that one full context does not fail the others
_FEWEST_SLOT_TOKENS = 2048
_CHECKPOINTS = (2, 4, 8, 16, 32)
_CACHE_MIB = (0, 256, 512, 1024, 2048, 4096, 8192)


class _Sizer(Struct, frozen=True):
    """Tries values for the settings that are open."""

    facts: Facts
    fixed: Settings
    limit_bytes: int

    def change(self, settings: Settings, **values: Any) -> Settings:
        """Return the settings with new values, but for those that are fixed, and the layers spread evenly."""
        settings = replace(settings, **{name: value for name, value in values.items() if self.is_open(name)})
        if settings.pp == 1 or not self.is_open("layer_split"):
            return settings
        return replace(settings, layer_split=_balance_layers(self.facts, self.complete(settings)))

    def is_open(self, name: str) -> bool:
        has_flag = self.facts.engine.flag_for(name, self.facts.release.table) is not None
        return has_flag and getattr(self.fixed, name) is None

    def complete(self, settings: Settings) -> Settings:
        return memory.fill_defaults(self.facts, settings)

    def estimate(self, settings: Settings) -> Memory:
        return memory.estimate_memory(self.facts, self.complete(settings), 0)

    def fits_gpu(self, settings: Settings) -> bool:
        return self.estimate(settings).used_bytes <= self.limit_bytes

    def fits(self, settings: Settings) -> bool:
        machine, estimate = self.facts.machine, self.estimate(settings)
        room = machine.host_free_bytes - machine.host_reserve_bytes
        host_bytes = estimate.host_bytes - (0 if machine.detected else estimate.offloaded_bytes)
        return estimate.used_bytes <= self.limit_bytes and (not host_bytes or host_bytes <= room)

    def raise_value(self, settings: Settings, name: str, values: Sequence[int]) -> Settings:
        """Return the settings with the last of the rising values that fits, or as they are if none does."""
        count = bisect.bisect(values, False, key=lambda value: not self.fits(self.change(settings, **{name: value})))
        return self.change(settings, **{name: values[count - 1]}) if count else settings

    def offload(self, settings: Settings) -> Settings:
        """Move as little to the host as lets the rest fit the GPUs: first experts, then whole layers."""
        layers = arrange_layers(self.facts, self.facts.checkpoint, settings).layers
        experts = self.facts.checkpoint.shape.layers if any(layer.experts for layer in layers) else 0
        steps: list[dict[str, int | None]] = [{"cpu_expert_layers": count} for count in range(1, experts + 1)]
        steps += [{"cpu_expert_layers": experts or None, "gpu_layers": n} for n in range(len(layers) - 1, 0, -1)]
        first = bisect.bisect(steps, False, key=lambda step: self.fits_gpu(self.change(settings, **step)))
        return self.change(settings, **steps[min(first, len(steps) - 1)]) if steps else settings


def claim_sizes(facts: Facts, request: Request, settings: Settings, grant: Grant) -> list[Decision]:
    """Choose the sizes that are not set. Whatever goes beyond one request is added only where there is room."""
    own = memory.estimate_memory(facts, memory.fill_defaults(facts, settings), 0)
    sizer = _Sizer(facts, settings, grant.limit_bytes - (grant.probe.overhead_bytes - own.overhead_bytes))
    typed = request.given.settings
    chosen = least = sizer.change(
        settings,
        sequences=USUAL_SLOTS,
        shared_kv=not (typed.sequences and typed.kv_cache_tokens is not None),  # as those two flags mean
        kv_cache_tokens=round_up(settings.context or 1, CELL_STEP),
        value_cache_dtype=None if typed.kv_cache_dtype else settings.kv_cache_dtype,
        gpu_layers=_count_layers(facts) if facts.machine.gpus else None,
        batched_tokens=settings.context if reads_in_one_batch(facts.checkpoint) else None,
        prompt_cache_mib=0,
        checkpoints=_CHECKPOINTS[0] if _takes_checkpoints(facts, settings) else None,
    )
    if not least.shared_kv:
        tokens = (least.sequences or 1) * round_up(settings.context or 1, CELL_STEP)
        chosen = least = sizer.change(least, kv_cache_tokens=tokens)
    if sizer.fits_gpu(least):
        chosen = _widen(sizer, request, least)
    elif _may_offload(sizer, request, least):
        chosen = sizer.offload(least)
    chosen = _add_host_caches(sizer, chosen)
    reasons = dict(_explain_sizes(sizer, chosen, grant))
    values = {name: value for name, value in chosen.chosen().items() if name in reasons}
    return [Decision(n, v, reasons[n], POLICY) for n, v in values.items() if n == "context" or sizer.is_open(n)]


def complete_settings(facts: Facts, settings: Settings) -> Settings:
    """Fill in llama.cpp's defaults, and what its own fitting would choose: a shorter context, then offloading."""
    whole = memory.fill_defaults(facts, settings)
    if settings.auto_fit == "off" or "--fit" not in facts.release.table.flags:
        return whole
    machine = facts.machine
    sizer = _Sizer(facts, settings, machine.free_bytes - GIB)
    if sizer.fits_gpu(whole):
        return whole
    if settings.kv_cache_tokens is None and settings.context is None:
        pools = range(_SHORTEST_CONTEXT, whole.kv_cache_tokens or 0, CELL_STEP)
        settings = sizer.raise_value(replace(settings, kv_cache_tokens=_SHORTEST_CONTEXT), "kv_cache_tokens", pools)
    is_placed = (settings.gpu_layers, settings.cpu_expert_layers, settings.tensor_places) != (None,) * 3
    if machine.gpus and not is_placed and not sizer.fits_gpu(settings):
        settings = sizer.offload(settings)
    return memory.fill_defaults(facts, settings)


def reads_in_one_batch(checkpoint: Checkpoint) -> bool:
    """Return True if llama.cpp refuses an input that is longer than a batch."""
    can_split = checkpoint.task == "embed" and checkpoint.pooling == "lasttoken" and not checkpoint.is_encoder
    return checkpoint.task != "generate" and not can_split


def _may_offload(sizer: _Sizer, request: Request, least: Settings) -> bool:
    """Return True if the weights may leave the GPU for this context, where a shorter one might keep them there."""
    given, context = request.given.settings, least.context or 0
    if sizer.facts.machine.shares_host_memory or (least.speculation and not (request.draft or given.speculation)):
        return False
    if request.context or given.context or given.kv_cache_tokens is not None:
        return True
    shortest = _SHORTEST_CONTEXT // 2 if request.share else _SHORTEST_CONTEXT
    if context > shortest and sizer.fits_gpu(replace(least, context=shortest, kv_cache_tokens=shortest)):
        return False
    is_cheap = request.workload == "code" or sizer.estimate(least).request_bytes <= sizer.limit_bytes // 8
    return context <= _SHORTEST_CONTEXT or (is_cheap and context <= _OFFLOADED_CONTEXT)


def _widen(sizer: _Sizer, request: Request, settings: Settings) -> Settings:
    """Add slots and a pool for them. Where each user can have a full context, their caches are kept apart."""
    context, is_chat = round_up(settings.context or 1, CELL_STEP), sizer.facts.checkpoint.task == "generate"
    most = _BATCH_SLOTS if request.workload == "batch" else _SLOTS
    for slots in (most, _SLOTS):
        tokens = max(context, slots * _FEWEST_SLOT_TOKENS) if settings.shared_kv else slots * context
        wider = sizer.change(settings, sequences=slots, kv_cache_tokens=min(tokens, slots * context))
        if sizer.is_open("kv_cache_tokens") and sizer.fits(wider):
            settings = wider
            break
    slots = settings.sequences or 1
    if sizer.facts.checkpoint.is_encoder or not settings.shared_kv:
        return settings
    each = context if request.users or request.memory else min(context, _SLOT_TOKENS if is_chat else 2048)
    busy = slots if sizer.facts.machine.gpus or request.users or request.memory else min(slots, USUAL_SLOTS)
    wanted = context + (busy - 1) * each
    pools = [*range(settings.kv_cache_tokens or context, wanted, _SHORTEST_CONTEXT), wanted]
    if wanted > (settings.kv_cache_tokens or 0):
        settings = sizer.raise_value(settings, "kv_cache_tokens", pools)
    apart = sizer.change(settings, shared_kv=False)
    is_full = request.users and settings.kv_cache_tokens == slots * context and sizer.is_open("kv_cache_tokens")
    return apart if is_full and sizer.fits(apart) else settings


def _add_host_caches(sizer: _Sizer, settings: Settings) -> Settings:
    """Raise the limits of the checkpoints and the prompt cache, each to a small part of the host's RAM at most."""
    facts, machine = sizer.facts, sizer.facts.machine
    most = machine.host_total_bytes // (16 if machine.shares_host_memory else 8)

    def measure(**change: Any) -> tuple[int, int]:
        return memory.measure_host_caches(facts, sizer.complete(replace(settings, **change)))

    if settings.checkpoints:
        counts = [count for count in _CHECKPOINTS if measure(checkpoints=count)[0] <= most]
        settings = sizer.raise_value(settings, "checkpoints", counts)
    if facts.checkpoint.task != "generate":
        return settings
    useful = 2 * max(sizer.estimate(settings).kv_bytes, GIB // 4)
    limits = [n for n in _CACHE_MIB if n * MIB <= min(useful, most) and measure(prompt_cache_mib=n)[1] <= 2 * most]
    return sizer.raise_value(settings, "prompt_cache_mib", limits)


def _count_layers(facts: Facts) -> int:
    return len(arrange_layers(facts, facts.checkpoint, Settings()).layers)


def _takes_checkpoints(facts: Facts, settings: Settings) -> bool:
    complete = memory.fill_defaults(facts, settings)
    return facts.checkpoint.task == "generate" and memory.measure_checkpoint(facts.checkpoint, complete) > 0


def _balance_layers(facts: Facts, settings: Settings) -> str:
    """Return how many layers each GPU gets, so that they hold about the same. One without experts is light."""
    sizes = memory.list_layer_bytes(facts, settings)[-(settings.gpu_layers or 0) :]
    middles = [end - each / 2 for end, each in zip(itertools.accumulate(sizes), sizes, strict=True)]
    ends = [bisect.bisect(middles, sum(sizes) * number / settings.pp) for number in range(1, settings.pp)]
    return ",".join(str(max(end - start, 1)) for start, end in itertools.pairwise([0, *ends, len(sizes)]))


def _explain_sizes(sizer: _Sizer, chosen: Settings, grant: Grant) -> Iterator[tuple[str, str]]:
    """Yield the reason for each size."""
    facts, whole = sizer.facts, sizer.complete(chosen)
    estimate, total = sizer.estimate(chosen), _count_layers(facts)
    checkpoints, cache = memory.measure_host_caches(facts, whole)
    own = facts.checkpoint.shape.context
    if estimate.offloaded_bytes and chosen.context != own and sizer.is_open("kv_cache_tokens"):
        yield "context", f"A longer one would move more weights off the GPU; the model's is {own:,}."
    if chosen.sequences == USUAL_SLOTS:
        yield "sequences", "As many as llama.cpp has by itself. More would take room from the context or the weights."
    else:
        yield "sequences", "So many requests share each reading of the weights, and others wait."
    limit = f" Its limit: {grant.why[0].lower()}{grant.why[1:]}" if grant.need_bytes is None else ""
    yield "kv_cache_tokens", f"For all the slots together.{limit}"
    if chosen.shared_kv:
        yield "shared_kv", "Any request may fill the context. Those that together overflow the pool fail."
    else:
        yield "shared_kv", "Each slot has a cache of its own, which no other request can fill."
    yield "batched_tokens", "An input must be read in one batch."
    yield "value_cache_dtype", "As for the keys, since the fast kernels need both alike."
    if (chosen.gpu_layers or 0) >= total:
        yield "gpu_layers", f"All {plural(total - 1, 'layer')} and the output."
    else:
        yield "gpu_layers", f"As many of the {total} as fit. The CPU runs the rest, which is much slower."
    yield "cpu_expert_layers", "It does not all fit the GPU. Experts go first, since a token reads few of them."
    yield "layer_split", "So many layers on each GPU, which evens out their memory."
    yield "checkpoints", f"Copies of a slot's state, to resume a chat from: {size(checkpoints)} of RAM at most."
    if cache:
        yield "prompt_cache_mib", f"Idle chats wait in RAM. With the one that is being saved, {size(cache)} at most."
    elif facts.checkpoint.task == "generate":
        yield "prompt_cache_mib", "The host has no room to save a full context, so idle chats stay in the pool."
    else:
        yield "prompt_cache_mib", "This task has no conversations to keep."
