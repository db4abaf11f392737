"""--quantize: its spelling in each release, its refusals, and what it does to the memory and the ceiling."""

import json

import pytest

from sparkserve.core.units import GIB
from support import checkpoints

LAYERS, HEAD = 13.96e9, 1.0507e9  # the bytes of dense-8b


@pytest.fixture
def plan(cli, model):
    def run(name, *more, on="h100", release="vllm 0.35.0"):
        engine, version = release.split()
        folder = model(name) if isinstance(name, str) else name
        return cli("plan", folder, "--hardware", on, "--engine", engine, "--engine-version", version, "--json", *more)

    return run


@pytest.fixture
def mixed(tmp_path):
    """NVFP4, but for the attention of every layer and the experts of the last."""
    config, _ = checkpoints.MODELS["hybrid"]
    wide, narrow = (checkpoints.tensors_of(config, scheme) for scheme in ("bf16", "nvfp4"))

    def is_wide(name):
        return "self_attn" in name or ".39.mlp" in name

    tensors = {k: v for k, v in wide.items() if is_wide(k)} | {k: v for k, v in narrow.items() if not is_wide(k)}
    return checkpoints.write(tmp_path / "mixed", "hybrid", tensors=tensors)


def read_flag(result, flag):
    argv = result.json["argv"]
    return argv[argv.index(flag) + 1] if flag in argv else None


def find_text(result, code):
    return " ".join(f"{each['message']} {each['fix']}" for each in result.json["findings"] if each["code"] == code)


@pytest.mark.parametrize(
    ("release", "value", "method", "bits"),
    [
        ("vllm 0.20.2", "fp8", "fp8", 8),
        ("vllm 0.25.1", "FP8", "fp8", 8),
        ("vllm 0.25.1", "fp8-channel", "fp8_per_channel", 8),
        ("vllm 0.25.1", "fp8_per_block", "fp8_per_block", 8),
        ("vllm 0.32.0", "fp8", "fp8_per_tensor", 8),
        ("vllm 0.32.0", "mxfp4", "mxfp4", 4.25),
        ("vllm 0.35.0", "nvfp4", "nvfp4_weight_only", 4.5),
        ("vllm 0.35.0", "off", None, 16),
        ("sglang 0.5.23", "fp8", "fp8", 8),
    ],
)
def test_each_release_gets_its_spelling_and_the_plan_its_size(plan, release, value, method, bits):
    result = plan("dense-8b", "--quantize", value, release=release)
    assert (result.code, read_flag(result, "--quantization")) == (0, method)
    assert result.json["memory"]["weights_bytes"] == pytest.approx(LAYERS * bits / 16 + 2 * HEAD, rel=0.002)
    assert result.json["decode_ceiling_tok_s"] == pytest.approx(3350e9 / (LAYERS * bits / 16 + HEAD), rel=0.002)
    assert "could-quantize" not in result.codes


@pytest.mark.parametrize(("value", "read"), [("head", LAYERS + HEAD / 2), ("fp8+head", (LAYERS + HEAD) / 2)])
def test_the_head_counts_in_the_ceiling(plan, value, read):
    result = plan("dense-8b", "--quantize", value)
    assert read_flag(result, "--quantization") == "online"
    assert result.json["decode_ceiling_tok_s"] == pytest.approx(3350e9 / read, rel=0.002)


def test_only_the_layers_left_at_16_bits_shrink(plan, mixed):
    plain, result = (plan(mixed, "--draft", "off", *more) for more in ((), ("--quantize", "fp8")))
    attention, experts = 40 * (16 + 2 + 2 + 16) * 256 * 2048, 8 * 3 * 16384 * 2048  # a byte is saved on each weight
    assert plain.json["memory"]["weights_bytes"] - result.json["memory"]["weights_bytes"] == attention + experts
    assert read_flag(result, "--quantization") is None
    first, second = json.loads(read_flag(result, "--quantization-config"))["targets"]
    assert "(39)" in first and "experts" in first and "q_proj" in second


def test_a_method_for_experts_leaves_the_dense_layers(plan):
    plain, typed = plan("dense-8b"), plan("dense-8b", "--", "--quantization", "int8_per_channel_weight_only")
    assert typed.json["memory"]["weights_bytes"] == plain.json["memory"]["weights_bytes"]


