"""What a model keeps for a token, from its config and its tensors, and what is said where that is not known."""

import json

import pytest

from support import checkpoints
from support.checkpoints import linear

HIDDEN, LAYERS = 512, 4
BASE = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "novel",
    "num_hidden_layers": LAYERS,
    "hidden_size": HIDDEN,
    "num_attention_heads": 8,
    "vocab_size": 256,
    "max_position_embeddings": 8192,
}
HEAD = 256  # bytes of one head's K and V
MLP = linear("mlp.up_proj", 64, HIDDEN)
MAMBA = {"mamba.A_log": ("F32", [1024, 16]), "mamba.conv1d.weight": ("BF16", [1024, 1, 4])}
MAMBA_BYTES = 1024 * 16 * 2 + 1024 * 3 * 2


def attend(kv_heads, scheme="bf16", module="self_attn"):
    rows = {"q": HIDDEN, "k": 64 * kv_heads, "v": 64 * kv_heads, "o": HIDDEN}
    return {k: v for name in rows for k, v in linear(f"{module}.{name}_proj", rows[name], HIDDEN, scheme).items()}


def write(folder, layers=None, **config):
    layers = layers or [MLP] * LAYERS
    tensors = {f"model.layers.{n}.{name}": each for n, layer in enumerate(layers) for name, each in layer.items()}
    return checkpoints.write_with(folder / "m", BASE | config, tensors)


def measure(cli, folder):
    result = cli("inspect", folder, "--json")
    keys = ("kv_bytes_per_token", "window_kv_bytes_per_token", "state_bytes_per_sequence")
    return tuple(result.json[key] for key in keys), " ".join(each["message"] for each in result.json["findings"])


PACKED = {"self_attn.k_proj.qweight": ("I32", [64, 128]), "self_attn.k_proj.scales": ("F16", [4, 128])}
FROM_TENSORS = {
    "heads under a new key": ([attend(2)] * 4, (8 * HEAD, 0, 0)),
    "heads that differ by layer": ([attend(1), attend(2), attend(4), attend(8, "nvfp4")], (15 * HEAD, 0, 0)),
    "GPTQ": ([PACKED] * 4, (8 * HEAD, 0, 0)),
    "fused": ([linear("attn.qkv_proj", HIDDEN + 2 * 128, HIDDEN)] * 4, (8 * HEAD, 0, 0)),
    "layers without attention": ([attend(8), MLP, MLP, attend(8)], (16 * HEAD, 0, 0)),
    "two in a layer": ([attend(1, module="attn.0") | attend(1, module="attn.1")] * 4, (8 * HEAD, 0, 0)),
    "latent": ([linear("self_attn.kv_a_proj_with_mqa", 576, HIDDEN)] * 4, (4 * 1152, 0, 0)),
    "recurrent layers": ([MAMBA, MAMBA, MAMBA, attend(8)], (8 * HEAD, 0, 3 * MAMBA_BYTES)),
    "both in each layer": ([MAMBA | attend(1)] * 4, (4 * HEAD, 0, 4 * MAMBA_BYTES)),
    "an indexer's keys are not K": ([attend(1) | linear("self_attn.indexer.wk", 128, HIDDEN)] * 4, (4 * HEAD, 0, 0)),
}


@pytest.mark.parametrize("case", FROM_TENSORS)
def test_tensors_show_what_the_config_does_not(cli, tmp_path, case):
    layers, wanted = FROM_TENSORS[case]
    assert measure(cli, write(tmp_path, layers)) == (wanted, "")


def build_block(**attention):
    return {"attention": attention}


COMPRESSED = {"head_dim": 512, "qk_rope_head_dim": 64, "sliding_window": 128, "index_head_dim": 128}
BLOCKS = [
    build_block(n_heads_in_group=4),
    build_block(no_op=True),
    build_block(replace_with_linear=True),
    build_block(n_heads_in_group=8, window_length=64),
]
FROM_CONFIG = [
    ({"block_configs": BLOCKS}, (2 * HEAD, HEAD, 0)),
    (COMPRESSED | {"compress_ratios": [0, 4, 8, 4, 0]}, (2 * (584 + 132) // 4 + 584 // 8, 4 * 584, 0)),
    (COMPRESSED | {"compress_ratios": [0, 2, 2, 2], "kv_source_layer_ids": [1]}, ((584 + 132) // 2, 4 * 584, 0)),
    ({"hybrid_layer_pattern": [0, 1, 1, 1], "sliding_window": 64, "swa_num_key_value_heads": 2}, (2048, 6 * HEAD, 0)),
    ({"local_layer_ids": [0, 1], "sliding_window_size": 64}, (16 * HEAD, 16 * HEAD, 0)),
    ({"num_key_value_heads": [1, 2, 4, 8]}, (15 * HEAD, 0, 0)),
    ({"per_layer_config": {"3": {"head_dim": 128}}}, (40 * HEAD, 0, 0)),
    ({"num_attention_groups": 2, "num_loops": 2}, (16 * HEAD, 0, 0)),
    ({"layer_group_size": 4}, (8 * HEAD, 0, 3 * 8 * 64 * 64 * 4)),
    ({"attn_layer_period": 4, "attn_layer_offset": 1, "mamba_d_state": 16}, (8 * HEAD, 0, 3 * MAMBA_BYTES)),
    ({"model_type": "mistral", "num_key_value_heads": 8, "sliding_window": 64}, (0, 32 * HEAD, 0)),
    ({"model_type": "phi3", "sliding_window": 8192}, (32 * HEAD, 0, 0)),
]


@pytest.mark.parametrize(("config", "wanted"), FROM_CONFIG)
def test_publishers_own_keys(cli, tmp_path, config, wanted):
    assert measure(cli, write(tmp_path, **config)) == (wanted, "")


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"sliding_window": 64}, "sliding_window"),
        ({"sliding_window": 64, "sliding_window_pattern": "interleave", "max_window_layers": 1}, "sliding_window"),
        ({"local_window_layers": [0, 2]}, "local_window_layers"),
        ({"kv_compression": 4}, "kv_compression"),
        ({"layer_types": ["holographic"] * 4}, "'holographic' in layer_types"),
    ],
)
def test_what_is_not_understood_is_bounded_and_named(cli, tmp_path, config, key):
    folder = write(tmp_path, [attend(8)] * 4, **config)
    sizes, said = measure(cli, folder)
    assert (sizes, key in said) == ((32 * HEAD, 0, 0), True)
    result = cli("plan", folder, "--hardware", "h100", "--json")
    assert (result.json["verdict"], result.codes) == ("tight", ["unknown-cache"])


