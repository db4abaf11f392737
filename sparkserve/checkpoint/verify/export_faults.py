"""Finds the faults of a bad export that show in the headers, though the files are whole."""

from collections.abc import Iterator, Mapping
from typing import Any

from sparkserve.checkpoint import files, quantization
from sparkserve.checkpoint.config import get_section
from sparkserve.checkpoint.quantization import Module
from sparkserve.core.checkpoint import Checkpoint
from sparkserve.core.finding import Finding
from sparkserve.core.units import plural

_BITS = {"nvfp4": 4, "fp8": 8, "int8": 8}


def find_faults(checkpoint: Checkpoint) -> Iterator[Finding]:
    yield from _check_activation_scales(checkpoint)
    if (promised := checkpoint.shape.mtp_layers) and checkpoint.tensors and not checkpoint.weights.mtp:
        label = checkpoint.snapshot.label
        message = f"The config of {label} promises {plural(promised, 'MTP layer')}, and its weights have none."
        yield Finding(
            "warning", "mtp-missing", message, "It serves without them. For --draft mtp, use a build that kept them."
        )


def read_declaration(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return a checkpoint's quantization config, from config.json or else hf_quant_config.json."""
    found = quantization.find_declaration(checkpoint.config, {})
    return found or quantization.find_declaration({}, files.read_json(checkpoint.snapshot, "hf_quant_config.json"))


def _check_activation_scales(checkpoint: Checkpoint) -> Iterator[Finding]:
    declaration, label = read_declaration(checkpoint), checkpoint.snapshot.label
    modules = [each for each in quantization.list_modules(checkpoint.tensors, declaration) if each.scheme in _BITS]
    needs = {scheme: _needs_scales(declaration, bits) for scheme, bits in _BITS.items()}
    lacking = [module for module in modules if any(needs[module.scheme]) and _count_unscaled(module)]
    if not lacking:
        return
    # Where only some groups quantize their activations, the layers without scales may be the others.
    certain = any(all(needs[module.scheme]) for module in lacking)
    count = plural(sum(map(_count_unscaled, lacking)), "quantized layer")
    message = f"{label} lacks the activation scales (input_scale) of {count}, such as {lacking[0].name[:120]}."
    fix = "It may load and then answer wrongly. Use a build that has them, or add them in a file that the index lists."
    yield Finding("error" if certain else "warning", "no-activation-scales", message, fix)
    groups = [group for module in lacking for group in quantization.list_groups(declaration, _BITS[module.scheme])]
    if declaration.get("quant_method") == "compressed-tensors" and any(map(_is_static, groups)):
        message = f"The config of {label} does not set input_activations.dynamic, so the engine expects stored scales."
        fix = "Set it to true in each config group of config.json, unless the model was calibrated."
        yield Finding("error" if certain else "warning", "not-dynamic", message, fix)


def _needs_scales(declaration: Mapping[str, Any], bits: int) -> list[bool]:
    """Return whether stored activation scales are read, for each declared way to quantize to this many bits."""
    if named := quantization.list_algorithms(declaration, bits):
        return [name in ("FP8", "NVFP4", "NVFP4_AWQ") for name in named]
    # NVFP4 computes its block scales as it runs, and still reads one stored scale for the whole tensor.
    groups = quantization.list_groups(declaration, bits)
    declared = [bool(group.get("input_activations")) if bits == 4 else _is_static(group) for group in groups]
    return declared or [declaration.get("activation_scheme") == "static"]


def _is_static(group: Mapping[str, Any]) -> bool:
    """Return True if a config group quantizes its activations with stored scales."""
    return bool(activations := get_section(group, "input_activations")) and not activations.get("dynamic")


def _count_unscaled(module: Module) -> int:
    """Count a module's layers that have a weight scale and no activation scale."""
    counts = {name: group.count for name, group in module.tensors.items()}
    return max(counts.get("weight_scale", 0) - counts.get("input_scale", counts.get("input_global_scale", 0)), 0)
