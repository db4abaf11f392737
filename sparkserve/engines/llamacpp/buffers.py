"""Bounds the buffers in which llama.cpp computes a batch. Their true sizes depend on how its graph reuses them."""

from sparkserve.core.checkpoint import Checkpoint
from sparkserve.core.settings import Settings

SHAPING = ("context", "sequences", "batched_tokens", "kv_cache_tokens", "shared_kv", "flash_attention")  # a draft's too


def measure_compute(checkpoint: Checkpoint, settings: Settings) -> int:
    """Return a bound on one device's compute buffer."""
    shape, batch, cells = checkpoint.shape, settings.batched_tokens or 0, _count_cells(checkpoint, settings)
    logits = 0 if checkpoint.is_encoder else shape.vocabulary
    attention = 2 * shape.heads * max((each.head_width for each in shape.attention), default=0)
    scores = shape.heads * cells if settings.flash_attention == "off" else 0
    recurrent = 8 * shape.state.conv_channels if shape.state else 0
    mlp = 3 * shape.mlp_width + 2 * shape.active_experts * shape.hidden
    widest = max(logits, attention + scores, recurrent, mlp)
    return (
        4 * batch * (widest + 8 * shape.hidden)
        + measure_inputs(checkpoint, settings)
        + _measure_widened(checkpoint, settings)
    )


def measure_inputs(checkpoint: Checkpoint, settings: Settings) -> int:
    """Return the bytes of a batch's embeddings, and of its attention mask in F32 and F16."""
    masks = 2 if settings.window_cache is False or checkpoint.is_encoder else 1
    return (settings.batched_tokens or 0) * (
        8 * checkpoint.shape.hidden + 6 * masks * _count_cells(checkpoint, settings)
    )


def measure_outputs(checkpoint: Checkpoint, settings: Settings) -> int:
    """Return the bytes of the host's buffer for results. For vectors and scores, each token has a row."""
    shape, guesses = checkpoint.shape, (settings.draft_tokens or 64) if settings.speculation else 0
    rows = (settings.sequences or 1) * (1 + guesses) if checkpoint.task == "generate" else settings.batched_tokens or 0
    return 4 * rows * (shape.vocabulary + shape.hidden)


def _count_cells(checkpoint: Checkpoint, settings: Settings) -> int:
    """Count the tokens that one token may attend to."""
    if checkpoint.is_encoder:
        return settings.batched_tokens or 0
    return (settings.kv_cache_tokens or 0) // (1 if settings.shared_kv else settings.sequences or 1)


def _measure_widened(checkpoint: Checkpoint, settings: Settings) -> int:
    """Return the bytes of one layer's quantized cache in F16, as attention on a GPU reads it for a prompt."""
    if {settings.kv_cache_dtype, settings.value_cache_dtype} <= {None, "f16"}:
        return 0
    widest = max((each.kv_heads * each.head_width for each in checkpoint.shape.attention), default=0)
    return 2 * widest * (settings.kv_cache_tokens or 0)
