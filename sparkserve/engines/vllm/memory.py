"""vLLM's defaults, memory budget and start-up checks, by release (v1/worker/gpu_worker.py)."""

import math

from sparkserve.core.finding import Finding, Level
from sparkserve.core.plan import Decision, Facts, Memory
from sparkserve.core.settings import LOOKUP_METHODS, Settings
from sparkserve.core.units import GIB, round_up, size
from sparkserve.engines import footprint, loading
from sparkserve.engines.vllm import behaviours, pages

# Fitted to recorded launches; docs/performance.md gives the method and the error.
_BUFFERS = int(0.25 * GIB)
_MOE_BUFFERS = int(0.45 * GIB)
_FAST_LINK_BUFFERS = int(1.8 * GIB)  # NVLink or RDMA
_PCIE_BUFFERS = int(0.5 * GIB)
_DRAFT_BUFFERS = int(0.3 * GIB)
_CPU_PROCESSES = 2 * GIB
_LOGIT_COPIES = {"v1": 3.9, "v2": 2.15}  # by model runner
_V2_MOE = ("DeepseekV2ForCausalLM", "Qwen2MoeForCausalLM", "GraniteMoeForCausalLM")


def complete_settings(facts: Facts, settings: Settings) -> Settings:
    checkpoint, machine, release = facts.checkpoint, facts.machine, facts.release
    shape = checkpoint.shape
    # vLLM asks NVML for the memory, and takes GB10's lack of an answer for a small GPU.
    memory = 0 if machine.shares_host_memory or "A100" in machine.gpus[0].name else machine.total_bytes
    is_largest = memory >= 160 * GIB and behaviours.LARGEST_BATCH.holds(release)
    batch = 16384 if is_largest else 8192 if memory >= 70 * GIB else 2048
    usual_fraction = release.table.defaults.get("memory_fraction", 0.92 if release.base >= (0, 20) else 0.9)
    settings = settings.over(
        context=shape.context,
        batched_tokens=batch,
        sequences=min(1024 if memory >= 70 * GIB else 256 if machine.gpus else 128, settings.batched_tokens or batch),
        memory_fraction=1.0 if _is_extensible(facts, settings) else usual_fraction,
        kv_cache_dtype=checkpoint.quantization.kv if checkpoint.quantization.kv_in_config else None,
        prefix_caching=not shape.state or behaviours.HYBRID_PREFIX_CACHING.holds(release),
        state_dtype=shape.state and shape.state.ssm_dtype,
    )
    return settings.over(block_size=_choose_block_size(facts, settings))


