"""Turns a snapshot into a Checkpoint."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sparkserve import disk
from sparkserve.checkpoint import files, headers, mistral, task
from sparkserve.checkpoint.chat import samples
from sparkserve.checkpoint.config import ModelConfig, get_section
from sparkserve.checkpoint.gguf import model as gguf_model
from sparkserve.core.chat import ChatSamples
from sparkserve.core.checkpoint import Checkpoint, Quantization, Shape, Snapshot, Tensors, Weights


def read_checkpoint(snapshot: Snapshot, config_defaults: Mapping[str, Mapping[str, Any]]) -> Checkpoint:
    reader = gguf_model.read_model if snapshot.format == "gguf" else _read_safetensors
    checkpoint = reader(snapshot, config_defaults)
    return task.assign_task(checkpoint, task.guess_task(checkpoint))


def _read_safetensors(snapshot: Snapshot, config_defaults: Mapping[str, Mapping[str, Any]]) -> Checkpoint:
    config = _read_config(snapshot, config_defaults)
    document, tensors = config.document, headers.read_tensors(snapshot)
    sidecar = files.read_json(snapshot, "hf_quant_config.json")
    loaded = (*headers.list_shards(snapshot), headers.find_draft_file(snapshot))
    shards = [files.identify_file(snapshot, name) for name in loaded if name]
    model, parts, schemes = disk.cache_result(
        "models",
        (document, config.defaults, sidecar, shards),
        tuple[Shape, Weights, Quantization],
        lambda: _measure_model(snapshot, config, tensors, sidecar),
    )
    names = document.get("architectures")
    architecture = str(names[0]) if isinstance(names, list) and names else ""
    tokenizer = files.read_json(snapshot, "tokenizer_config.json")
    templates = _read_chat_templates(snapshot, tokenizer)
    own_code = [*get_section(document, "auto_map")]
    if tokenizer.get("auto_map") and "tokenizer.json" not in snapshot.files:
        own_code.append("tokenizer")
    return Checkpoint(
        snapshot=snapshot,
        architecture=architecture,
        model_type=config.model_type,
        task="generate",
        shape=model,
        weights=parts,
        quantization=schemes,
        tensors=tensors,
        config=document,
        chat_template=_join_templates(snapshot, templates),
        chat=_sample_templates(snapshot, templates),
        text_type=config.text_type,
        own_code=tuple(own_code),
    )


def _read_config(snapshot: Snapshot, defaults: Mapping[str, Mapping[str, Any]]) -> ModelConfig:
    if files.PARAMS in snapshot.files:
        document = mistral.convert_params(files.read_json(snapshot, files.PARAMS))
        return ModelConfig(snapshot.label, document, defaults, files.PARAMS)
    return ModelConfig(snapshot.label, files.read_json(snapshot, files.CONFIG), defaults)


def _measure_model(
    snapshot: Snapshot, config: ModelConfig, tensors: tuple[Tensors, ...], sidecar: Mapping[str, Any]
) -> tuple[Shape, Weights, Quantization]:
    from sparkserve.checkpoint import quantization, shape, weights  # a repeated plan needs none of them

    model = shape.read_shape(config, tensors)
    schemes = quantization.read_quantization(tensors, model.layers, config.document, sidecar)
    if tensors:
        tied = config.document.get("tie_word_embeddings", config.get("tie_word_embeddings")) is True
        return model, weights.tally_weights(tensors, model.layers, tied), schemes
    model = replace(model, assumptions=(*model.assumptions, "With no tensor headers, file sizes stand for weights."))
    return model, Weights(dense=sum(snapshot.files[name].size for name in headers.list_shards(snapshot))), schemes


def has_tokenizer(snapshot: Snapshot) -> bool:
    is_built_in = snapshot.format == "gguf"
    return is_built_in or any(name.startswith(("tokenizer", "vocab", "tekken", "spiece")) for name in snapshot.files)


def has_vocabulary(snapshot: Snapshot) -> bool:
    """Return True if a snapshot has a tokenizer's vocabulary. Its config alone is not enough to serve with."""
    names = ("tokenizer.json", "tekken.json", "vocab.json", "vocab.txt")
    is_built_in = snapshot.format == "gguf"
    return is_built_in or any(
        name in names or ".model" in name or name.endswith(".tiktoken") for name in snapshot.files
    )


def _read_chat_templates(snapshot: Snapshot, tokenizer: Mapping[str, Any]) -> dict[str, str]:
    """Return a snapshot's chat templates by name."""
    template = files.read_text(snapshot, "chat_template.jinja") or tokenizer.get("chat_template")
    template = template or files.read_json(snapshot, "chat_template.json").get("chat_template")
    if isinstance(template, list):
        return {str(entry.get("name")): str(entry.get("template", "")) for entry in template if isinstance(entry, dict)}
    named = {"default": template, "tool_use": files.read_text(snapshot, "additional_chat_templates/tool_use.jinja")}
    return {name: str(text) for name, text in named.items() if text}


def _join_templates(snapshot: Snapshot, templates: Mapping[str, str]) -> str | None:
    """Return all the chat templates as one text, which is empty for a base model.

    Return None where we cannot tell: there is no tokenizer, or it is Mistral's, which needs no template.
    """
    is_known = templates or (has_tokenizer(snapshot) and "tekken.json" not in snapshot.files)
    return "\n".join(templates.values()) if is_known else None


def _sample_templates(snapshot: Snapshot, templates: Mapping[str, str]) -> ChatSamples:
    """Return samples from the chat template that the engines take for a request with tools."""
    template = templates.get("tool_use") or templates.get("default")
    return samples.sample_template(snapshot, template) if template else ChatSamples()
