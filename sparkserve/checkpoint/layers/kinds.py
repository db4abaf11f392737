"""Reads the kind of each layer from a config, in whichever way its publisher spells the pattern."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from sparkserve.checkpoint.config import ModelConfig, get_section

Kind = Literal["full", "sliding", "state", "hybrid", "none", "unknown"]

_NAMES: dict[Kind, tuple[str, ...]] = {
    "full": (
        *("full_attention", "attention", "global", "global_attention", "*"),
        *("deepseek_sparse_attention", "sparse_attention", "indexed_attention", "minimax_m3_sparse"),
        *("qwen_sparse_attention", "compressed_sparse_attention", "heavily_compressed_attention"),
    ),
    "sliding": (
        "sliding_attention",
        "chunked_attention",
        "window_attention",
        "local",
        "local_attention",
        "hybrid_sliding",
    ),
    "hybrid": ("hybrid",),  # full attention beside a recurrent part
    "state": ("linear_attention", "lightning-attn", "kda", "mamba", "mamba2", "recurrent", "M"),
    "none": ("mlp", "moe", "conv", "E", "-"),  # a short convolution keeps a few kilobytes
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names}
_NAME_KEYS = ("layer_types", "layers_block_type", "hybrid_override_pattern", "mixer_types", "attention_layers")
# What 0 and 1 stand for in a list with a number for each layer.
_FLAG_KEYS: dict[str, tuple[Kind, Kind]] = {
    "hybrid_layer_pattern": ("full", "sliding"),
    "sliding_window_layout": ("full", "sliding"),
    "attn_type_list": ("state", "full"),
}
# The kind of the layers that a list numbers, and that of the rest.
_INDEX_KEYS: dict[str, tuple[Kind, Kind]] = {
    "attn_layer_indices": ("full", "state"),
    "gqa_layers": ("full", "state"),
    "full_attn_idxs": ("full", "none"),
    "local_layer_ids": ("sliding", "full"),
}
# Every nth layer has full attention, and the rest are of this kind.
_PERIOD_KEYS: dict[str, Kind] = {
    "full_attention_interval": "state",
    "layer_group_size": "state",
    "sliding_window_pattern": "sliding",
    "_sliding_window_pattern": "sliding",
    "global_attn_every_n_layers": "sliding",
    "no_rope_layer_interval": "sliding",
}
_WINDOW_KEYS = ("sliding_window", "sliding_window_size", "attention_chunk_size", "attention_window_size", "window_size")


def read_names(config: ModelConfig) -> tuple[str, Sequence[Any]]:
    """Return the config key that lists each layer's type, and that list. Some lists go on to the MTP layers."""
    key = next((key for key in _NAME_KEYS if isinstance(config.get(key), list | str) and config.get(key)), "")
    return key, config.get(key) or []


def read_window(config: ModelConfig) -> tuple[str, int | None]:
    """Return the config key that gives the sliding window, and the window's length."""
    keys = [key for key in _WINDOW_KEYS if config.get(key) not in (None, False, -1)]
    if not keys or config.get("use_sliding_window") is False:
        return "", None
    return keys[0], config.find_count(keys[0]) or None


def read_kinds(config: ModelConfig, layers: int) -> list[Kind] | None:
    """Return the kind of each layer, or None if the config has no pattern that we know."""
    readers: Sequence[Callable[[ModelConfig, int], list[Kind] | None]] = (
        _read_named_kinds,
        _read_listed_kinds,
        _read_block_kinds,
        _read_periodic_kinds,
        _read_window_kinds,
    )
    return next(filter(None, (read(config, layers) for read in readers)), None)


def _repeat(pattern: Sequence[Any], layers: int) -> list[Any]:
    return [pattern[number % len(pattern)] for number in range(layers)]


def _read_named_kinds(config: ModelConfig, layers: int) -> list[Kind] | None:
    names = read_names(config)[1]
    return [_KINDS.get(str(name), "unknown") for name in _repeat(names, layers)] if names else None


def _read_listed_kinds(config: ModelConfig, layers: int) -> list[Kind] | None:
    """Read the layers' kinds from a list of 0s and 1s, or from a list of layer numbers."""
    for key, (off, on) in _FLAG_KEYS.items():
        if flags := config.list_counts(key):
            return [on if flag else off for flag in _repeat(flags, layers)]
    for key, (listed, rest) in _INDEX_KEYS.items():
        if numbers := set(config.list_counts(key)):
            return [listed if number in numbers else rest for number in range(layers)]
    linear = config.find_section("linear_attn_config")
    if isinstance(recurrent := linear.get("kda_layers"), list):
        first = 0 if 0 in recurrent else 1  # publishers count from either
        return ["state" if number + first in recurrent else "full" for number in range(layers)]
    return None


def _read_block_kinds(config: ModelConfig, layers: int) -> list[Kind] | None:
    """Read the layers' kinds from `block_configs`, which models made by architecture search have."""
    blocks = config.get("block_configs")
    if not isinstance(blocks, list) or len(blocks) < layers or not all(isinstance(each, dict) for each in blocks):
        return None

    def read_block(block: dict[str, Any]) -> Kind:
        if not (attention := get_section(block, "attention")):
            return _KINDS.get(str(block.get("block_type")), "unknown")
        if attention.get("no_op") or attention.get("replace_with_linear"):
            return "none"
        return "state" if attention.get("mamba") else "sliding" if attention.get("window_length") else "full"

    return [read_block(block) for block in blocks[:layers]]


def _read_periodic_kinds(config: ModelConfig, layers: int) -> list[Kind] | None:
    """Read the layers' kinds from a key that says how often a layer has full attention."""
    if period := config.find_count("attn_layer_period"):
        offset = config.find_count("attn_layer_offset") or 0
        return ["full" if number % period == offset else "state" for number in range(layers)]
    if isinstance(letters := config.get("sliding_window_pattern"), str) and letters:
        is_known = set(letters) <= {"L", "G"}  # local and global
        return ["sliding" if each == "L" else "full" for each in _repeat(letters, layers)] if is_known else None
    for key, rest in _PERIOD_KEYS.items():
        if period := config.find_count(key):
            return [rest if number % period else "full" for number in range(1, layers + 1)]
    return None


def _read_window_kinds(config: ModelConfig, layers: int) -> list[Kind] | None:
    """Mark the layers from `max_window_layers` on as sliding, if the model type's defaults say that all slide.

    Other types keep the pattern in their code, where we cannot see it.
    """
    if not config.get("every_layer_slides"):
        return None
    first = config.find_count("max_window_layers") or 0
    return ["sliding" if number >= first else "full" for number in range(layers)]
