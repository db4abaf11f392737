"""Models with parts that need a launch of their own."""

import json

import pytest

from sparkserve.engines import registry
from sparkserve.engines.installed import releases
from support import checkpoints

GIB = 2**30
TINY = checkpoints.MODELS["tiny"][0]


@pytest.fixture
def plan(cli):
    def run(folder, *words, on="h100", engine="vllm"):
        release = ["--engine", engine, "--engine-version", {"vllm": "0.34.0", "sglang": "0.5.23"}[engine]]
        return cli("plan", folder, "--hardware", on, *release, "--json", *words)

    return run


def test_dspark_tensors_are_not_taken_for_mtp(plan, tmp_path):
    tensors = checkpoints.tensors_of(TINY) | checkpoints.layer("mtp.0", TINY, "bf16")
    folder = checkpoints.write(tmp_path / "m", tensors=tensors, num_nextn_predict_layers=1, dspark_block_size=5)
    assert json.loads(plan(folder).flags["--speculative-config"]) == {"method": "dspark", "num_speculative_tokens": 5}
    flags = plan(folder, engine="sglang").flags
    assert (flags["--speculative-algorithm"], flags["--speculative-num-draft-tokens"]) == ("DSPARK", "6")
    refused = plan(folder, "--draft", "mtp")
    assert (refused.code, refused.codes[0]) == (3, "draft-method")


def test_a_diffusion_model_gets_few_sequences(plan, tmp_path):
    folder = checkpoints.write(tmp_path / "m", canvas_length=256)
    assert (plan(folder).flags["--max-num-seqs"], plan(folder).codes) == ("4", [])
    assert plan(folder, "--users", "16").codes == ["diffusion-sequences"]


@pytest.fixture
def with_table(tmp_path):
    table = {"model.layers.1.ple.ple_embedding.ngram_embedding.weight": ("BF16", [2**28, 256])}  # 128 GiB
    tensors = checkpoints.tensors_of(TINY) | table
    return checkpoints.write(tmp_path / "m", tensors=tensors, architectures=["Qwen4ExpForConditionalGeneration"])


@pytest.mark.parametrize(
    ("engine", "on", "flag", "value"),
    [
        ("vllm", "rtx-pro-6000", "--engram-config", '{"cpu_offload":true}'),
        ("vllm", "dgx-spark", "--engram-config", '{"disk_offload":true}'),
        ("sglang", "rtx-pro-6000", "--ple-offload-embedding", ""),
        ("sglang", "dgx-spark", "--ple-offload-backend", "file"),
    ],
)
def test_tables_stay_off_the_gpu(plan, with_table, engine, on, flag, value):
    result = plan(with_table, on=on, engine=engine)
    assert (result.json["verdict"], result.flags[flag]) == ("fits", value)
    assert result.json["memory"]["weights_bytes"] < GIB


