"""Works out a GGUF model's sizes, and the caches that llama.cpp keeps for each of its layers."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from sparkserve.checkpoint.config import MOST_LAYERS, ModelConfig
from sparkserve.checkpoint.gguf.encodings import UNKNOWN_TYPE
from sparkserve.checkpoint.gguf.header import GgufHeader
from sparkserve.checkpoint.layers.state import bound_state
from sparkserve.core.checkpoint import Attention, Shape, State
from sparkserve.core.units import join_first

_IN_LAYER = re.compile(r"(?:dec\.)?blk\.(\d{1,9})\.(\w+)")
_RECURRENT = ("ssm_", "shortconv", "time_mix_")
_ASSUMED_VOCABULARY = 2**18


def read_settings(label: str, file: str, header: GgufHeader, defaults: Mapping[str, Mapping[str, Any]]) -> ModelConfig:
    """Return the keys of the model's architecture, without their prefix, over what llama.cpp's code fixes for it."""
    architecture = header.metadata.get("general.architecture")
    own = {key.removeprefix(f"{architecture}."): value for key, value in header.metadata.items()}
    config = ModelConfig(label, own | {"model_type": f"gguf:{architecture}"}, defaults, file)
    if not (architecture and isinstance(architecture, str)):
        raise config.explain_fault("names no architecture")
    lists = defaults.get("gguf", {})
    listed = {f"is_{kind}": architecture in names for kind, names in lists.items() if isinstance(names, list)}
    return config.override(listed | {"is_known": bool(config.defaults) or any(listed.values())})


def read_shape(config: ModelConfig, header: GgufHeader) -> Shape:
    blocks, hidden = config.require_count("block_count"), config.require_count("embedding_length")
    if blocks > MOST_LAYERS:
        raise config.explain_fault(f"claims {blocks:,} layers")
    modules: list[set[str]] = [set() for _ in range(blocks)]
    for tensor in header.tensors:
        if (found := _IN_LAYER.match(tensor.name)) and int(found[1]) < blocks:
            modules[int(found[1])].add(found[2])
    # The count of blocks includes the MTP layers, unless the converter left them out altogether.
    promised = config.find_count("nextn_predict_layers") or 0
    are_counted = promised < blocks and any("nextn" in each or not each for each in modules[blocks - promised :])
    layers = blocks - promised if are_counted else blocks
    # A looped layer has a cache for each pass. Where only some layers loop, this is an upper bound.
    passes = config.find_count("num_loops", "loop.count") or 1
    if layers * passes > MOST_LAYERS:
        raise config.explain_fault(f"claims {passes:,} passes through its layers")
    heads = config.find_count("attention.head_count") or 0
    recurrent = tuple(n for n in range(layers) if any(name.startswith(_RECURRENT) for name in modules[n]))
    # Falcon-H1 has both in each layer. Elsewhere a recurrent layer takes the place of attention.
    attending = [number for number in range(layers) if number not in recurrent or "attn_output" in modules[number]]
    attending, recurrent = attending * passes, recurrent * passes
    state = _read_state(config, len(recurrent), hidden, heads) if recurrent else None
    doubts = [*_list_doubts(config, header)]
    if recurrent and not state:
        state = bound_state(len(recurrent), hidden, None)
        doubts.append("The recurrent state is of an unknown size, so a large one is counted.")
    experts = config.find_count("expert_count") or 0
    active = min(experts, config.find_count("expert_used_count") or 0)
    dense_width = config.find_count("feed_forward_length") or 4 * hidden
    expert_width = (config.find_count("expert_feed_forward_length") or dense_width) if experts else 0
    context = config.require_count("context_length")
    tower = (config.find_count(f"clip.vision.{key}") or 0 for key in ("block_count", "embedding_length"))
    return Shape(
        layers=layers,
        hidden=hidden,
        heads=heads or 1,
        vocabulary=header.lengths.get("tokenizer.ggml.tokens")
        or config.find_count("vocab_size")
        or _ASSUMED_VOCABULARY,
        mlp_width=active * expert_width or dense_width,
        context=context,
        longest_context=context,
        attention=_group_attention(config, attending, layers, hidden),
        state=state and replace(state, numbers=recurrent, conv_element_bytes=4),
        experts=experts,
        active_experts=active,
        expert_width=expert_width,
        mtp_layers=promised,
        repeats=layers * (passes - 1),
        is_diffusion=bool(config.get("is_diffusion")),
        vision_work=next(tower) * next(tower) ** 2,
        doubts=tuple(doubts),
    )


def _group_attention(config: ModelConfig, numbers: list[int], layers: int, hidden: int) -> tuple[Attention, ...]:
    """Group the layers that keep the same cache. The last few may keep none, and read those of earlier layers."""
    sharing = layers - (config.find_count("attention.shared_kv_layers") or 0) if config.get("is_known") else layers
    heads = _list_by_layer(config, "attention.head_count", layers)
    kv_heads = _list_by_layer(config, "attention.head_count_kv", layers) or heads
    usual = max(1, hidden // max([1, *heads]))
    windows = _list_windows(config, layers)
    is_latent = bool(config.find_count("attention.key_length_mla"))
    index_bytes = 2 * (config.find_count("attention.indexer.key_length") or 0)

    def read_width(key: str, number: int) -> int:
        return config.find_count(*[f"{key}_swa"] * bool(windows[number]), key, least=1) or usual

    groups: defaultdict[Attention, list[int]] = defaultdict(list)
    for number in numbers:
        if number < sharing and kv_heads and kv_heads[number]:
            key = read_width("attention.key_length", number)
            value = 0 if is_latent else read_width("attention.value_length", number)
            cache = Attention(1, kv_heads[number], key + value, windows[number], is_latent, index_bytes, key_width=key)
            groups[cache].append(number)
    found = (replace(cache, layers=len(members), numbers=tuple(members)) for cache, members in groups.items())
    return tuple(sorted(found, key=lambda each: each.window is not None))


def _list_by_layer(config: ModelConfig, key: str, layers: int) -> list[int]:
    """List a count for each layer, from one number or an array of them. Return [] if the key is absent."""
    if counts := config.list_counts(key):
        if len(counts) < layers:
            raise config.explain_fault(f"gives {key} for {len(counts)} of its {layers} layers")
        return counts
    count = config.find_count(key)
    return [] if count is None else [count] * layers


def _list_windows(config: ModelConfig, layers: int) -> list[int | None]:
    """List each layer's sliding window. Under an architecture with no pattern, llama.cpp ignores the window."""
    key = "attention.sliding_window_pattern"
    window = config.find_count("attention.sliding_window")
    if not window or key not in config.defaults or config.get("slides_with_layers") not in (None, layers):
        return [None] * layers
    window = config.find_count("fixed_window") or window
    if config.list_counts(key):
        return [window if slides else None for slides in _list_by_layer(config, key, layers)[:layers]]
    period = config.find_count(key)
    if not period:
        return [window] * layers
    full = 0 if config.get("full_comes_first") else period - 1
    return [None if number % period == full else window for number in range(layers)]