@pytest.mark.parametrize(
    ("name", "value", "on", "release", "words"),
    [
        (
            "dense-8b",
            "int3",
            "h100",
            "vllm 0.25.1",
            "no such format. Here it takes: fp8, fp8-channel, fp8-block, mxfp8.",
        ),
        ("dense-8b", "fp8+mxfp4", "h100", "vllm 0.35.0", "no such format"),
        ("dense-8b", "nvfp4", "h100", "vllm 0.32.0", "no such format"),
        ("dense-8b", "fp8+head", "h100", "vllm 0.32.0", "head takes vLLM 0.35"),
        ("dense-8b", "mxfp8", "h100", "sglang 0.5.23", "sm_100 or later, and this H100 is sm_90. Here it takes: fp8."),
        ("dense-8b", "nvfp4-experts", "b200", "vllm 0.35.0", "no experts"),
        ("dense-8b", "head", "h100", "sglang 0.5.23", "does not quantize the output head"),
        ("tiny", "fp8", "cpu", "vllm 0.35.0", "on a GPU. Nothing can be quantized here"),
        ("tiny", "fp8-block", "h100", "vllm 0.35.0", "multiples of 128"),
        ("sliding", "head", "h100", "vllm 0.35.0", "head of GptOssForCausalLM"),
        ("hybrid", "fp8", "h100", "vllm 0.25.1", "takes vLLM 0.30"),
        ("hybrid", "fp8", "h100", "vllm 0.35.0", "left at 16 bits. Here it takes: head."),
        ("hybrid", "fp8", "h100", "sglang 0.5.23", "quantized already"),
    ],
)
def test_a_refusal_names_the_cause_and_what_would_do(plan, name, value, on, release, words):
    result = plan(name, "--quantize", value, on=on, release=release)
    assert result.code == 3 and words in find_text(result, "bad-quantize")


def test_a_tied_head_is_refused(plan, tmp_path):
    result = plan(checkpoints.write(tmp_path / "tied", "dense-8b", tie_word_embeddings=True), "--quantize", "head")
    assert "apart from its embedding" in find_text(result, "bad-quantize")


def test_the_engines_own_flag_wins_and_says_so(plan):
    result = plan("dense-8b", "--quantize", "fp8+head", "--", "--quantization", "mxfp8")
    assert (read_flag(result, "--quantization"), read_flag(result, "--quantization-config")) == ("mxfp8", None)
    assert "quantize-unused" in result.codes


def test_it_is_mentioned_where_it_pays_and_is_never_a_default(plan):
    fast, short = plan("dense-8b"), plan("dense-8b", "--total-memory", "16GiB")
    assert "--quantize fp8 would be about 1.5 times" in find_text(fast, "could-quantize")
    assert short.code == 3 and "--quantize fp8" in find_text(short, "kv-too-small")
    assert plan("dense-8b", "--total-memory", "16GiB", "--quantize", "fp8").code == 0
    assert read_flag(fast, "--quantization") is None and read_flag(short, "--quantization") is None
    assert "could-quantize" not in plan("tiny").codes + plan("dense-105b-nvfp4").codes


def test_sglang_needs_room_for_the_16_bit_weights_first(plan):
    small = ("--total-memory", "15GiB")
    result = plan("dense-8b", *small, "--quantize", "fp8", release="sglang 0.5.23")
    assert result.code == 3 and "loading-peak" in result.codes
    assert result.json["memory"]["loading_bytes"] > 15 * GIB
    assert "--quantize" not in find_text(plan("dense-8b", *small, release="sglang 0.5.23"), "kv-too-small")


@pytest.mark.parametrize(
    ("config", "saved"),
    [
        ({"linear": "fp8_per_block", "ignore": ["re:.*self_attn"]}, 32 * 3 * 4096 * 14336),
        ({"linear": {"activation": "mxfp8"}}, 0),
        ({"targets": {"*": "fp8_per_tensor"}}, LAYERS / 2),
        ({"targets": {"re:(": "mxfp4"}, "ignore": 3}, 0),
    ],
)
def test_a_typed_config_counts_too(plan, config, saved):
    result = plan("dense-8b", "--", "--quantization", "online", "--quantization-config", json.dumps(config))
    assert result.json["memory"]["weights_bytes"] == pytest.approx(LAYERS + 2 * HEAD - saved, rel=0.002)


def test_a_format_that_leaves_the_bulk_is_refused_for_one_that_does_not(plan, tmp_path):
    config, _ = checkpoints.MODELS["hybrid"]
    tensors = checkpoints.tensors_of(config)
    folder = checkpoints.write(tmp_path / "m", "hybrid", tensors=tensors, quantization_config=None)
    said = find_text(plan(folder, "--quantize", "nvfp4"), "bad-quantize")
    assert "leaves the experts at 16 bits" in said
    assert "The smallest is --quantize mxfp4" in said
    assert plan(folder, "--quantize", "mxfp4").code == 0


def test_layers_that_the_engine_cannot_be_told_of_are_no_saving(plan, tmp_path):
    tensors = checkpoints.tensors_of(checkpoints.MODELS["dense-8b"][0])
    renamed = {name.replace("_proj", "_w") if ".mlp." in name else name: each for name, each in tensors.items()}
    result = plan(checkpoints.write(tmp_path / "m", "dense-8b", tensors=renamed), "--quantize", "fp8+head")
    assert "leaves most layers at 16 bits" in find_text(result, "bad-quantize")


def test_the_plan_says_what_quantizing_saves(plan):
    reasons = [each["why"] for each in plan("dense-8b", "--quantize", "fp8").json["decisions"]]
    assert any("from 15.0 GiB to 8.5 GiB" in why for why in reasons)
