"""Guesses what a checkpoint is made to do, and whether it keeps a KV cache."""

import re
from collections.abc import Iterator
from dataclasses import replace

import msgspec

from sparkserve.checkpoint import files
from sparkserve.checkpoint.gguf import model as gguf_model
from sparkserve.core.checkpoint import Checkpoint, Task

# Models that hear and also chat, such as Voxtral, are not among these: their servers offer both routes.
_TRANSCRIBER = re.compile(r"Whisper|ASR|Asr|Transcribe|Canary|Moonshine|Parakeet|ForCTC|ForRNNT")
_GENERATOR = re.compile(r"Causal|Generation|LMHead|Chat|Diffusion")
_ENCODER = re.compile(r"bert|mpnet|electra|bidirectional|^(gte|new)$", re.IGNORECASE)
_ENCODER_LAYER = re.compile(r"(^|\.)encoder\.layers?\.")


def guess_task(checkpoint: Checkpoint) -> Task:
    snapshot, architecture = checkpoint.snapshot, checkpoint.architecture
    if snapshot.format == "gguf":
        return gguf_model.guess_task(checkpoint)
    name = snapshot.name.rpartition("/")[2].lower()
    if _TRANSCRIBER.search(architecture):
        return "transcribe"
    if architecture.endswith("RewardModel"):
        return "classify"
    saved_as = files.read_json(snapshot, "config_sentence_transformers.json").get("model_type")
    # A reranker made from a chat model has that model's config, tensors and template. Only its name differs.
    if architecture.endswith("Ranking") or saved_as == "CrossEncoder" or "rerank" in name:
        return "rerank"
    if architecture.endswith("Classification"):
        scores_pairs = "Sequence" in architecture and _count_labels(checkpoint) == 1 and "reward" not in name
        return "rerank" if scores_pairs else "classify"
    has_no_head = re.search("Model|MaskedLM|Retrieval", architecture) and not _GENERATOR.search(architecture)
    return "embed" if "modules.json" in snapshot.files or has_no_head else "generate"


def assign_task(checkpoint: Checkpoint, task: Task) -> Checkpoint:
    """Return the checkpoint as the engines load it for a task, with the pooling and context that it then has."""
    if checkpoint.snapshot.format == "gguf":  # its header has given all that
        return replace(checkpoint, task=task)
    if task in ("generate", "transcribe"):
        return replace(checkpoint, task=task, is_encoder=False)
    shape = checkpoint.shape
    context = min([shape.context, *(limit for limit in _list_limits(checkpoint) if type(limit) is int and limit > 0)])
    return replace(
        checkpoint,
        task=task,
        is_encoder=_is_encoder(checkpoint),
        pooling=_read_pooling(checkpoint),
        modules=_list_modules(checkpoint),
        shape=replace(shape, context=context),
    )


def _read_pooling(checkpoint: Checkpoint) -> str | None:
    """Return the model's pooling method, or None.

    sentence-transformers has written it as one word, and as a switch for each way.
    """
    config = files.read_json(checkpoint.snapshot, "1_Pooling/config.json")
    switches = (
        key.removeprefix("pooling_mode_").partition("_")[0]
        for key, is_on in config.items()
        if is_on is True and key.startswith("pooling_mode_")
    )
    return str(config.get("pooling_mode") or "+".join(switches)) or None


def _list_modules(checkpoint: Checkpoint) -> tuple[str, ...]:
    """List the types of the sentence-transformers modules in modules.json."""
    text = files.read_text(checkpoint.snapshot, "modules.json") or "[]"
    try:
        return tuple(str(module.get("type")) for module in msgspec.json.decode(text, type=list[dict[str, object]]))
    except (msgspec.DecodeError, RecursionError):
        raise files.explain_damage(checkpoint.snapshot, "modules.json", "is not a JSON list of objects") from None


def _list_limits(checkpoint: Checkpoint) -> Iterator[object]:
    """Yield the limits on input length that files other than config.json give.

    vLLM holds sentence-transformers models to their trained length, and RoBERTa to 512 of its 514 positions.
    """
    yield files.read_json(checkpoint.snapshot, "sentence_bert_config.json").get("max_seq_length")
    if checkpoint.config.get("position_embedding_type") == "absolute" or "roberta" in checkpoint.model_type:
        yield files.read_json(checkpoint.snapshot, "tokenizer_config.json").get("model_max_length")


def _is_encoder(checkpoint: Checkpoint) -> bool:
    """Return True if the model reads its input in one pass, in both directions, and so has nothing to cache."""
    config = checkpoint.config
    if config.get("is_encoder_decoder"):
        return False
    if config.get("is_causal") is False or config.get("use_bidirectional_attention") is True:
        return True
    has_encoder_layers = not checkpoint.weights.vision and any(
        _ENCODER_LAYER.search(t.name) for t in checkpoint.tensors
    )
    return has_encoder_layers or any(map(_ENCODER.search, (checkpoint.model_type, checkpoint.architecture)))


def _count_labels(checkpoint: Checkpoint) -> object:
    labels = checkpoint.config.get("id2label")
    return len(labels) if isinstance(labels, dict) else checkpoint.config.get("num_labels")