def _read_state(config: ModelConfig, layers: int, hidden: int, heads: int) -> State | None:
    """Return what the recurrent layers keep, or None if the header does not say. llama.cpp keeps it all in F32."""
    kernel = config.find_count("ssm.conv_kernel") or 4
    if head := config.find_count("wkv.head_size"):  # RWKV
        sizes = hidden, (config.find_count("token_shift_count") or 2) + 1, hidden * head
    elif length := config.find_count("shortconv.l_cache"):  # LFM2
        sizes = hidden, length, 0
    elif head := config.find_count("kda.head_dim"):  # Kimi Linear
        sizes = 3 * heads * head, kernel, heads * head * head
    elif (inner := config.find_count("ssm.inner_size")) and (depth := config.find_count("ssm.state_size")):
        sizes = inner + 2 * (config.find_count("ssm.group_count") or 0) * depth, kernel, inner * depth
        if not config.get("full_attention_interval"):  # which Qwen's gated delta nets have
            return State("mamba2", layers, *sizes, "float32")
    else:
        return None
    return State("linear-attention", layers, *sizes, "float32")


def _list_doubts(config: ModelConfig, header: GgufHeader) -> Iterator[str]:
    if not config.get("is_known"):
        name = config.model_type.removeprefix("gguf:")[:60]
        yield f"The architecture {name!r} is new to sparkserve, so each attention layer counts as a full one."
    if unknown := sorted({each.dtype for each in header.tensors if each.dtype.startswith(UNKNOWN_TYPE)}):
        numbers = join_first([name.removeprefix(UNKNOWN_TYPE) for name in unknown])
        yield (
            f"Some tensors have a type that llama.cpp b9222 lacks ({numbers}), so they need a later build or a fork."
            " They are sized by their places in the file."
        )
