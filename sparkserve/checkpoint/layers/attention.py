"""Reads from a config how much one attention layer keeps for a token."""

from dataclasses import replace
from typing import Any

from sparkserve.checkpoint.config import ModelConfig, get_section
from sparkserve.checkpoint.layers import kinds
from sparkserve.core.checkpoint import Attention

_KV_HEAD_KEYS = (
    *("num_key_value_heads", "num_kv_heads", "n_kv_heads", "kv_n_heads", "n_head_kv"),
    *("multi_query_group_num", "num_attention_groups", "num_query_groups"),
)
_WIDTH_KEYS = (*_KV_HEAD_KEYS, "head_dim", "v_head_dim", "kv_lora_rank", "qk_rope_head_dim")
_HEAD_WIDTH_KEYS = ("head_dim", "kv_channels", "d_kv", "attention_head_dim")
_INDEXED_RATIO = 4  # only DeepSeek V4's lightly compressed layers have an indexer


def read_attention(config: ModelConfig, number: int, sliding: bool, hidden: int, heads: int) -> list[Attention]:
    """Return the caches of one attention layer.

    A compressed layer has two: a short window, and a summary of all the tokens.
    """
    layer = config.override(_read_overrides(config, number, sliding, heads))
    window = kinds.read_window(layer)[1]
    if is_compressed(config):
        return _read_compressed(layer, number, window)
    window = window if sliding else None
    index_bytes = _count_index_bytes(layer, number)
    if rank := layer.find_count("kv_lora_rank"):
        width = rank + (layer.find_count("qk_rope_head_dim") or 0)
        return [Attention(1, 1, width, window, latent=True, index_bytes=index_bytes)]
    has_one_head = layer.get("multi_query") and not layer.get("new_decoder_architecture")
    kv_heads = 1 if has_one_head else layer.find_count(*_KV_HEAD_KEYS, least=1) or heads
    head = layer.find_count(*_HEAD_WIDTH_KEYS, least=1) or max(1, hidden // heads)
    return [Attention(1, kv_heads, head + (layer.find_count("v_head_dim") or head), window, index_bytes=index_bytes)]


def is_compressed(config: ModelConfig) -> bool:
    """Return True if the model has compressed attention, as DeepSeek V4 does."""
    return bool(config.get("compress_ratios") or config.get("compress_rates"))


def _read_overrides(config: ModelConfig, number: int, sliding: bool, heads: int) -> dict[str, Any]:
    """Return the config's values for this layer alone, under the usual keys."""
    found: dict[str, Any] = {}
    for key in (*_WIDTH_KEYS, "sliding_window"):
        if isinstance(each := config.get(key), list) and each and (value := each[number % len(each)]):
            found[key] = value
    if sliding:
        found |= {key: value for key in _WIDTH_KEYS if (value := config.get(f"swa_{key}"))}
        other = config.find_section("attention_other_setting")
        found |= {key: value for key, value in other.items() if key in _WIDTH_KEYS}
    elif wide := config.get("global_head_dim"):
        found |= {"head_dim": wide, "num_key_value_heads": config.get("num_global_key_value_heads")}
    blocks = config.get("block_configs")
    if isinstance(blocks, list) and number < len(blocks) and isinstance(blocks[number], dict):
        block = get_section(blocks[number], "attention")
        found |= {"sliding_window": block.get("window_length"), "num_key_value_heads": block.get("num_key_value_heads")}
        if group := block.get("n_heads_in_group"):
            found["num_key_value_heads"] = max(1, heads // config.check_count("n_heads_in_group", group))
    by_number = config.find_section("per_layer_config")
    for spelling in (str(number), f"{number:02}", f"{number:03}"):
        found |= get_section(by_number, spelling)
    return {key: value for key, value in found.items() if value is not None}


def _read_compressed(config: ModelConfig, number: int, window: int | None) -> list[Attention]:
    """Return the caches of one layer of a model with compressed attention.

    K and V are one vector, always stored in FP8 with 16-bit positions and 8 bytes of scales.
    """
    head = config.require_count("head_dim")
    stored = Attention(1, 1, head, window, fixed_bytes=head + (config.find_count("qk_rope_head_dim") or 0) + 8)
    ratio = _read_ratio(config, number)
    sources = config.list_counts("kv_source_layer_ids")  # the other layers read these layers' summaries
    if not ratio or (sources and number not in sources):
        return [stored]
    index_bytes = _count_fp8_index_bytes(config) if sources or ratio == _INDEXED_RATIO else 0
    return [replace(stored, window=None, ratio=ratio, index_bytes=index_bytes // ratio), stored]


def _read_ratio(config: ModelConfig, number: int) -> int:
    """Return how many tokens a layer compresses into one cache entry, or 0 if it does not compress."""
    if ratios := config.list_counts("compress_ratios"):
        return ratios[number % len(ratios)]
    if not (names := kinds.read_names(config)[1]):
        return _INDEXED_RATIO
    rate = config.find_section("compress_rates").get(str(names[number % len(names)]), 0)
    return config.check_count("compress_rates", rate, least=0)


def _count_index_bytes(config: ModelConfig, number: int) -> int:
    """Return the bytes that a layer's sparse-attention indexer keeps for a token."""
    if config.get("index_head_dim"):
        sharing = config.get("indexer_types")
        is_shared = isinstance(sharing, list) and sharing[number : number + 1] == ["shared"]
        return 0 if is_shared else _count_fp8_index_bytes(config) // (config.find_count("index_kpool") or 1)
    if head := config.find_count("indexer_head_dim"):
        width = head * (config.find_count("indexer_kv_heads") or 1)
        return 2 * width // (config.find_count("indexer_compress_ratio") or 1)
    sparse = config.override(config.find_section("sparse_attention_config"))
    is_dense = sparse.list_counts("sparse_attention_freq")[number : number + 1] == [0]
    return 0 if is_dense else 2 * (sparse.find_count("sparse_index_dim") or 0)


def _count_fp8_index_bytes(config: ModelConfig) -> int:
    """Return the bytes of one indexer key in FP8, with a 4-byte scale for each 128 elements."""
    head = config.find_count("index_head_dim") or 0
    return head + head // 32
