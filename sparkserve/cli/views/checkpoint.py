"""Shows what a checkpoint holds."""

from collections.abc import Iterator, Sequence

import click
from msgspec import Struct

from sparkserve.checkpoint import contents
from sparkserve.checkpoint.verify import export_faults
from sparkserve.cli import output
from sparkserve.cli.output import Result
from sparkserve.core.checkpoint import Checkpoint
from sparkserve.core.units import plural, size
from sparkserve.planning import compatibility


class _Part(Struct):
    promised: bool  # by the config
    bytes: int


class CheckpointReport(Struct):
    model: str
    commit: str | None
    architecture: str | None
    layers: int
    layer_kinds: Sequence[str]
    context: int
    experts: int
    active_experts: int
    quantization: str | None
    tensors: int
    parameters: int | None
    bytes: int
    bits_per_parameter: float | None
    bytes_by_dtype: dict[str, int]
    components: Sequence[contents.Component]
    kv_bytes_per_token: int
    fp8_kv_bytes_per_token: int
    window_kv_bytes_per_token: int
    state_bytes_per_sequence: int
    kv_is_upper_bound: bool
    declared_kv_dtype: str | None
    mtp: _Part
    vision: _Part


def describe_checkpoint(checkpoint: Checkpoint) -> Result[CheckpointReport]:
    report = _report_checkpoint(checkpoint)
    findings = [*export_faults.find_faults(checkpoint), *compatibility.list_caveats(checkpoint)]
    return Result(report, _format_checkpoint(checkpoint, report), findings)


def _report_checkpoint(checkpoint: Checkpoint) -> CheckpointReport:
    shape, components = checkpoint.shape, contents.list_components(checkpoint)
    state = shape.state
    parameters, stored = sum(each.parameters for each in components), sum(each.bytes for each in components)

    def sum_kv(element_bytes: int, windowed: bool) -> int:
        return sum(a.layers * a.token_bytes(element_bytes) for a in shape.attention if bool(a.window) == windowed)

    return CheckpointReport(
        model=checkpoint.name,
        commit=checkpoint.snapshot.commit,
        architecture=checkpoint.architecture,
        layers=shape.layers,
        layer_kinds=checkpoint.layer_kinds,
        context=shape.context,
        experts=shape.experts,
        active_experts=shape.active_experts,
        quantization=checkpoint.quantization.method,
        tensors=contents.count_tensors(checkpoint),
        parameters=parameters or None,
        bytes=stored or checkpoint.weights.language,
        bits_per_parameter=round(8 * stored / parameters, 2) if parameters else None,
        bytes_by_dtype=contents.sum_bytes_by_dtype(checkpoint),
        components=components,
        kv_bytes_per_token=sum_kv(2, False),
        fp8_kv_bytes_per_token=sum_kv(1, False),
        window_kv_bytes_per_token=sum_kv(2, True),
        state_bytes_per_sequence=state.layers * state.slot_bytes(state.ssm_dtype or "", 1) if state else 0,
        kv_is_upper_bound=bool(shape.doubts),
        declared_kv_dtype=checkpoint.quantization.kv,
        mtp=_Part(bool(shape.mtp_layers), checkpoint.weights.mtp),
        vision=_Part(bool(shape.vision_work), checkpoint.weights.vision),
    )


def _format_checkpoint(checkpoint: Checkpoint, report: CheckpointReport) -> Iterator[str]:
    shape = checkpoint.shape
    kinds = [kind for kind in checkpoint.layer_kinds if kind not in ("moe", "vision", "mtp")]
    if shape.experts:
        kinds.append(f"{shape.active_experts} of {shape.experts} experts")
    density = "pickled, so their tensors are not known"
    if report.parameters:
        density = f"{_format_count(report.parameters)} parameters at {report.bits_per_parameter} bits"
    halved = f"{size(report.fp8_kv_bytes_per_token)} in FP8"
    if checkpoint.snapshot.format == "gguf":  # a block of 32 values has 2 bytes of scale
        halved = f"{size(report.fp8_kv_bytes_per_token * 34 // 32)} in Q8_0"
    kv = f"{size(report.kv_bytes_per_token)} a token, or {halved}"
    if shape.doubts:
        kv = f"at most {kv}"
    if report.declared_kv_dtype:
        kv += " (which it declares)"
    if window := max((kind.window or 0 for kind in shape.attention), default=0):
        kv += f"; {size(report.window_kv_bytes_per_token)} more for each of the last {window:,} tokens"
    if shape.state:
        kv += f"; {size(report.state_bytes_per_sequence)} of state for each sequence"
    rows = {
        "architecture": f"{checkpoint.architecture or 'unnamed'}, {plural(shape.layers, 'layer')}: {', '.join(kinds)}",
        "context": f"{shape.context:,} tokens",
        "quantization": report.quantization or "none",
        "weights": f"{size(report.bytes)}; {density}",
        "by dtype": ", ".join(f"{dtype} {size(count)}" for dtype, count in report.bytes_by_dtype.items()),
        "KV cache": kv,
        "MTP": _describe_presence(report.mtp, bool(checkpoint.tensors)),
        "vision": _describe_presence(report.vision, bool(checkpoint.tensors)),
    }
    yield click.style(output.sanitize(checkpoint.snapshot.label), bold=True)
    for label, text in rows.items():
        yield from output.hang_text(f"  {label:<14}", text)
    if report.components:
        yield ""
        header = ("COMPONENT", "STORED AS", "LAYERS", "PARAMETERS", "SIZE")
        yield from output.format_table(header, map(_format_component, report.components))


def _format_component(part: contents.Component) -> tuple[str, ...]:
    layers = contents.format_ranges(part.layers)
    return part.name, part.scheme.upper(), layers, _format_count(part.parameters), size(part.bytes)


def _describe_presence(part: _Part, known: bool) -> str:
    if not known:
        return "not known"
    if part.bytes:
        return f"present, {size(part.bytes)}"
    return "missing: the config promises it, and no tensor is there" if part.promised else "none"


def _format_count(number: int) -> str:
    for unit, scale in (("B", 1e9), ("M", 1e6)):
        if number >= scale:
            return f"{number / scale:.1f}{unit}"
    return f"{number:,}"
