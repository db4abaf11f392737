"""Reads what each layer is from the names and shapes of its tensors, whatever the config calls it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from sparkserve.checkpoint import weights
from sparkserve.core.checkpoint import Tensors

_ROLES = {
    "query": ("q_proj", "q_b_proj", "wq", "wq_b", "query", "q"),
    "key": ("k_proj", "wk", "key", "k"),
    "value": ("v_proj", "wv", "value", "v"),
    "fused": ("qkv_proj", "query_key_value", "wqkv", "Wqkv", "W_pack", "qkv"),
    "latent": ("kv_a_proj_with_mqa", "wkv_a_with_mqa", "wkv_a"),
    "output": ("o_proj", "out_proj", "wo"),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}
# These have projections with the same names, and keep no cache that grows with the text.
_ASIDE = re.compile(
    r"indexer|compressor|cross_att|encoder_attn|EncDec|(^|\.)(ple|engram|mlp|ffn|feed_forward)\.|expert"
)
_ATTENTION = re.compile(r"att(n|ention)|mixer", re.IGNORECASE)
_RECURRENT = re.compile(r"(^|\.)(A_log|dt_bias|time_decay\w*|rg_lru|igate_preact)(\.|$)")
_CONVOLUTION = re.compile(r"conv_?1d\.weight$")


@dataclass(frozen=True)
class Projections:
    """One attention module. A width is in elements for a token, and 0 where no tensor shows it."""

    key: int = 0
    value: int = 0
    fused: int = 0  # of the query, the key and the value together
    latent: int = 0


@dataclass(frozen=True)
class Recurrence:
    """The sizes of a recurrent module, as its tensors show them."""

    decay: tuple[int, ...]  # the shape of A_log
    channels: int  # of its convolutions
    kernel: int
    inner: int


@dataclass(frozen=True)
class LayerParts:
    """What one layer's tensors show: its attention modules and its recurrent part."""

    attention: tuple[Projections, ...] = ()
    recurrence: Recurrence | None = None
    mixes_tokens: bool = False  # it has a module that may be attention, even if none of its parts is known


def read_layer_parts(tensors: Iterable[Tensors], layers: int) -> list[LayerParts]:
    """Return what the tensors show of each layer, or [] unless they are those of exactly this many layers."""
    stacks: defaultdict[str, defaultdict[int, dict[str, Tensors]]] = defaultdict(lambda: defaultdict(dict))
    for group in tensors:
        found = weights.LAYER.search(group.name)
        if found and weights.classify_tensor(group.name, layers) not in ("vision", "mtp"):
            stacks[group.name[: found.start(1)]][int(found[1])][group.name[found.end() :]] = group
    whole = [(prefix, stack) for prefix, stack in stacks.items() if stack.keys() == set(range(layers))]
    _, stack = min(whole, key=lambda each: "encoder" in each[0], default=("", None))
    return [_read_layer(stack[number]) for number in range(layers)] if stack else []


def _read_layer(tensors: Mapping[str, Tensors]) -> LayerParts:
    own = {name: group for name, group in tensors.items() if not _ASIDE.search(name)}
    recurrent = {name.partition(".")[0] for name in own if _RECURRENT.search(name)}
    inside = {name: group for name, group in own.items() if name.partition(".")[0] in recurrent}
    modules: defaultdict[str, dict[str, dict[str, Tensors]]] = defaultdict(dict)
    for name in sorted(own.keys() - inside.keys()):
        *path, projection, part = ["", *name.split(".")]
        if role := _ROLE_OF.get(projection):
            modules[".".join(path)].setdefault(role, {})[part] = own[name]
    attention = tuple(
        Projections(*(_count_outputs(roles.get(role, {})) for role in ("key", "value", "fused", "latent")))
        for roles in modules.values()
        if roles.keys() - {"output"}
    )
    mixes = bool(attention) or any(_ATTENTION.search(name) and "norm" not in name for name in own)
    return LayerParts(attention, _read_recurrence(inside) if inside else None, mixes)


def _read_recurrence(tensors: Mapping[str, Tensors]) -> Recurrence:
    shapes = {name: group.shape for name, group in tensors.items() if group.shape}
    convolutions = [shape for name, shape in shapes.items() if _CONVOLUTION.search(name)]
    outputs = (
        group.shape[-1] * (2 if group.dtype == "U8" else 1)  # 4-bit weights come two to a byte
        for name, group in tensors.items()
        if name.endswith(("o_proj.weight", "out_proj.weight")) and group.shape
    )
    return Recurrence(
        decay=next((shape for name, shape in shapes.items() if name.endswith("A_log")), ()),
        channels=sum(shape[0] for shape in convolutions),
        kernel=max((shape[-1] for shape in convolutions), default=0),
        inner=next(outputs, 0),
    )


def _count_outputs(parts: Mapping[str, Tensors]) -> int:
    """Return a linear layer's output width, or 0 if unknown. Packed weights may hide it, and their scales show it."""
    matrices = {part: group for part, group in parts.items() if len(group.shape) == 2}
    if "qweight" in matrices:
        return matrices["scales"].shape[1] if "scales" in matrices else 0
    weight = matrices.get("weight") or matrices.get("weight_packed")
    if not weight:
        return 0
    scale = matrices.get("weight_scale")
    is_plain = weight.dtype not in ("U8", "I32", "U32") or (scale and scale.shape[0] == weight.shape[0])
    return weight.shape[0] if is_plain else 0
