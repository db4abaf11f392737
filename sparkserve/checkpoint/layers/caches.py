"""Adds up the caches of all the layers. Where something is not understood it counts the most, and says so."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sparkserve.checkpoint.config import ModelConfig
from sparkserve.checkpoint.layers import attention, kinds, state
from sparkserve.checkpoint.layers.kinds import Kind
from sparkserve.checkpoint.layers.loops import Loops
from sparkserve.checkpoint.layers.parts import LayerParts, Projections
from sparkserve.core.checkpoint import Attention, State
from sparkserve.core.units import plural

# Keys that may change what a layer keeps, and keys that look so but never do.
_CACHE_KEYS = re.compile(
    r"window|(^|_)swa|local_(att|layer)|compress|kv_?(shar|source|reuse|cache|lora)|(shar|reus)\w*_kv|(^|_)cla(_|$)"
    r"|loop|recur|(attn|attention|layer|block|mixer)s?_(pattern|types|type_list|configs|indices|ids|idxs)"
)
_HARMLESS_KEYS = re.compile(
    r"mlp|ffn|moe|expert|rope|norm|bias|sink|mtp|dspark|eagle|engram|ple_|vision|image|audio|compression_config|llm_compressor"
    r"|quant|dtype|target_layer|max_window_layers|use_sliding_window|index|attention_heads|scale"
)
_PATTERN = re.compile(r"_pattern$|attn_idxs$|attention_types$|^hybrid_layer_ids$")


@dataclass(frozen=True)
class Caches:
    attention: tuple[Attention, ...]  # never empty; those that grow with the context come first
    state: State | None
    doubts: tuple[str, ...]


@dataclass(frozen=True)
class Stack:
    """A model's stack of layers: the config, sizes and tensors from which its caches are worked out."""

    config: ModelConfig
    layers: int
    hidden: int
    heads: int
    context: int
    layer_parts: list[LayerParts]
    loops: Loops


def count_caches(stack: Stack) -> Caches:
    """Return the attention caches and recurrent state of all the layers, and any doubts about them."""
    config = stack.config
    stated = kinds.read_kinds(config, stack.layers)
    layer_parts: Sequence[LayerParts | None] = stack.layer_parts or [None for _ in range(stack.layers)]
    defaults: list[Kind] = ["state" if is_recurrent(config) else "full"] * stack.layers
    layers = [_correct_kind(kind, parts, stack) for kind, parts in zip(stated or defaults, layer_parts, strict=True)]
    copies = [1] * stack.layers if stack.loops.shares_cache else stack.loops.passes
    counts: Counter[Attention] = Counter()
    # Gemma's last layers reuse the caches of earlier ones.
    for number in range(stack.layers - (config.find_count("num_kv_shared_layers") or 0)):
        if layers[number] not in ("state", "none"):
            for cache in _list_layer_caches(stack, number, layers[number] == "sliding", layer_parts[number]):
                counts[cache] += copies[number]
    found = [replace(each, layers=count) for each, count in counts.items()]

    each_layer = zip(layers, layer_parts, stack.loops.passes, strict=True)
    recurrent = sum(passes for kind, parts, passes in each_layer if kind == "state" or (parts and parts.recurrence))
    kept, doubts = _size_state(stack, recurrent)
    if not found:  # the engines' pools are laid out around attention
        found = attention.read_attention(config, 0, False, stack.hidden, stack.heads)
        doubts += ["The model has no attention layers; one is counted, as a margin."]
    doubts += _list_doubts(stack, layers, has_pattern=stated is not None)
    return Caches(tuple(sorted(found, key=lambda each: each.window is not None)), kept, tuple(doubts))


def is_recurrent(config: ModelConfig) -> bool:
    """Return True if the model is purely recurrent, with no attention at all."""
    return bool(config.get("state_size")) and not config.get("num_attention_heads")


def _correct_kind(kind: Kind, parts: LayerParts | None, stack: Stack) -> Kind:
    """Return a layer's kind, corrected by what its tensors show.

    Linear attention may have the very tensors of attention, so a config that says so is believed.
    """
    if parts is None or kind in ("state", "hybrid", "none") or parts.attention:
        return kind
    if parts.recurrence:
        return "state"
    shows_attention = any(each.attention for each in stack.layer_parts)
    return "none" if shows_attention and not parts.mixes_tokens else kind


