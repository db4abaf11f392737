"""Works out what the recurrent layers of a model keep for a sequence."""

import math

from sparkserve.checkpoint.config import ModelConfig
from sparkserve.checkpoint.layers.parts import Recurrence
from sparkserve.core.checkpoint import State

_STATE_SIZE_KEYS = ("ssm_state_size", "mamba_d_state", "state_size", "d_state")
_WIDEST_HEAD = 256  # no published model keeps more for each channel
_USUAL_KERNEL = 4


def read_state(config: ModelConfig, layers: int, hidden: int, heads: int, seen: Recurrence | None) -> State | None:
    """Return the state of the recurrent layers, or None if neither the config nor the tensors give its size."""
    dtype = config.get("mamba_ssm_dtype") or config.get("mamba_ssm_cache_dtype")
    dtype = dtype if isinstance(dtype, str) else None
    if value_heads := config.find_count("linear_num_value_heads"):
        key_dim = config.require_count("linear_key_head_dim")
        value_dim = config.require_count("linear_value_head_dim")
        channels = 2 * config.require_count("linear_num_key_heads") * key_dim + value_heads * value_dim
        kernel = config.require_count("linear_conv_kernel_dim")
        return State("linear-attention", layers, channels, kernel, value_heads * value_dim * key_dim, dtype)
    if kda := config.find_section("linear_attn_config"):
        keys = ("num_heads", "head_dim", "short_conv_kernel_size")
        heads, dim, kernel = (config.check_count(key, kda.get(key)) for key in keys)
        return _build_square_state(layers, heads, dim, kernel)
    if width := config.find_count("linear_head_dim"):
        heads, kernel = config.require_count("linear_num_heads"), config.require_count("linear_conv_kernel_dim")
        return _build_square_state(layers, heads, width, kernel)
    if size := config.find_count(*_STATE_SIZE_KEYS):
        return _read_mamba(config, layers, hidden, size, dtype)
    if config.get("attn_type_list") or config.get("layer_group_size"):  # with the heads of its attention layers
        dim = config.find_count("head_dim") or hidden // heads
        return _build_square_state(layers, heads, dim, config.find_count("short_conv_kernel_size") or 1)
    if seen and len(seen.decay) == 2:  # Mamba 1 has a rate of decay for each element of its state
        return State("mamba2", layers, seen.channels, seen.kernel or 1, math.prod(seen.decay), dtype)
    return None


def bound_state(layers: int, hidden: int, seen: Recurrence | None) -> State:
    """Return the largest state that recurrent layers of an unknown kind are likely to keep."""
    inner = (seen and seen.inner) or 2 * hidden
    channels, kernel = (seen.channels, seen.kernel) if seen and seen.kernel else (3 * inner, _USUAL_KERNEL)
    return State("linear-attention", layers, channels, kernel, inner * _WIDEST_HEAD, "float32")


def _build_square_state(layers: int, heads: int, dim: int, kernel: int) -> State:
    """Return a linear-attention state in which each head keeps a `dim` by `dim` matrix of keys by values."""
    return State("linear-attention", layers, 3 * heads * dim, kernel, heads * dim * dim, "float32")


def _read_mamba(config: ModelConfig, layers: int, hidden: int, size: int, dtype: str | None) -> State:
    heads = config.find_count("mamba_num_heads", "mamba_n_heads", "n_mamba_heads")
    is_stated = config.get("mamba_d_head") != "auto"
    head = config.find_count("mamba_head_dim", "mamba_d_head", "mamba_headdim") if is_stated else None
    expansion = config.find_count("mamba_expand", "expand") or 2
    inner = heads * head if heads and head else config.find_count("mamba_d_ssm") or expansion * hidden
    groups = config.find_count("n_groups", "mamba_n_groups", "mamba_ngroups") or 0  # Mamba 1 has none
    kernel = config.find_count("conv_kernel", "mamba_d_conv", "d_conv") or _USUAL_KERNEL
    return State("mamba2", layers, inner + 2 * groups * size, kernel, inner * size, dtype)
