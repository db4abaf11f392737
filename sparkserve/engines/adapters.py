"""The memory that an engine reserves for LoRA adapters, whether or not any is loaded."""

from sparkserve.core.plan import Facts
from sparkserve.core.settings import Settings
from sparkserve.core.units import ceil_div

_DEFAULT_RANK = 16


def estimate_slots(facts: Facts, settings: Settings) -> int:
    """Return the bytes that LoRA slots take on one GPU.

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
    return slots * (settings.lora_rank or _DEFAULT_RANK) * ceil_div(shape.layers, settings.pp) * (attention + mlp) * 2