def estimate_memory(facts: Facts, settings: Settings, extra_bytes: int) -> Memory:
    machine, layout = facts.machine, pages.lay_out_pages(facts, settings)
    weights = footprint.estimate_weights(facts, settings)
    inside, outside = _estimate_overhead(facts, settings)
    inside += extra_bytes
    budget = int((settings.memory_fraction or 0) * machine.total_bytes)
    if _is_extensible(facts, settings):
        budget = min(budget, machine.free_bytes - outside - GIB)
    kv = settings.kv_cache_bytes or budget - weights - inside
    has_graphs = facts.checkpoint.shape.state and not settings.eager and machine.gpus
    return Memory(
        total_bytes=machine.total_bytes,
        free_bytes=machine.free_bytes,
        weights_bytes=weights,
        overhead_bytes=inside + outside,
        outside_bytes=outside,
        kv_bytes=kv - kv % layout.block_bytes,
        request_bytes=layout.request_blocks * layout.block_bytes,
        sequence_bytes=layout.sequence_blocks * layout.block_bytes if facts.checkpoint.shape.state else 0,
        sequence_limit=max(kv // layout.block_bytes, 0) if has_graphs else None,
        error_bytes=0 if settings.kv_cache_bytes else _estimate_error(facts, weights),
        loading_bytes=loading.estimate_peak(facts, settings, weights),
        buffer_bytes=loading.estimate_buffers(facts, settings, threaded=False),
    )


def derive_settings(facts: Facts, settings: Settings) -> list[Decision]:
    """Decide the settings that follow from the chosen ones: the batch size and the loader."""
    release = facts.release
    if not behaviours.TOUCHES_PAGES.holds(release):
        loader = loading.choose_eager_loading(facts, settings)
    elif not release.install or loading.DIRECT_FORMAT in release.packages:  # these releases depend on it
        loader = loading.choose_direct_loading(facts, settings)
    else:
        loader = []
    return [*_choose_batch(facts, settings), *loader]


def find_objections(facts: Facts, settings: Settings, memory: Memory) -> list[Finding]:
    """Return a finding for each of vLLM's start-up checks that these settings would fail."""
    found = []
    sequences, batch = settings.sequences or 0, settings.batched_tokens or 0
    asked = math.ceil((settings.memory_fraction or 0) * memory.total_bytes)
    free = memory.free_bytes - facts.machine.cuda_context_bytes
    unchecked = _is_extensible(facts, settings) or (settings.kv_cache_bytes and not facts.machine.gpus)
    if asked > free and not unchecked:
        message = f"--gpu-memory-utilization {settings.memory_fraction} asks for {size(asked)}; {size(free)} is free."
        found.append(Finding("error", "fraction-too-high", message))
    if memory.sequence_limit is not None and memory.request_bytes <= memory.kv_bytes:
        doubt = memory.sequence_limit * memory.error_bytes // memory.kv_bytes
        if sequences > memory.sequence_limit - doubt:
            message = f"--max-num-seqs {sequences} needs as many state blocks, and about {memory.sequence_limit} fit."
            level: Level = "error" if sequences > memory.sequence_limit + doubt else "warning"
            found.append(Finding(level, "state-too-small", message, tight=True))
    if (slots := _count_drafting_slots(facts, settings)) >= batch:
        message = f"The draft reserves {slots:,} tokens of each batch for {sequences} sequences; a batch has {batch:,}."
        fix = "Lower --max-num-seqs or num_speculative_tokens, or raise --max-num-batched-tokens."
        found.append(Finding("error", "draft-batch", message, fix, change={"sequences": 32}))
    if (least := max(sequences, _measure_aligned_block(facts, settings))) > batch:
        message = f"A batch of {batch:,} tokens is less than the sequences or one cache block ({least:,})."
        enough = round_up(least, 2048)
        fix = f"Use --max-num-batched-tokens {enough}."
        found.append(Finding("error", "batch-too-small", message, fix, change={"batched_tokens": enough}))
    return found


def _choose_batch(facts: Facts, settings: Settings) -> list[Decision]:
    """Decide on a larger batch if the default cannot hold the sequences, the draft's slots or a cache block."""
    full = complete_settings(facts, settings)
    least = max(_count_drafting_slots(facts, full) + 1024, full.sequences or 0, _measure_aligned_block(facts, full))
    if least <= (full.batched_tokens or 0):
        return []
    why = "A batch must hold every sequence, the draft's slots and a whole cache block."
    return [Decision("batched_tokens", round_up(least, 2048), why, "vllm config/vllm.py")]


def _choose_block_size(facts: Facts, settings: Settings) -> int:
    """Return vLLM's default block size in tokens. A hybrid model's blocks are a multiple of it."""
    shape, is_long = facts.checkpoint.shape, behaviours.LONG_BLOCKS.holds(facts.release)
    if not facts.machine.gpus or (is_long and shape.state and any(kind.latent for kind in shape.attention)):
        return 128
    # Gated DeltaNet can take a checkpoint only every 64 tokens.
    is_delta_net = shape.state and shape.state.kind == "linear-attention"
    return 64 if is_long or (is_delta_net and behaviours.keeps_checkpoint(facts, settings)) else 16


def _is_extensible(facts: Facts, settings: Settings) -> bool:
    """Return True if the KV cache is sized after warm-up from what is really free, with no start-up check."""
    is_open = bool(facts.machine.gpus) and settings.kv_cache_bytes is None
    return is_open and behaviours.EXTENSIBLE_CACHE.holds(facts.release)


def _count_drafting_slots(facts: Facts, settings: Settings) -> int:
    """Return the tokens of each batch that the draft reserves."""
    if behaviours.DRAFT_SHARES_BATCH.holds(facts.release):
        return 0
    masked = (settings.draft_tokens or 1) - 1
    each = {"dflash": masked, "dspark": masked, "draft_model": 1}.get(settings.speculation or "", 0)
    return each * (settings.sequences or 0)


def _measure_aligned_block(facts: Facts, settings: Settings) -> int:
    """Return the tokens of the cache block that must fit in a batch, or 0 if none must.

    Older releases assert that it does when the prefix cache keeps only the last state.
    """
    state = facts.checkpoint.shape.state
    asserts = not behaviours.BLOCK_MAY_EXCEED_BATCH.holds(facts.release)
    keeps_last = state and (state.kind == "linear-attention" or settings.state_strategy == "align")
    aligned = asserts and keeps_last and settings.prefix_caching
    return pages.lay_out_pages(facts, settings).block_tokens if aligned else 0


def _estimate_overhead(facts: Facts, settings: Settings) -> tuple[int, int]:
    """Return the overhead in bytes that vLLM takes out of its budget, and that which it takes on top."""
    shape, machine, sequences = facts.checkpoint.shape, facts.machine, settings.sequences or 1
    if not machine.gpus:
        return _CPU_PROCESSES + footprint.estimate_activations(facts, settings), 0
    v2 = _runs_on_v2(facts, settings)
    sampled = sequences * (1 + (settings.draft_tokens or 0) / 2)
    peak = max(
        int(sampled * shape.vocabulary * 4 * _LOGIT_COPIES["v2" if v2 else "v1"]),
        footprint.estimate_activations(facts, settings) + _estimate_latent_workspace(facts, settings),
        _estimate_compiling(facts, settings),
        footprint.VISION_PEAK if footprint.loads_media_tower(facts, settings) else 0,
    )
    inside = _BUFFERS + peak
    inside += _MOE_BUFFERS * min(settings.batched_tokens or 0, 2048) // 2048 if shape.experts else 0
    if settings.gpus > 1:
        inside += _FAST_LINK_BUFFERS if machine.unified or machine.sm in (80, 90, 100, 103) else _PCIE_BUFFERS
    inside += _DRAFT_BUFFERS if settings.speculation else 0
    inside += footprint.UNIFIED_EXTRA if machine.unified else 0
    outside = machine.cuda_context_bytes
    graphs = 0 if settings.eager else int((0.45 + 0.55 * min(sequences, 512) / 512) * GIB)
    if v2 and not behaviours.V2_BUDGETS_GRAPHS.holds(facts.release):
        return inside, outside + graphs
    return inside + graphs, outside


def _runs_on_v2(facts: Facts, settings: Settings) -> bool:
    """Return True if vLLM runs the model on its V2 model runner."""
    if settings.speculation in LOOKUP_METHODS and not behaviours.V2_LOOKS_UP.holds(facts.release):
        return False
    shape = facts.checkpoint.shape
    is_dense = not shape.state and (not shape.experts or facts.checkpoint.architecture in _V2_MOE)
    return (behaviours.V2_FOR_DENSE if is_dense else behaviours.V2_FOR_ALL).holds(facts.release)


def _estimate_compiling(facts: Facts, settings: Settings) -> int:
    """Return the peak bytes of compiling the model.

    On one GPU, a start that compiles peaks at about the size of the embedding table, and one that finds the compiled
    model in its cache does not. We cannot tell which it will be, so this is the middle.
    """
    shape = facts.checkpoint.shape
    return 0 if settings.eager or settings.tp > 1 else shape.vocabulary * shape.hidden


def _estimate_latent_workspace(facts: Facts, settings: Settings) -> int:
    """Return the bytes of MLA's prefill workspace, or 0 for other attention.

    MLA expands earlier context to whole heads, 64K tokens at a time; 256 elements a head is usual.
    """
    shape = facts.checkpoint.shape
    tokens = min(8 * (settings.context or 0), 2**16) if shape.attention[0].latent else 0
    return tokens * shape.heads // settings.tp * 256 * 2


def _estimate_error(facts: Facts, weights: int) -> int:
    """Return the margin of error of the memory estimate, in bytes."""
    return int(3.5 * GIB) if facts.machine.unified else GIB + int(0.015 * weights)
