"""Reading a model's folder: what it holds, and what is wrong with it."""

import json
import os

import pytest

from sparkserve.catalog import profiles
from sparkserve.checkpoint import files, read
from sparkserve.core.checkpoint import Attention
from support import checkpoints
from support.checkpoints import write, write_header

SHARD = "model.safetensors"
INDEX = "model.safetensors.index.json"


def load(folder):
    return read.read_checkpoint(files.read_folder(folder), profiles.load_rulebook().config_defaults)


def with_config(folder, config):
    (write(folder) / "config.json").write_text(json.dumps(config))
    return load(folder)


def test_config_that_leans_on_defaults(tmp_path):
    text = {"model_type": "gemma3_text", "num_hidden_layers": 34, "hidden_size": 2560, "sliding_window": 1024}
    text["rope_scaling"] = {"factor": 8.0, "rope_type": "linear"}
    shape = with_config(tmp_path, {"model_type": "gemma3", "text_config": text}).shape
    assert shape.attention == (Attention(5, 4, 512), Attention(29, 4, 512, window=1024))
    assert (shape.context, shape.longest_context) == (131072, 131072)


def test_older_key_names(tmp_path):
    shape = with_config(tmp_path, {"model_type": "gpt2", "n_layer": 6, "n_head": 12, "n_embd": 768}).shape
    assert (shape.attention, shape.context) == ((Attention(6, 12, 128),), 1024)


def test_the_smallest_stated_length_counts(tmp_path):
    assert load(write(tmp_path, max_target_positions=512)).shape.context == 512


def test_window_that_is_switched_off(tmp_path):
    assert load(write(tmp_path, model_type="qwen2", sliding_window=64)).layer_kinds == ("full-attention",)


def test_mamba_pattern(tmp_path):
    changes = {
        "model_type": "nemotron_h",
        "num_hidden_layers": 5,
        "hybrid_override_pattern": "ME*M-",
        "mamba_num_heads": 64,
    }
    shape = load(write(tmp_path, **changes)).shape
    assert (shape.attention[0].layers, shape.state.layers, shape.state.kind) == (1, 2, "mamba2")
    assert shape.state.slot_bytes("float32", 1) == 6144 * 3 * 2 + 4096 * 128 * 4


def test_bom_crlf_and_infinity(tmp_path):
    clean = load(write(tmp_path / "a")).shape
    path = write(tmp_path / "b", time_step_limit=[0, float("inf")]) / "config.json"
    path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert load(path.parent).shape == clean


def test_parts(tmp_path):
    one = ("BF16", [512, 1024])  # a MiB
    names = ("lm_head", "model.embed_tokens", "model.layers.0.mlp.up_proj", "model.layers.2.eh_proj", "vision_tower.x")
    tensors = {f"{name}.weight": one for name in names} | {"model.layers.1.mlp.up_proj.weight": ("F32", [512, 1024])}
    weights = load(write(tmp_path, tensors=tensors, tie_word_embeddings=True, shards=2)).weights
    assert [n / 2**20 for n in (weights.dense, weights.embedding, weights.head, weights.mtp, weights.vision)] == [
        2,
        1,
        0,
        1,
        1,
    ]


FP4 = {"weight": ("U8", [64, 32]), "weight_scale": ("F8_E4M3", [64, 4]), "weight_scale_2": ("F32", [1])}
PACKED = {"qweight": ("I32", [64, 8]), "scales": ("F16", [1, 64])}


