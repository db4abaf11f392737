"""Trained drafts in each publisher's format, and a catalogue that names them."""

import tempfile
from pathlib import Path

from sparkserve.catalog import folders
from support import checkpoints

FORMATS = ("dflash", "dflash2", "dspark", "eagle3", "eagle", "speculators-eagle3", "speculators-dflash", "assistant")


def describe_draft(kind, target):
    """The config and the tensors of a draft for a model with the config `target`."""
    hidden, depth = target["hidden_size"], target["num_hidden_layers"]
    sizes = ("hidden_size", "num_attention_heads", "num_key_value_heads", "vocab_size", "max_position_embeddings")
    body = {key: target[key] for key in sizes} | {"num_hidden_layers": 1, "intermediate_size": hidden}
    qwen, llama, taps = body | {"model_type": "qwen3"}, body | {"model_type": "llama"}, [0, depth // 2, depth - 1]
    block = {"block_size": 16, "num_target_layers": depth, "dflash_config": {"target_layer_ids": taps}}
    method = kind.removeprefix("speculators-")
    speculators = {"speculators_config": {"algorithm": method}, "speculators_model_type": method}
    speculators |= {"auto_map": {"": "config.SpeculatorConfig"}, "draft_vocab_size": 128}
    config = {
        "dflash": qwen | block | {"architectures": ["DFlashDraftModel"], "auto_map": {"AutoModel": "dflash.Model"}},
        "dflash2": qwen | block | {"architectures": ["DFlash2DraftModel"], "block_size": 8},
        "dspark": qwen | block | {"architectures": ["DSparkDraftModel"], "block_size": 7},
        "eagle3": llama | {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 128},
        "eagle": llama | {"architectures": ["EagleLlamaForCausalLM"]},
        "speculators-eagle3": speculators | {"architectures": ["Eagle3Speculator"], "transformer_layer_config": llama},
        "speculators-dflash": speculators
        | {"architectures": ["DFlashDraftModel"], "transformer_layer_config": qwen}
        | {"block_size": 4, "aux_hidden_state_layer_ids": [tap + 1 for tap in taps]},
        "assistant": {"architectures": ["Gemma4AssistantForCausalLM"], "model_type": "gemma4_assistant"}
        | {"backbone_hidden_size": hidden}
        | {"text_config": body | {"model_type": "gemma4_text", "hidden_size": 32, "num_kv_shared_layers": 1}},
    }[kind]
    tensors = checkpoints.layer("layers.0", config.get("text_config", body), "bf16")
    joining = checkpoints.linear("fc", hidden, (2 if kind == "eagle" else 3) * hidden)
    return config, tensors | ({} if kind == "assistant" else joining)


def write_draft(folder, kind="dflash", target=checkpoints.MODELS["tiny"][0], *, tensors=None, **changes):
    config, usual = describe_draft(kind, target)
    return checkpoints.write_with(folder, config | changes, usual | (tensors or {}))


def publish_draft(hub, repo, kind="dflash", target=checkpoints.MODELS["tiny"][0], **changes):
    with tempfile.TemporaryDirectory() as scratch:
        return hub.publish(repo, write_draft(Path(scratch, "draft"), kind, target, **changes))


def write_catalogue(model, *drafts):
    """The user's own entry for a model of the shape `tiny`."""
    path = folders.locate_user_folder("profiles") / "drafts" / "mine.toml"
    path.parent.mkdir(parents=True, exist_ok=True)
    listed = ", ".join(f'{{ repo = "{repo}" }}' for repo in drafts)
    shape = '{ family = ["llama"], layers = 2, hidden = 64, vocabulary = 256 }'
    path.write_text(f'[[target]]\nmodel = "{model}"\nshape = {shape}\ndrafts = [{listed}]\n')
    return path