def _list_layer_caches(stack: Stack, number: int, sliding: bool, parts: LayerParts | None) -> list[Attention]:
    stated = attention.read_attention(stack.config, number, sliding, stack.hidden, stack.heads)
    if stated[0].fixed_bytes:
        return stated
    if (stated[0].window or 0) >= stack.context:  # such a window never closes
        stated = [replace(stated[0], window=None)]
    if not parts or not parts.attention:
        return stated
    return [_correct_width(stated[0], projections, stack.heads) for projections in parts.attention]


def _correct_width(stated: Attention, seen: Projections, heads: int) -> Attention:
    """Return a layer's cache with the width that its tensors show, where that differs from the config's."""
    if seen.latent:
        return replace(stated, kv_heads=1, head_width=seen.latent, latent=True)
    if stated.latent:
        return stated
    if seen.key:
        width = seen.key + (seen.value or seen.key)  # some layers cache their keys as values too
        kv_heads, rest = divmod(width, stated.head_width)
        kv_heads = math.gcd(stated.kv_heads, seen.key) if rest else kv_heads
        return replace(stated, kv_heads=kv_heads, head_width=width // kv_heads)
    # A fused projection may hold a gate too, so it can only show that there are fewer heads.
    kv_heads, rest = divmod(seen.fused - heads * stated.head_width // 2, stated.head_width)
    return replace(stated, kv_heads=kv_heads) if 0 < kv_heads < stated.kv_heads and not rest else stated


def _size_state(stack: Stack, layers: int) -> tuple[State | None, list[str]]:
    """Return the state that this many recurrent layers keep, and any doubt about its size."""
    if not layers:
        return None, []
    seen = next((parts.recurrence for parts in stack.layer_parts if parts.recurrence), None)
    if found := state.read_state(stack.config, layers, stack.hidden, stack.heads, seen):
        return found, []
    keys = [key for key in stack.config.list_unread() if re.search("mamba|ssm|linear|lightning|state|conv|lru", key)]
    unread = f" ({_join_keys(keys)} not understood)" if keys else ""
    subject = f"The state of {plural(layers, 'recurrent layer')}"
    doubt = f"{subject} is of an unknown size{unread}, so a large one is counted."
    return state.bound_state(layers, stack.hidden, seen), [doubt]


def _list_doubts(stack: Stack, layers: list[Kind], has_pattern: bool) -> list[str]:
    """List a sentence for each part of the config that may change the cache and is not understood."""
    config, doubts = stack.config, []
    if unknown := [number for number, kind in enumerate(layers) if kind == "unknown"]:
        key, names = kinds.read_names(config)
        name = f" {str(names[unknown[0] % len(names)])[:40]!r}" if names else ""
        doubts.append(
            f"The layer type{name} in {key or 'block_configs'} is not understood, so it counts as full attention."
        )
    key, window = kinds.read_window(config)
    is_compressed = attention.is_compressed(config)
    if window and window < stack.context and not has_pattern and not is_compressed:
        doubts.append(f"The config gives {key} but not which layers have it, so all count as full attention.")
    keys = [key for key in config.list_unread() if _CACHE_KEYS.search(key) and not _HARMLESS_KEYS.search(key)]
    # A list that names every layer leaves nothing for a pattern to say.
    if kinds.read_names(config)[1]:
        keys = [key for key in keys if not _PATTERN.search(key)]
    if stack.loops.assumption:  # such keys may add to the cache, so they make it no upper bound
        keys = [key for key in keys if "loop" not in key]
    if keys:
        doubts.append(f"{_join_keys(keys)} not understood in the config, so no saving is counted on.")
    return doubts


def _join_keys(keys: list[str]) -> str:
    """Join up to four keys as the subject of a sentence, ending in "is" or "are"."""
    return f"{', '.join(key[:40] for key in keys[:4])} {'is' if len(keys) == 1 else 'are'}"