def test_an_encoder_has_no_cache_to_doubt(cli, tmp_path):
    folder = write(tmp_path, model_type="modernbert", architectures=["ModernBertModel"], local_attention=128)
    assert "unknown-cache" not in cli("plan", folder, "--hardware", "h100", "--json").codes


def test_unknown_loops_multiply_the_cache(cli, tmp_path):
    (kv, _, _), said = measure(cli, write(tmp_path, [attend(8)] * 4, loop_num_passes=3))
    assert (kv, "loop_num_passes" in said) == (3 * 32 * HEAD, True)


def test_state_of_an_unknown_size_is_not_zero(cli, tmp_path):
    delta = {"mixer.A_log": ("F32", [8]), **attend(8, module="mixer")}
    (kv, _, state), said = measure(cli, write(tmp_path, [delta, delta, delta, attend(8)], delta_state_width=64))
    assert (kv, state >= 3 * 8 * 64 * 64 * 4, "delta_state_width" in said) == (8 * HEAD, True, True)


def test_compressed_caches_are_not_padded_to_the_widest(cli, tmp_path):
    folder = write(tmp_path, compress_ratios=[4, 128, 4, 128], max_position_embeddings=2**20, **COMPRESSED)
    request = cli("plan", folder, "--hardware", "h100", "--json").json["memory"]["request_bytes"]
    assert 1 < request / (2**20 * measure(cli, folder)[0][0]) < 1.15


NONSENSE = [None, -1, "x", 1.5, 10**30, True, [], [None], [["x"]], [-1], {}, {"x": []}, [{"attention": {"x": 1}}] * 4]
KEYS = (
    "layer_types block_configs compress_ratios compress_rates hybrid_layer_pattern attn_layer_indices sliding_window "
    "sliding_window_pattern per_layer_config linear_attn_config num_key_value_heads num_loops mamba_d_state "
    "attn_layer_period sparse_attention_config attn_config num_kv_shared_layers dspark_block_size"
)


@pytest.mark.parametrize("key", KEYS.split())
def test_nonsense_is_planned_or_named(cli, tmp_path, key):
    folder = write(tmp_path, [attend(8)] * 4)
    for value in NONSENSE:
        (folder / "config.json").write_text(json.dumps(BASE | {key: value}))
        result = cli("inspect", folder, "--json")
        assert result.json["kv_bytes_per_token"] > 0 if result.code == 0 else result.codes == ["bad-config"], value


CORE = {"core_start": 1, "core_end": 3, "num_passes": 3}
DORY = {"n_input_layers": 1, "n_output_layers": 2, "n_recurrent_loops": 4}
CYCLES = {"H_cycles": 2, "L_cycles": 3}


@pytest.mark.parametrize(
    ("config", "caches"),
    [
        ({"loop_num": 2}, 8),
        ({"loop_config": CORE}, 8),
        ({"loop_config": CORE, "loop_num_passes": 2}, 6),
        ({"loop_config": CORE, "loop_share_cache": True}, 4),
        (DORY, 7),
        (DORY | {"recurrent_kv_cache_mode": "last_loop"}, 4),
        (CYCLES, 32),
        (CYCLES | {"num_hidden_layers": 32, "num_layers_per_stack": 4}, 32),
    ],
)
def test_each_pass_of_a_looped_layer_has_a_cache(cli, tmp_path, config, caches):
    assert measure(cli, write(tmp_path, [attend(8)] * 4, **config)) == ((caches * 8 * HEAD, 0, 0), "")


def test_an_unknown_section_of_loops_multiplies_the_cache(cli, tmp_path):
    assert measure(cli, write(tmp_path, [attend(8)] * 4, recursion={"steps": 3}))[0][0] == 3 * 32 * HEAD


def test_a_loop_with_no_count_is_no_upper_bound(cli, tmp_path):
    result = cli("inspect", write(tmp_path, [attend(8)] * 4, loop_schedule="abab"), "--json")
    assert result.json["kv_is_upper_bound"] is False


def test_looped_layers_are_read_again_for_each_pass(cli, tmp_path):
    once, thrice = (write(tmp_path / str(passes), [attend(8)] * 4, num_loops=passes) for passes in (1, 3))
    fast, slow = (cli("plan", m, "--hardware", "h100", "--json").json["decode_ceiling_tok_s"] for m in (once, thrice))
    assert fast == pytest.approx(3 * slow, rel=0.001)
