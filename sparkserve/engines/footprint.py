"""Memory that every engine takes in much the same way. docs/performance.md gives the calibration."""

from dataclasses import replace

from sparkserve.core import conversion, draft_config
from sparkserve.core.checkpoint import Attention
from sparkserve.core.plan import Facts
from sparkserve.core.settings import Settings
from sparkserve.core.units import GIB, ceil_div, round_up

UNIFIED_EXTRA = int(2.5 * GIB)  # the engine's processes come out of the same memory
VISION_PEAK = int(1.5 * GIB)

_DEFAULT_LORA_RANK = 16
_OWN_DRAFTS = ("mtp", "dspark")  # the methods whose tensors the checkpoint itself may hold
_KV_ELEMENT_BYTES = {"float32": 4, "fp8_ds_mla": 656 / 576, "fp8": 1, "int8": 1, "mxfp8": 1, "fp4": 9 / 16}


def measure_kv_element(settings: Settings) -> float:
    """Return the bytes of one element of the KV cache."""
    dtype = settings.kv_cache_dtype or settings.dtype or ""
    return next((count for name, count in _KV_ELEMENT_BYTES.items() if name in dtype), 2)


def loads_media_tower(facts: Facts, settings: Settings) -> bool:
    """Return True if the engine loads the model's vision or audio tower."""
    return bool(facts.checkpoint.weights.vision) and not settings.text_only


def estimate_weights(facts: Facts, settings: Settings) -> int:
    """Return the bytes of weights that one GPU loads: less the skipped parts, plus the draft and kernels' padding."""
    checkpoint = facts.checkpoint
    parts, shape = conversion.convert_weights(checkpoint, settings), checkpoint.shape
    experts = parts.experts / (settings.data_parallel or 1)  # data-parallel ranks share the experts out
    if "mxfp4" in checkpoint.quantization.experts and shape.expert_width:
        width = ceil_div(shape.expert_width, settings.tp)
        experts *= round_up(shape.hidden, 256) / shape.hidden * round_up(width, 128) / width
    stage = ceil_div(shape.layers, settings.pp) / shape.layers
    ends = parts.embedding + parts.head if settings.pp == 1 else max(parts.embedding, parts.head)
    sharded = (parts.dense + experts) * stage + ends + (parts.vision if loads_media_tower(facts, settings) else 0)
    sharded += 0 if _keeps_tables_off_gpu(facts, settings) else parts.tables
    if settings.draft_model and facts.draft:
        sharded += facts.draft.weights.language + facts.draft.weights.mtp - _measure_shared_embedding(facts, settings)
    elif settings.speculation in _OWN_DRAFTS:
        sharded += parts.mtp
    loaded = sharded / settings.tp + parts.replicated * stage
    offloaded = 0 if facts.machine.shares_host_memory else (settings.offload_gib or 0) * GIB
    return int(max(loaded - offloaded, 0)) + _estimate_lora_slots(facts, settings)


def _measure_shared_embedding(facts: Facts, settings: Settings) -> int:
    """Return the bytes of a trained draft's copy of the model's embedding, which the engines drop after loading."""
    draft, model = facts.draft, facts.checkpoint
    if not draft or settings.speculation == "draft_model" or settings.pp > 1:
        return 0
    return draft.weights.embedding if draft.weights.embedding == model.weights.embedding else 0


def _keeps_tables_off_gpu(facts: Facts, settings: Settings) -> bool:
    """Return True if the model's n-gram tables take none of the GPU's memory.

    A release that can put them in the host's memory does so unasked. On shared memory only a file helps.
    """
    if not facts.checkpoint.weights.tables:
        return False
    options = {key: str(value).lower() == "true" for key, value in (settings.table_options or {}).items()}
    if settings.table_backend == "file" or options.get("disk_offload"):
        return True
    if facts.machine.shares_host_memory:
        return False
    if facts.engine.flag_for("table_options", facts.release.table):
        return options.get("cpu_offload", True)
    can_offload = facts.engine.flag_for("offload_tables", facts.release.table) is not None
    return can_offload and settings.offload_tables is not False and facts.checkpoint.architecture.startswith("Qwen4")


def list_cached_layers(facts: Facts, settings: Settings, *, draft_windows: bool = False) -> list[Attention]:
    """List the attention layers of one pipeline stage, and the draft's, which mostly get a cache of full length."""
    shape = facts.checkpoint.shape
    kinds = [replace(kind, layers=ceil_div(kind.layers, settings.pp)) for kind in shape.attention]
    if settings.draft_model and facts.draft:
        if draft_config.name_format(facts.draft) == "assistant":  # it reads the model's own cache
            return kinds
        return kinds + [kind if draft_windows else replace(kind, window=None) for kind in facts.draft.shape.attention]
    if settings.speculation in _OWN_DRAFTS:
        kinds.append(replace(shape.attention[0], layers=max(shape.mtp_layers, 1), window=None))
    return kinds


def estimate_activations(facts: Facts, settings: Settings) -> int:
    """Return the peak bytes of one batch's activations: 16-bit values in the MLP and the residual stream."""
    shape = facts.checkpoint.shape
    return (settings.batched_tokens or 0) * 2 * 3 * (shape.mlp_width // settings.tp + shape.hidden)


def _estimate_lora_slots(facts: Facts, settings: Settings) -> int:
    """Return the bytes that LoRA slots take on one GPU, whether or not an adapter is loaded.

    Each slot has two 16-bit matrices of the largest rank for every linear layer.
    """
    if not (settings.lora or settings.adapters):
        return 0
    shape = facts.checkpoint.shape
    kind = shape.attention[0]
    head = kind.head_width // 2
    attention = 4 * shape.hidden + (2 * shape.heads * head + kind.kv_heads * kind.head_width) // settings.tp
    width = shape.expert_width if shape.experts else shape.mlp_width
    mlp = max(shape.experts, 1) * 3 * (shape.hidden + width // settings.tp)  # the hidden side is on every GPU
    slots = settings.lora_slots or facts.engine.traits.adapters.default_slots
    return (
        slots * (settings.lora_rank or _DEFAULT_LORA_RANK) * ceil_div(shape.layers, settings.pp) * (attention + mlp) * 2
    )
