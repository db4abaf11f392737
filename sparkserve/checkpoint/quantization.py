"""Names the quantization schemes in a checkpoint. The tensors say what is stored; the config says how it runs."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from sparkserve.checkpoint import weights
from sparkserve.checkpoint.config import get_section
from sparkserve.core.checkpoint import Quantization, Tensors

UNQUANTIZED = ("bf16", "f16", "f32")
_SUFFIX = re.compile(r"(.+?)(?:[._](blocks|scales|bias)|\.(weight\w*|input\w*|qweight|qzeros|g_idx))?")


@dataclass(frozen=True)
class Module:
    """A linear layer, or the same one of every expert."""

    name: str
    scheme: str
    tensors: Mapping[str, Tensors]  # by what follows the module's name

    @property
    def bytes(self) -> int:
        return sum(group.bytes for group in self.tensors.values())


def find_declaration(config: Mapping[str, Any], sidecar: Mapping[str, Any]) -> dict[str, Any]:
    """Return the quantization config that the engines go by: config.json's, or else hf_quant_config.json's."""
    for place in (config, get_section(config, "text_config")):
        if found := get_section(place, "quantization_config") or get_section(place, "compression_config"):
            return get_section(found, "quantization") | found
    return {"quant_method": "modelopt", **get_section(sidecar, "quantization")} if sidecar else {}


def list_groups(declaration: Mapping[str, Any], bits: int) -> list[dict[str, Any]]:
    """List the quantization config's groups whose weights have this many bits."""
    found = get_section(declaration, "config_groups").values()
    return [
        group for group in found if isinstance(group, dict) and get_section(group, "weights").get("num_bits") == bits
    ]


def list_algorithms(declaration: Mapping[str, Any], bits: int) -> list[str]:
    """List the declared ModelOpt algorithms, such as NVFP4, that quantize to floats of this many bits."""
    layers = [declaration, *get_section(declaration, "quantized_layers").values()]
    names = {str(layer.get("quant_algo")).upper() for layer in layers if isinstance(layer, dict)}
    return [name for name in names if f"FP{bits}" in name]


def list_modules(tensors: Iterable[Tensors], declaration: Mapping[str, Any]) -> Iterator[Module]:
    """Group tensors into modules, and yield each with its quantization scheme."""
    by_module: defaultdict[str, dict[str, Tensors]] = defaultdict(dict)
    for group in tensors:
        match = _SUFFIX.fullmatch(group.name)
        name, suffix = (match[1], match[2] or match[3] or "weight") if match else (group.name, "weight")
        # Experts of one layer may differ in shape or dtype; they share a name here.
        by_module[name][f"{suffix}+" if suffix in by_module[name] else suffix] = group
    weight_only = _is_weight_only(declaration)
    for name, parts in by_module.items():
        scheme = _name_scheme(parts, declaration)
        yield Module(name, "nvfp4-w4a16" if scheme == "nvfp4" and weight_only else scheme, parts)


def read_quantization(
    tensors: Iterable[Tensors], layers: int, config: Mapping[str, Any], sidecar: Mapping[str, Any]
) -> Quantization:
    declaration = find_declaration(config, sidecar)
    shares: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for module in list_modules(tensors, declaration) if declaration else ():
        if module.scheme not in UNQUANTIZED and module.bytes > 1024:
            shares[weights.classify_tensor(module.name + ".weight", layers)][module.scheme] += module.bytes
    in_config = _declares_fp8_kv(declaration)
    return Quantization(
        method=str(declaration["quant_method"]).lower() if "quant_method" in declaration else None,
        dense=tuple(scheme for scheme, _ in (shares["dense"] + shares["head"]).most_common()),
        experts=tuple(scheme for scheme, _ in shares["experts"].most_common()),
        kv="fp8" if in_config or _declares_fp8_kv(get_section(sidecar, "quantization")) else None,
        kv_in_config=in_config,
    )


def _name_scheme(parts: Mapping[str, Tensors], declaration: Mapping[str, Any]) -> str:
    stored = next((parts[key] for key in ("weight_packed", "qweight", "blocks", "weight") if key in parts), None)
    stored = stored or next(iter(parts.values()))
    scale = next((parts[key] for key in ("weight_scale", "weight_scale_inv", "scales") if key in parts), None)
    if "qweight" in parts:
        return "awq" if "awq" in str(declaration.get("quant_method")).lower() else "gptq"
    if stored.dtype in ("U8", "F4") and scale:
        return "nvfp4" if scale.dtype == "F8_E4M3" else "mxfp4"
    if stored.dtype.startswith("F8"):
        return "fp8-block" if scale and len(scale.shape) > 1 and scale.shape[-1] > 1 else "fp8"
    if stored.dtype == "I32" and "weight_packed" in parts:
        return "int8" if list_groups(declaration, 8) and not list_groups(declaration, 4) else "int4"
    return "int8" if stored.dtype == "I8" else stored.dtype.lower()


def _is_weight_only(declaration: Mapping[str, Any]) -> bool:
    """Return True if the 4-bit float weights run with 16-bit activations.

    ModelOpt's algorithm names outrank its config groups.
    """
    if named := list_algorithms(declaration, 4):
        return all("A16" in name for name in named)
    four_bit = list_groups(declaration, 4)
    return bool(four_bit) and not any(group.get("input_activations") for group in four_bit)


def _declares_fp8_kv(declaration: Mapping[str, Any]) -> bool:
    named = (str(declaration.get(key)).upper() for key in ("kv_cache_quant_algo", "kv_cache_scheme"))
    return "FP8" in named or get_section(declaration, "kv_cache_scheme").get("num_bits") == 8
