"""Sorts tensors into the parts of a model, by Hugging Face's names or by GGUF's."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from sparkserve.core.checkpoint import Tensors, Weights

LAYER = re.compile(r"(?:^|\.)(?:layers|layer|blocks|blk|h)\.(\d{1,9})\.")
_MEDIA = re.compile(r"vis(ion|ual)|audio|multi_?modal|mm_projector|image_(newline|encoder)|^(mlp1|mmproj)\.")
_MTP = re.compile(r"(^|\.)mtp[._]")
_EXPERTS = re.compile(r"\.experts\.|_(ch)?exps\.")
_TABLE = re.compile(r"\.(engram|ple)\.(.*[._])?(table|embed|embedding)s?\.")
_EMBEDDING = re.compile(r"embed_tokens|(^|[._])embeddings?\.weight|(^|\.)(wte|wpe|embed)\.|(token|position)_embd\.")
_HEAD = re.compile(r"(^|\.)(lm_head|unembed)\.|^(output|head)\.")
_IN_MLP = re.compile(r"(moe|mlp|ffn|feed_forward)\.(?=(\w+)(\.\w+)?$)")
_NOT_PACKED = re.compile(r"\.experts\.|share|conv")
_REPLICATED = re.compile(r"\.(gate|router(\.proj)?|shared_expert_gate|q_a_proj|kv_a_proj_with_mqa)\.[^.]+$")


def classify_tensor(name: str, layers: int) -> str:
    """Return the field of Weights that a tensor counts towards."""
    if _MEDIA.search(name):
        return "vision"
    layer = LAYER.search(name)
    # GLM and DeepSeek keep MTP as one more layer.
    if _MTP.search(name) or (layer and int(layer[1]) >= layers and "encoder." not in name):
        return "mtp"
    if _EXPERTS.search(name):
        return "experts"
    if _TABLE.search(name):
        return "tables"
    if _EMBEDDING.search(name):
        return "embedding"
    if _HEAD.search(name):
        return "head"
    return "replicated" if _REPLICATED.search(name) or "norm" in name else "dense"


def name_packed_experts(tensors: Sequence[Tensors]) -> tuple[Tensors, ...]:
    """Put `experts.` in the names of 3-D tensors that stack the experts, and of their scales, as the engines do."""

    def find_module(name: str) -> str | None:
        found = _IN_MLP.search(name)
        return name[: found.end(2)] if found and not _NOT_PACKED.search(name) else None

    def rename(group: Tensors) -> Tensors:
        return replace(group, name=_IN_MLP.sub(r"\1.experts.", group.name, count=1))

    packed = {find_module(group.name) for group in tensors if len(group.shape) > 2 and min(group.shape) > 1} - {None}
    return tuple(rename(group) if find_module(group.name) in packed else group for group in tensors)


def tally_weights(tensors: Iterable[Tensors], layers: int, tied: bool) -> Weights:
    """Add up the bytes that each part of the model takes once it is loaded."""
    parts: Counter[str] = Counter()
    for group in tensors:
        # On a GPU the engines load 32-bit weights as 16-bit ones; scales stay as they are.
        halved = group.dtype == "F32" and group.name.endswith("weight")
        parts[classify_tensor(group.name, layers)] += group.bytes // 2 if halved else group.bytes
    if tied and parts["embedding"]:
        del parts["head"]
    return Weights(**parts)