@pytest.mark.parametrize(
    ("engine", "on", "words"),
    [
        ("vllm", "h100", ["--engram-config.cpu_offload", "false"]),
        ("vllm", "dgx-spark", ["--engram-config", '{"cpu_offload": true}']),
        ("sglang", "h100", ["--no-ple-offload-embedding"]),
    ],
)
def test_tables_count_where_they_take_the_gpus_memory(plan, with_table, engine, on, words):
    result = plan(with_table, "--", *words, on=on, engine=engine)
    assert (result.json["verdict"], result.json["memory"]["weights_bytes"] // GIB) == ("no", 128)


def test_only_params_json(cli, plan, tmp_path):
    params = {"dim": 512, "n_layers": 2, "n_heads": 8, "n_kv_heads": 2, "head_dim": 64, "hidden_dim": 1024}
    (tmp_path / "params.json").write_text(json.dumps(params | {"vocab_size": 256, "sliding_window": [None, 64]}))
    (tmp_path / "tekken.json").write_text("{}")
    tensors = {f"layers.{n}.attention.w{part}.weight": ("BF16", [128, 512]) for n in (0, 1) for part in "kv"}
    checkpoints.write_shard(tmp_path / "consolidated.safetensors", tensors)
    found = cli("inspect", tmp_path, "--json").json
    assert (found["architecture"], found["kv_bytes_per_token"], found["context"]) == ("MistralForCausalLM", 512, 128000)
    assert (plan(tmp_path).codes, plan(tmp_path).flags["--tool-call-parser"]) == ([], "mistral")
    assert "mistral-format" in plan(tmp_path, engine="sglang").codes
    (tmp_path / "params.json").write_text('{"dim": "wide", "n_layers": 2}')
    assert "params.json of" in plan(tmp_path).json["findings"][0]["message"]


def write_packed(folder, *modules):
    """32 experts of 2 MiB in each tensor, of which a token reads 2, and a shared one of the same size."""
    tensors = {f"model.layers.{n}.{name}": ("BF16", [32, 1024, 1024]) for n in range(2) for name in modules}
    tensors |= {f"model.layers.{n}.moe.shared_up.weight": ("BF16", [2, 512, 1024]) for n in range(2)}
    return checkpoints.write(folder, tensors=tensors, num_experts=32, num_experts_per_tok=2)


@pytest.mark.parametrize(
    "name", ["moe.up_proj.weight", "block_sparse_moe.input_linear.weight", "mlp.w13", "mlp.experts.gate_up_proj"]
)
def test_a_token_reads_only_its_own_of_packed_experts(plan, tmp_path, name):
    ceiling = plan(write_packed(tmp_path / "m", name)).json["decode_ceiling_tok_s"]
    assert ceiling == pytest.approx(3350e9 / (2 * 3 * 2**21), rel=0.001)


def test_packed_experts_are_not_quantized_as_linear_layers(plan, tmp_path):
    assert "bad-quantize" in plan(write_packed(tmp_path / "m", "moe.up_proj.weight"), "--quantize", "nvfp4").codes


BLOCK_DRAFT = {"num_hidden_layers": 1, "block_size": 6, "markov_head_type": "rnn_hidden"}


def write_with_draft_file(folder, shards=2, **draft):
    """The draft's tensors take 1 GiB, and are named like the model's own."""
    checkpoints.write(folder, shards=shards, mtp_config=BLOCK_DRAFT | draft)
    checkpoints.write_shard(folder / "mtp.safetensors", checkpoints.linear("layers.0.mlp.up_proj", 2**15, 2**14))
    return folder


@pytest.mark.parametrize("shards", [1, 2])
def test_a_draft_in_a_file_of_its_own_counts_only_when_used(plan, tmp_path, shards):
    folder = write_with_draft_file(tmp_path / "m", shards)
    drafted, plain = plan(folder), plan(folder, "--draft", "off")
    assert json.loads(drafted.flags["--speculative-config"]) == {"method": "dspark", "num_speculative_tokens": 5}
    assert drafted.json["memory"]["weights_bytes"] - plain.json["memory"]["weights_bytes"] == GIB


def test_the_index_need_not_list_a_drafts_own_file(cli, tmp_path):
    result = cli("inspect", write_with_draft_file(tmp_path / "m"), "--json")
    assert (result.codes, result.json["mtp"]) == ([], {"promised": True, "bytes": GIB})


def test_an_own_draft_with_less_context_is_left_out(plan, tmp_path):
    folder = write_with_draft_file(tmp_path / "m", max_position_embeddings=1024)
    assert "--speculative-config" not in plan(folder).flags


@pytest.mark.parametrize("has_tower", [True, False])
def test_a_vision_tower_that_the_files_lack_is_left_out(plan, tmp_path, has_tower):
    tower = {"vision_tower.blocks.0.attn.qkv.weight": ("BF16", [192, 64])} if has_tower else {}
    config = {"architectures": ["LlavaForConditionalGeneration"], "vision_config": {"depth": 2, "hidden_size": 64}}
    folder = checkpoints.write(tmp_path / "m", tensors=checkpoints.tensors_of(TINY) | tower, **config)
    assert ("--language-model-only" in plan(folder).flags) != has_tower
    assert ("no-vision" in plan(folder, engine="sglang").codes) != has_tower


@pytest.mark.parametrize(("version", "code"), [("0.10.0", 3), ("0.22.0", 3), ("0.30.0", 0)])
def test_a_release_with_no_table_is_refused_what_a_later_table_lacks(cli, tmp_path, version, code):
    old, new = (releases.load_table(registry.find_engine("vllm"), each).architectures for each in ("0.25.1", "0.32.0"))
    architecture = min(name for name in {*new} - {*old} if name.endswith("ForCausalLM"))
    folder = checkpoints.write(tmp_path / "m", architectures=[architecture])
    result = cli("plan", folder, "--hardware", "h100", "--engine", "vllm", "--engine-version", version, "--json")
    assert (result.code, "engine-too-old" in result.codes) == (code, True)


@pytest.mark.parametrize(("override", "code"), [({"rope_parameters": {"factor": 2}}, 0), ({"use_cache": True}, 3)])
def test_only_an_override_that_stretches_it_allows_a_longer_context(plan, model, override, code):
    assert plan(model(), "--context", "4096", "--", "--hf-overrides", json.dumps(override)).code == code


@pytest.mark.parametrize("method", [(), ("--speculative-algorithm", "DSPARK")])
@pytest.mark.parametrize("count", [("--speculative-num-draft-tokens", "4"), ("--speculative-dspark-block-size", "3")])
def test_dspark_on_sglang_gets_a_block_of_the_users_token_count(plan, tmp_path, method, count):
    tensors = checkpoints.tensors_of(TINY) | checkpoints.layer("mtp.0", TINY, "bf16")
    folder = checkpoints.write(tmp_path / "m", tensors=tensors, num_nextn_predict_layers=1, dspark_block_size=5)
    flags = plan(folder, "--", *method, *count, engine="sglang").flags
    assert (flags["--speculative-dspark-block-size"], flags["--speculative-num-draft-tokens"]) == ("3", "4")
