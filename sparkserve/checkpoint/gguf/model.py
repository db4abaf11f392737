"""Turns the headers of a GGUF model into a Checkpoint."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct

from sparkserve import disk
from sparkserve.checkpoint import files
from sparkserve.checkpoint.chat import samples
from sparkserve.core.chat import ChatSamples
from sparkserve.core.checkpoint import Checkpoint, Quantization, Shape, Snapshot, Task, Tensors, Weights

_Defaults = Mapping[str, Mapping[str, Any]]
_POOLINGS = {"1": "mean", "2": "cls", "3": "lasttoken"}
_RANK_POOLING = 4


class _Reading(Struct):
    """All that a model's headers give, as it is cached."""

    metadata: dict[str, Any]
    templates: dict[str, str]  # by name
    tensors: tuple[Tensors, ...]
    shape: Shape
    weights: Weights
    quantization: Quantization
    is_encoder: bool


def read_model(snapshot: Snapshot, config_defaults: _Defaults) -> Checkpoint:
    """Return a GGUF model as a Checkpoint. Its `config` is the header's metadata, without the tokenizer's arrays."""
    known = {name: values for name, values in config_defaults.items() if name.startswith("gguf")}
    key = (known, [files.identify_file(snapshot, name) for name in snapshot.files])
    reading = disk.cache_result("gguf", key, _Reading, lambda: _read_afresh(snapshot, known))
    metadata, templates = reading.metadata, reading.templates
    architecture = metadata["general.architecture"]
    template = templates.get("tool_use") or templates.get("default")
    return Checkpoint(
        snapshot=snapshot,
        architecture=architecture,
        model_type=architecture,
        task="generate",
        shape=reading.shape,
        weights=reading.weights,
        quantization=reading.quantization,
        tensors=reading.tensors,
        config=metadata,
        chat_template="\n".join(templates.values()),
        chat=samples.sample_template(snapshot, template) if template else ChatSamples(),
        is_encoder=reading.is_encoder,
        pooling=_POOLINGS.get(str(metadata.get(f"{architecture}.pooling_type"))),
    )


def guess_task(checkpoint: Checkpoint) -> Task:
    """Return what a GGUF model is made to do, by its pooling and its classifier's tensors."""
    config, architecture = checkpoint.config, checkpoint.architecture
    if config.get(f"{architecture}.pooling_type") == _RANK_POOLING:
        return "rerank"
    head = "cls.output." if checkpoint.pooling else "cls."  # an embedder may have kept a pooler
    if any(each.name.startswith(head) for each in checkpoint.tensors):
        labels = config.get(f"{architecture}.classifier.output_labels")
        return "classify" if isinstance(labels, list) and len(labels) > 1 else "rerank"
    return "embed" if checkpoint.pooling or checkpoint.is_encoder else "generate"


def _read_afresh(snapshot: Snapshot, defaults: _Defaults) -> _Reading:
    from sparkserve.checkpoint import weights  # a repeated plan needs none of these
    from sparkserve.checkpoint.gguf import header, parts, shape

    found = parts.read_headers(snapshot)
    config = shape.read_settings(snapshot.label, snapshot.gguf_parts[0], found, defaults)
    model = shape.read_shape(config, found)
    metadata, templates = {}, {}
    for key, value in found.metadata.items():
        if key == header.TEMPLATE or key.startswith(f"{header.TEMPLATE}."):
            templates[key.removeprefix(header.TEMPLATE).lstrip(".") or "default"] = str(value)
        elif not key.startswith("split."):
            metadata[key] = value
    by_part: dict[str, list[Tensors]] = {}
    for tensor in found.tensors:
        by_part.setdefault(weights.classify_tensor(tensor.name, model.layers), []).append(tensor)
    sizes = Weights(**{part: sum(each.bytes for each in tensors) for part, tensors in by_part.items()})
    schemes = _name_quantization(metadata, by_part)
    return _Reading(metadata, templates, tuple(found.tensors), model, sizes, schemes, bool(config.get("is_encoder")))


def _name_quantization(metadata: Mapping[str, Any], by_part: Mapping[str, list[Tensors]]) -> Quantization:
    """Return the types of the quantized tensors. The method is the name of their mix, such as Q4_K_M."""
    from sparkserve.checkpoint.gguf.encodings import MIXES

    dense, experts = by_part.get("dense", []) + by_part.get("head", []), by_part.get("experts", [])
    if not (types := _rank_types(dense + experts)):
        return Quantization()
    mix = metadata.get("general.file_type")
    method = MIXES[mix] if type(mix) is int and mix in MIXES else types[0].upper()
    return Quantization(method, _rank_types(dense), _rank_types(experts))


def _rank_types(tensors: Iterable[Tensors]) -> tuple[str, ...]:
    """List the quantized types among some tensors, the largest share first."""
    shares: Counter[str] = Counter()
    for tensor in tensors:
        if not tensor.is_unpacked:
            shares[tensor.dtype.lower()] += tensor.bytes
    return tuple(name for name, _ in shares.most_common())
