"""SGLang's defaults and memory pools, by release (srt/mem_cache/kv_cache_configurator.py and its forerunner)."""

from dataclasses import replace

from sparkserve.core.finding import Finding
from sparkserve.core.machine import Machine
from sparkserve.core.plan import Decision, Facts, Memory
from sparkserve.core.settings import Settings
from sparkserve.core.units import GIB, MIB, size
from sparkserve.engines import footprint, loading
from sparkserve.engines.sglang import behaviours, pools, quantizing

# By the memory that a GPU stays under: the prefill chunk, and the largest graph below and from four GPUs.
_TIERS = ((20, 2048, 8, 8), (35, 2048, 24, 80), (60, 4096, 32, 160), (160, 8192, 256, 512), (2**31, 16384, 512, 512))
_BUFFERS = int(1.5 * GIB)
_LOAD_SLACK = 128 * MIB
_LINK_BUFFERS = GIB  # taken before SGLang measures what is free
# By MoE kernel, as a share of the experts' bytes. `triton_kernel` lays them out anew, as measured once with
# gpt-oss-20b on an H100. Plain `triton` widens them to 16 bits.
_MXFP4_GROWTH = {"triton_kernel": 0.14, "triton": 2.7}


def measure_free_at_start(machine: Machine) -> int:
    return max(machine.free_bytes - machine.cuda_context_bytes, 1)


def complete_settings(facts: Facts, settings: Settings) -> Settings:
    checkpoint, state, release = facts.checkpoint, facts.checkpoint.shape.state, facts.release
    chunk, graph = _choose_batches(facts, settings)
    settings = settings.over(
        context=checkpoint.shape.context,
        batched_tokens=chunk,
        graph_batch=graph,
        sequences=48 if settings.speculation else None,
        draft_tokens=3 if settings.speculation else None,
        kv_cache_dtype=checkpoint.quantization.kv if checkpoint.quantization.method != "compressed-tensors" else None,
        state_dtype=(state and state.ssm_dtype) or "float32",
        state_ratio=release.table.defaults.get("state_ratio", 0.9),
        state_strategy="extra_buffer" if behaviours.EXTRA_STATE_BUFFER.holds(release) else "no_buffer",
        window_ratio=pools.get_default_window_ratio(facts),
        window_cache=pools.splits_windows(facts, settings),
    )
    without_radix = state and settings.speculation and settings.state_strategy == "no_buffer"
    return settings.over(prefix_caching=not without_radix, memory_fraction=_compute_default_fraction(facts, settings))


def estimate_memory(facts: Facts, settings: Settings, extra_bytes: int) -> Memory:
    machine = facts.machine
    weights = footprint.estimate_weights(facts, settings) + _estimate_expert_growth(facts, settings)
    inside = _LOAD_SLACK + (_LINK_BUFFERS if settings.gpus > 1 else 0)
    room = int((settings.memory_fraction or 0) * measure_free_at_start(machine)) - weights - inside
    sequence_limit, state_bytes = pools.size_state_pool(facts, settings, room)
    state_bytes += pools.size_fixed_windows(facts, settings)
    token_bytes = pools.count_token_bytes(facts, settings)
    kv = room - state_bytes
    outside = _estimate_overhead(facts, settings) + extra_bytes
    return Memory(
        total_bytes=machine.total_bytes,
        free_bytes=machine.free_bytes,
        weights_bytes=weights,
        overhead_bytes=inside + outside,
        outside_bytes=outside,
        state_bytes=state_bytes,
        kv_bytes=min(kv, settings.kv_cache_tokens * token_bytes) if settings.kv_cache_tokens else kv,
        request_bytes=(settings.context or 1) * token_bytes,
        sequence_limit=sequence_limit,
        error_bytes=0 if settings.kv_cache_tokens else int((2 if machine.unified else 0.5) * GIB + 0.015 * weights),
        loading_bytes=_estimate_loading(facts, settings, weights),
        buffer_bytes=loading.estimate_buffers(facts, settings, threaded=facts.release.base > (0, 5, 9)),
    )


def derive_settings(facts: Facts, settings: Settings) -> list[Decision]:
    """Decide the settings that follow from the chosen ones: the pools' sizes and the loader."""
    return [*pools.decide_pools(facts, settings, complete_settings(facts, settings)), *_choose_loader(facts, settings)]