@pytest.mark.parametrize(
    ("declared", "tensors", "scheme"),
    [
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, FP4, "nvfp4"),
        ({"quant_method": "modelopt", "quantized_layers": {"x": {"quant_algo": "W4A16_NVFP4"}}}, FP4, "nvfp4-w4a16"),
        (checkpoints.nvfp4(activations=False), FP4, "nvfp4-w4a16"),
        ({"quant_method": "fp8"}, {"weight": ("F8_E4M3", [64, 64]), "weight_scale": ("F32", [64, 1])}, "fp8"),
        (
            {"quant_method": "fp8"},
            {"weight": ("F8_E4M3", [256, 256]), "weight_scale_inv": ("F32", [2, 2])},
            "fp8-block",
        ),
        ({"quant_method": "mxfp4"}, {"blocks": ("U8", [64, 2, 16]), "scales": ("U8", [64, 2])}, "mxfp4"),
        ({"quant_method": "awq"}, PACKED, "awq"),
        ({"quant_method": "gptq"}, PACKED, "gptq"),
    ],
)
def test_schemes(tmp_path, declared, tensors, scheme):
    named = {f"model.layers.0.mlp.experts.{n}.up_proj.{key}": value for key, value in tensors.items() for n in (0, 1)}
    quantization = load(write(tmp_path, tensors=named, quantization_config=declared)).quantization
    assert (quantization.experts, quantization.dense) == ((scheme,), ())


def test_a_changed_file_is_read_again(tmp_path):
    before = load(write(tmp_path)).weights.language
    assert load(write(tmp_path, tensors={"lm_head.weight": ("BF16", [8, 8])})).weights.language == 128 != before


def entry(shape, offsets):
    return json.dumps({"w": {"dtype": "U8", "shape": shape, "data_offsets": offsets}}).encode()


def only(folder, *names):
    for path in folder.iterdir():
        path.unlink()
    for name in names:
        (folder / name).write_text("{}")


DAMAGE = {
    "no config.json": lambda f: (f / "config.json").unlink(),
    "no weights": lambda f: (f / SHARD).unlink(),
    "no GGUF model": lambda f: only(f, "mmproj-F16.gguf", "README.md"),
    "LoRA adapter": lambda f: only(f, "adapter_config.json", "adapter_model.safetensors"),
    "truncated: its header's": lambda f: os.truncate(f / SHARD, (f / SHARD).stat().st_size - 100),
    "ends inside its header": lambda f: os.truncate(f / SHARD, 5),
    "Git LFS": lambda f: (f / SHARD).write_text("version https://git-lfs.github.com/spec/v1\n"),
    "over 100 MB": lambda f: (f / SHARD).write_bytes((2**40).to_bytes(8, "little") + b"{}"),
    "past the end": lambda f: write_header(f / SHARD, entry([2**50], [0, 2**50]), 8),
    "do not match its shape": lambda f: write_header(f / SHARD, entry([2**50], [0, 8]), 8),
    "broken header": lambda f: write_header(f / SHARD, b'{"w":' + b"[" * 100_000),
    "outside the model's folder": lambda f: (f / INDEX).write_text('{"weight_map": {"w": "../../x.safetensors"}}'),
    "gone.safetensors": lambda f: (f / INDEX).write_text('{"weight_map": {"w": "gone.safetensors"}}'),
    "not a valid index": lambda f: (f / INDEX).write_text('{"weight_map": [1]}'),
    "not valid JSON": lambda f: (f / "config.json").write_text("{'a': 1}"),
    "not a JSON object": lambda f: (f / "config.json").write_text("[]"),
    "nested too deeply": lambda f: (f / "config.json").write_text('{"a":' * 100_000),
    "num_attention_heads as 0": lambda f: write(f, num_attention_heads=0),
    "num_key_value_heads as 0": lambda f: write(f, num_key_value_heads=0),
    "hidden_size as -1": lambda f: write(f, hidden_size=-1),
    "hidden_size as nan": lambda f: write(f, hidden_size=float("nan")),
    "hidden_size as wide": lambda f: write(f, hidden_size="wide"),
    "1,000,000,000 layers": lambda f: write(f, num_hidden_layers=10**9),
    "no num_hidden_layers": lambda f: (f / "config.json").write_text("{}"),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named(cli, tmp_path, cause):
    folder = write(tmp_path / "model")
    DAMAGE[cause](folder)
    result = cli("plan", folder, "--hardware", "h100", "--json")
    (finding,) = result.json["findings"]
    assert (result.code, cause in finding["message"], bool(finding["fix"])) == (2, True, True), finding


@pytest.mark.parametrize("name", ["", "./missing", "a/b/c", "~nobody/x", "org/name@../x", "x" * 5000, "org/name"])
def test_names_of_nothing(cli, name):
    assert cli("plan", name, "--hardware", "h100").code == 2
