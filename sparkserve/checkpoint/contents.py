"""What a checkpoint holds, in the terms that people use for the parts of a model."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from sparkserve.checkpoint import quantization, weights
from sparkserve.checkpoint.quantization import Module
from sparkserve.checkpoint.verify import export_faults, scales
from sparkserve.core.checkpoint import Checkpoint

OTHER = "norms and other"
_WHOLE = {
    "vision": "vision tower",
    "mtp": "MTP layers",
    "embedding": "embedding",
    "head": "output head",
    "tables": "n-gram tables",
}
_COMPONENTS = {
    "KV scales": re.compile(r"\.(k|v|kv)_scale$"),
    OTHER: re.compile(r"norm|e_score_correction|(^|\.)ln_"),
    "shared experts": re.compile(r"\.shared_experts?\.|_shexp$"),
    "experts": re.compile(r"\.experts\.|_(ch)?exps$"),
    "routers": re.compile(r"\.(gate|router(\.\w+)?|shared_expert_gate|ffn_gate_inp|exp_probs_b)$"),
    "attention": re.compile(r"\.(self_attn|attn|attention)\.|\.mixer\.[qkvo]_proj|^blk\.\d+\.attn_"),
    "MLP": re.compile(r"\.(mlp|feed_forward|ffn)\.|\.mixer\.(up|down)_proj|^blk\.\d+\.(ffn|channel_mix)_"),
    "recurrent layers": re.compile(r"\.(linear_attn|mixer|mamba)\.|^blk\.\d+\.(ssm_|shortconv|time_mix_)"),
}


@dataclass(frozen=True)
class Component:
    """The modules of one part of the model that are stored the same way."""

    name: str
    scheme: str
    layers: tuple[int, ...]
    parameters: int
    bytes: int


def list_modules(checkpoint: Checkpoint) -> dict[str, Module]:
    found = quantization.list_modules(checkpoint.tensors, export_faults.read_declaration(checkpoint))
    return {module.name: module for module in found}


def place_module(name: str, layers: int) -> tuple[str, int | None]:
    """Return a module's component, and the number of its layer in the language model if it has one."""
    if whole := _WHOLE.get(weights.classify_tensor(f"{name}.weight", layers)):
        return whole, None
    layer = weights.LAYER.search(name)
    component = next((component for component, pattern in _COMPONENTS.items() if pattern.search(name)), OTHER)
    return component, int(layer[1]) if layer else None


def list_components(checkpoint: Checkpoint) -> list[Component]:
    """List a checkpoint's components with their layers, parameters and bytes, the largest first."""
    groups = defaultdict(list)
    for module in list_modules(checkpoint).values():
        component, layer = place_module(module.name, checkpoint.shape.layers)
        groups[component, module.scheme].append((layer, module))
    bits = export_faults.read_declaration(checkpoint).get("bits")
    found = [
        Component(
            *key,
            layers=tuple(sorted({layer for layer, _ in members if layer is not None})),
            parameters=sum(_count_parameters(module, bits if bits in (2, 3, 8) else 4) for _, module in members),
            bytes=sum(module.bytes for _, module in members),
        )
        for key, members in groups.items()
    ]
    return sorted(found, key=lambda component: -component.bytes)


def sum_bytes_by_dtype(checkpoint: Checkpoint) -> dict[str, int]:
    totals: Counter[str] = Counter()
    for group in checkpoint.tensors:
        totals[group.dtype] += group.bytes
    return dict(totals.most_common())


def count_tensors(checkpoint: Checkpoint) -> int:
    return sum(group.count for group in checkpoint.tensors)


def format_ranges(layers: Iterable[int]) -> str:
    """Format layer numbers as ranges, such as `0, 40-47`. A scattered set gets only its span and count."""
    numbers = sorted(layers)
    firsts = [number for number in numbers if number - 1 not in numbers]
    lasts = [number for number in numbers if number + 1 not in numbers]
    if len(firsts) > 4:
        return f"{numbers[0]}-{numbers[-1]} ({len(numbers)} of them)"
    return ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))


def _count_parameters(module: Module, packed_bits: int) -> int:
    """Count a module's parameters. Scales and zero points are not parameters, and a packed element holds several."""
    count, bits = 0, 8 if module.scheme == "int8" else packed_bits
    for suffix, group in module.tensors.items():
        if suffix.rstrip("+") in ("weight", "weight_packed", "qweight", "blocks") and group.dtype in ("U8", "I32"):
            count += group.bytes * 8 // bits
        elif suffix.rstrip("+") in ("weight", "bias") and not scales.SCALE.search(group.name):
            count += group.count * math.prod(group.shape)
    return count
