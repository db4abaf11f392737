"""Shows what a checkpoint holds."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import click

from sparkserve.checkpoint import contents
from sparkserve.checkpoint.verify import export_faults
from sparkserve.cli import output
from sparkserve.core.checkpoint import Checkpoint
from sparkserve.core.units import plural, size
from sparkserve.planning import compatibility


def show_checkpoint(checkpoint: Checkpoint) -> None:
    fields = _encode_checkpoint(checkpoint)
    findings = [*export_faults.find_faults(checkpoint), *compatibility.list_caveats(checkpoint)]
    output.print_result(fields, _format_checkpoint(checkpoint, fields), findings)


def _encode_checkpoint(checkpoint: Checkpoint) -> dict[str, Any]:
    shape, components = checkpoint.shape, contents.list_components(checkpoint)
    state = shape.state
    parameters, stored = sum(each.parameters for each in components), sum(each.bytes for each in components)

    def sum_kv(element_bytes: int, windowed: bool) -> int:
        return sum(a.layers * a.token_bytes(element_bytes) for a in shape.attention if bool(a.window) == windowed)

    return {
        "model": checkpoint.name,
        "commit": checkpoint.snapshot.commit,
        "architecture": checkpoint.architecture,
        "layers": shape.layers,
        "layer_kinds": checkpoint.layer_kinds,
        "context": shape.context,
        "experts": shape.experts,
        "active_experts": shape.active_experts,
        "quantization": checkpoint.quantization.method,
        "tensors": contents.count_tensors(checkpoint),
        "parameters": parameters or None,
        "bytes": stored or checkpoint.weights.language,
        "bits_per_parameter": round(8 * stored / parameters, 2) if parameters else None,
        "bytes_by_dtype": contents.sum_bytes_by_dtype(checkpoint),
        "components": [asdict(component) for component in components],
        "kv_bytes_per_token": sum_kv(2, False),
        "fp8_kv_bytes_per_token": sum_kv(1, False),
        "window_kv_bytes_per_token": sum_kv(2, True),
        "state_bytes_per_sequence": state.layers * state.slot_bytes(state.ssm_dtype or "", 1) if state else 0,
        "kv_is_upper_bound": bool(shape.doubts),
        "declared_kv_dtype": checkpoint.quantization.kv,
        "mtp": {"promised": bool(shape.mtp_layers), "bytes": checkpoint.weights.mtp},
        "vision": {"promised": bool(shape.vision_work), "bytes": checkpoint.weights.vision},
    }


def _format_checkpoint(checkpoint: Checkpoint, fields: dict[str, Any]) -> Iterator[str]:
    shape = checkpoint.shape
    kinds = [kind for kind in checkpoint.layer_kinds if kind not in ("moe", "vision", "mtp")]
    if shape.experts:
        kinds.append(f"{shape.active_experts} of {shape.experts} experts")
    density = "pickled, so their tensors are not known"
    if fields["parameters"]:
        density = f"{_format_count(fields['parameters'])} parameters at {fields['bits_per_parameter']} bits"
    kv = f"{size(fields['kv_bytes_per_token'])} a token, or {size(fields['fp8_kv_bytes_per_token'])} in FP8"
    if shape.doubts:
        kv = f"at most {kv}"
    if fields["declared_kv_dtype"]:
        kv += " (which it declares)"
    if window := max((kind.window or 0 for kind in shape.attention), default=0):
        kv += f"; {size(fields['window_kv_bytes_per_token'])} more for each of the last {window:,} tokens"
    if shape.state:
        kv += f"; {size(fields['state_bytes_per_sequence'])} of state for each sequence"
    rows = {
        "architecture": f"{checkpoint.architecture or 'unnamed'}, {plural(shape.layers, 'layer')}: {', '.join(kinds)}",
        "context": f"{shape.context:,} tokens",
        "quantization": fields["quantization"] or "none",
        "weights": f"{size(fields['bytes'])}; {density}",
        "by dtype": ", ".join(f"{dtype} {size(count)}" for dtype, count in fields["bytes_by_dtype"].items()),
        "KV cache": kv,
        "MTP": _describe_presence(fields["mtp"], bool(checkpoint.tensors)),
        "vision": _describe_presence(fields["vision"], bool(checkpoint.tensors)),
    }
    yield click.style(output.sanitize(checkpoint.snapshot.label), bold=True)
    for label, text in rows.items():
        yield from output.hang_text(f"  {label:<14}", text)
    if fields["components"]:
        yield ""
        header = ("COMPONENT", "STORED AS", "LAYERS", "PARAMETERS", "SIZE")
        yield from output.format_table(header, map(_format_component, fields["components"]))


def _format_component(part: dict[str, Any]) -> tuple[str, ...]:
    layers = contents.format_ranges(part["layers"])
    return part["name"], part["scheme"].upper(), layers, _format_count(part["parameters"]), size(part["bytes"])


def _describe_presence(part: dict[str, int], known: bool) -> str:
    if not known:
        return "not known"
    if part["bytes"]:
        return f"present, {size(part['bytes'])}"
    return "missing: the config promises it, and no tensor is there" if part["promised"] else "none"


def _format_count(number: int) -> str:
    for unit, scale in (("B", 1e9), ("M", 1e6)):
        if number >= scale:
            return f"{number / scale:.1f}{unit}"
    return f"{number:,}"