def find_objections(facts: Facts, settings: Settings, memory: Memory) -> list[Finding]:
    """Return findings if the state pool is too small for the requests."""
    if memory.sequence_limit == 0 and memory.kv_bytes > 0:
        message = (
            f"The state pool gets {size(memory.state_bytes)}, too little for one request, "
            "so SGLang stops (capture_bs=[0] in 0.5.9)."
        )
        return [Finding("error", "state-too-small", message)]
    if memory.sequence_limit and memory.sequence_limit < (settings.sequences or 0):
        message = f"The state pool holds {memory.sequence_limit} of the {settings.sequences} requests that may run."
        fix = "Raise --max-mamba-cache-size or --mem-fraction-static."
        return [Finding("warning", "few-state-slots", message, fix)]
    return []


def _choose_batches(facts: Facts, settings: Settings) -> tuple[int, int]:
    """Return SGLang's default prefill chunk, and the largest batch that gets a CUDA graph."""
    limit, chunk, graph, wide_graph = next(tier for tier in _TIERS if facts.machine.total_bytes < tier[0] * GIB)
    if limit == 35 and behaviours.LONGER_SMALL_CHUNKS.holds(facts.release):
        chunk, graph, wide_graph = 4096, 48, 160
    if settings.sequences and behaviours.GRAPHS_FOLLOW_REQUESTS.holds(facts.release):
        return chunk, settings.sequences
    return chunk, graph if settings.tp < 4 else wide_graph


def _compute_default_fraction(facts: Facts, settings: Settings) -> float:
    """Return the memory fraction that SGLang picks when given none. Amounts are in MiB, as in its source."""
    total, prefill_graphs = facts.machine.total_bytes / MIB, behaviours.PREFILL_GRAPHS.holds(facts.release)
    chunk = max(settings.batched_tokens or 0, 2048)
    reserve = 512 + 1.5 * chunk + 2 * (settings.graph_batch or 0) + 128 * settings.gpus
    if prefill_graphs and not settings.eager:
        reserve += 1536 if facts.checkpoint.shape.attention[0].latent else 464
    if total > 60 * 1024:
        reserve = max(reserve, 10 * 1024)
    if settings.speculation not in (None, "ngram") and not behaviours.NO_ROOM_FOR_DRAFT.holds(facts.release):
        reserve += 6144 if settings.speculation == "draft_model" else 4096 if prefill_graphs else 2048
    fraction = round(1 - reserve / total, 3)
    if (work := facts.checkpoint.shape.vision_work) and not settings.text_only:
        fraction *= 0.95 * max(0.8, min(1.05, 1 - 0.1 * (work / (24 * 1024**2) - 1)))
    return max(round(fraction, 3), 0.001)


def _choose_loader(facts: Facts, settings: Settings) -> list[Decision]:
    """Decide on eager loading, with one thread, where it helps. The usual eight would hold ten whole files."""
    eager = [] if _converts_after_loading(facts, settings) else loading.choose_eager_loading(facts, settings)
    return eager + [replace(each, setting="load_options", value={"enable_multithread_load": False}) for each in eager]


def _converts_after_loading(facts: Facts, settings: Settings) -> bool:
    return settings.quantization in quantizing.AFTER_LOADING and not facts.checkpoint.quantization.schemes


def _estimate_loading(facts: Facts, settings: Settings, weights: int) -> int:
    if _converts_after_loading(facts, settings):
        weights = footprint.estimate_weights(facts, replace(settings, quantization=None))
    return loading.estimate_peak(facts, settings, weights)


def _estimate_expert_growth(facts: Facts, settings: Settings) -> int:
    """Return the bytes that MXFP4 experts take beyond Marlin's padding, which is already counted.

    It follows srt/layers/quantization/mxfp4.py.
    """
    if "mxfp4" not in facts.checkpoint.quantization.experts:
        return 0
    swizzles = facts.machine.sm == 90 and not behaviours.MARLIN_FOR_MXFP4.holds(facts.release)
    growth = _MXFP4_GROWTH.get(settings.moe_backend or ("triton_kernel" if swizzles else ""), 0)
    return int(facts.checkpoint.weights.experts / settings.tp / settings.pp * growth)


def _estimate_overhead(facts: Facts, settings: Settings) -> int:
    """Return the bytes that SGLang takes outside its memory fraction. It errs on the high side."""
    graph_batch = 0 if settings.eager else min(settings.graph_batch or 0, settings.sequences or 2**31)
    activations = footprint.estimate_activations(facts, replace(settings, tensor_parallel=1))
    total = _BUFFERS + 2 * activations + 2 * MIB * graph_batch
    total += GIB if settings.speculation else 0
    total += footprint.VISION_PEAK if footprint.loads_media_tower(facts, settings) else 0
    return total + (footprint.UNIFIED_EXTRA if facts.machine.unified else facts.machine.cuda_context_bytes)
