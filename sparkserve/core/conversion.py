"""How large a checkpoint's 16-bit weights are once the engine has converted them while loading."""

import contextlib
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, Literal

from msgspec import Struct

from sparkserve.core.checkpoint import Checkpoint, Tensors, Weights
from sparkserve.core.settings import Settings

# By a word in the method's name, the bits that a weight takes with its scales.
_BITS = {"mxfp8": 8.25, "fp8": 8, "int8": 8, "mxfp4": 4.25, "nvfp4": 4.5, "bitsandbytes": 4.5}
_ONLY_EXPERTS = ("int8_per_channel_weight_only", "nvfp4_per_token", "nvfp4_online")
_NOT_EXPERTS = ("nvfp4_weight_only", "mxfp4_hadamard32")
_IN_LAYER = re.compile(r"layers\.(\d{1,9})\.(?:\w+\.)*?(experts|\w+_proj\w*)\b")
UNQUANTIZED_DTYPES = ("BF16", "F16", "F32")
OTHER_MODELS = "vis|audio|mtp"  # marks of the layers that are not the language model's


class UnquantizedModule(Struct, frozen=True):
    """A linear layer, or all the experts of one layer, whose weights are not quantized."""

    name: str
    part: Literal["dense", "experts", "head"]  # of Weights
    layer: int | None
    bytes: int


def convert_weights(checkpoint: Checkpoint, settings: Settings) -> Weights:
    """Return the sizes of a checkpoint's parts once the engine has quantized or widened them while loading."""
    weights = checkpoint.weights
    if settings.dtype == "float32" and not checkpoint.quantization.schemes and not settings.quantization:
        parts = ("dense", "experts", "embedding", "head", "vision")
        return replace(weights, **{part: 2 * getattr(weights, part) for part in parts})
    # For a quantized checkpoint the method only names how it is stored.
    method = "" if checkpoint.quantization.schemes else settings.quantization or ""
    saved: Counter[str] = Counter()
    if options := settings.quantization_options:
        for module in list_unquantized_modules(checkpoint):
            saved[module.part] += _count_saving(module.bytes, module.part, _find_method(module, method, options))
    else:
        saved.update({part: _count_saving(getattr(weights, part), part, method) for part in ("dense", "experts")})
    return replace(weights, **{part: max(getattr(weights, part) - count, 0) for part, count in saved.items()})


def list_unquantized_modules(checkpoint: Checkpoint) -> tuple[UnquantizedModule, ...]:
    """List the language model's linear layers, experts and head that are not quantized."""
    return _find_unquantized_modules(checkpoint.tensors, checkpoint.shape.layers)


@lru_cache(maxsize=4)  # a plan asks again for each choice that it tries
def _find_unquantized_modules(tensors: tuple[Tensors, ...], layers: int) -> tuple[UnquantizedModule, ...]:
    found, others = [], re.compile(OTHER_MODELS)
    for group in tensors:
        is_matrix = len(group.shape) > 1 and group.name.endswith((".weight", "_proj"))
        if group.dtype not in UNQUANTIZED_DTYPES or not is_matrix or others.search(group.name):
            continue
        loaded = group.bytes // 2 if group.dtype == "F32" else group.bytes
        if group.name.endswith("lm_head.weight"):
            found.append(UnquantizedModule(group.name.removesuffix(".weight"), "head", None, loaded))
        elif (match := _IN_LAYER.search(group.name)) and int(match[1]) < layers:
            name = group.name[: match.end()]
            found.append(
                UnquantizedModule(name, "experts" if match[2] == "experts" else "dense", int(match[1]), loaded)
            )
    return tuple(found)


def _count_saving(wide_bytes: int, part: str, method: str) -> int:
    """Return the bytes that a quantization method saves on 16-bit weights."""
    if method in (_NOT_EXPERTS if part == "experts" else _ONLY_EXPERTS):
        return 0
    return int(wide_bytes * (1 - next((bits for word, bits in _BITS.items() if word in method), 16) / 16))


def _find_method(module: UnquantizedModule, method: str, options: Mapping[str, Any]) -> str:
    """Return the quantization method for one module, or an empty text if it is left alone.

    `options` may give a method by the name of a layer or by its kind, and may list layers to leave alone.
    """
    targets, ignored = options.get("targets"), options.get("ignore")
    if isinstance(ignored, list) and any(_matches(module.name, str(pattern)) for pattern in ignored):
        return ""
    if isinstance(targets, dict):
        named = (key for key in targets if _matches(module.name, key) and (module.part != "head" or "lm_head" in key))
        chosen = next((targets[key] for key in named), "")
    else:
        chosen = "" if module.part == "head" else options.get("moe" if module.part == "experts" else "linear", method)
    return str(chosen.get("weight", "") if isinstance(chosen, dict) else chosen)


def _matches(name: str, pattern: str) -> bool:
    if not pattern.startswith("re:"):
        return fnmatchcase(name, pattern)
    with contextlib.suppress(re.error):  # the engine itself says what is wrong with it
        return bool(re.match(pattern.removeprefix("re:"), name))
    return False
