"""What a checkpoint is taken to be for, and the flags and memory that follow."""

import json

import pytest
from jinja2.sandbox import SandboxedEnvironment

from support import checkpoints

VLLM = ("--hardware", "dgx-spark", "--engine", "vllm", "--engine-version", "0.34.0", "--json")
SGLANG = ("--hardware", "dgx-spark", "--engine", "sglang", "--engine-version", "1.0.1", "--json")
BERT = {"model_type": "bert", "max_position_embeddings": 512}
QWEN = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
WHISPER = {
    "architectures": ["WhisperForConditionalGeneration"],
    "model_type": "whisper",
    "is_encoder_decoder": True,
    "max_source_positions": 1500,
    "max_position_embeddings": 448,
}


@pytest.fixture
def write(tmp_path):
    def write_model(name="model", files=None, **config):
        folder = checkpoints.write(tmp_path / name, template="{{ messages }}", **config)
        for file, document in (files or {}).items():
            (folder / file).parent.mkdir(exist_ok=True)
            (folder / file).write_text(json.dumps(document))
        return folder

    return write_model


@pytest.mark.parametrize(
    ("name", "architecture", "more", "task"),
    [
        ("chat", "LlamaForCausalLM", {}, "generate"),
        ("chat", "InternVLChatModel", {}, "generate"),
        ("vectors", "Qwen3ForCausalLM", {"files": {"modules.json": []}}, "embed"),
        ("vectors", "BertModel", {}, "embed"),
        ("cloze", "BertForMaskedLM", {}, "embed"),
        ("pairs", "BertForSequenceClassification", {"id2label": {"0": "LABEL_0"}}, "rerank"),
        ("moods", "BertForSequenceClassification", {"id2label": {"0": "sad", "1": "glad"}}, "classify"),
        ("Skywork-Reward", "LlamaForSequenceClassification", {"id2label": {"0": "LABEL_0"}}, "classify"),
        ("names", "BertForTokenClassification", {}, "classify"),
        ("Qwen3-Reranker-4B", "Qwen3ForCausalLM", {"files": {"modules.json": []}}, "rerank"),
        ("ears", "WhisperForConditionalGeneration", {}, "transcribe"),
        ("ears", "Qwen3ASRForConditionalGeneration", {}, "transcribe"),
    ],
)
def test_the_guess(cli, write, name, architecture, more, task):
    assert cli("plan", write(name, architectures=[architecture], **more), *VLLM).json["task"] == task


def test_the_option_and_the_engines_own_flag_outrank_the_guess(cli, write):
    chat, vectors = write("chat", **QWEN), write("vectors", {"modules.json": []}, **QWEN)
    embeds = cli("plan", chat, *VLLM, "--task", "embed")
    assert (embeds.json["task"], embeds.flags["--runner"]) == ("embed", "pooling")
    assert "--tool-call-parser" not in embeds.flags
    assert cli("plan", chat, *VLLM, "--", "--runner", "pooling").json["task"] == "embed"
    assert cli("plan", vectors, *VLLM, "--task", "generate").flags["--runner"] == "generate"
    wrong = cli("plan", chat, *VLLM, "--task", "paint")
    assert (wrong.code, "transcribe" in wrong.advice) == (2, True)


def test_sglang_is_told_that_a_decoder_embeds(cli, write):
    assert "--is-embedding" in cli("plan", write(files={"modules.json": []}, **QWEN), *SGLANG).flags


def test_qwens_reranker_gets_its_head_and_its_prompt(cli, write):
    folder = write("Qwen3-Reranker-0.6B", **QWEN)
    flags = cli("plan", folder, *VLLM).flags
    assert json.loads(flags["--hf-overrides"])["classifier_from_token"] == ["no", "yes"]
    messages = [{"role": "query", "content": "why?"}, {"role": "document", "content": "because"}]
    prompt = SandboxedEnvironment().from_string(flags["--chat-template"]).render(messages=messages)
    assert prompt.endswith(
        "\n<Query>: why?\n<Document>: because<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    assert "no-rerank-prompt" in cli("plan", folder, *SGLANG).codes
    given = cli("plan", folder, *SGLANG, "--", "--chat-template", "prompt.jinja")
    assert (given.code, "--is-embedding" in given.flags) == (0, False)


@pytest.mark.parametrize("target", ["shell", "llama-swap", "systemd", "compose"])
def test_every_target_carries_the_rerankers_prompt(cli, write, target):
    result = cli("emit", target, write("Qwen3-Reranker-0.6B", **QWEN), *VLLM[:-1])
    assert (result.code, "<Document>" in result.out) == (0, True)


def test_qwens_reranker_of_pictures_gets_its_prompt_or_is_refused(cli, write):
    folder = write("Qwen3-VL-Reranker-2B", architectures=["Qwen3VLForConditionalGeneration"], model_type="qwen3_vl")
    messages = [{"role": "query", "content": "why?"}, {"role": "document", "content": "because"}]
    template = SandboxedEnvironment().from_string(cli("plan", folder, *VLLM).flags["--chat-template"])
    assert template.render(messages=messages).endswith(
        "the query.<Query>:why?\n<Document>:because<|im_end|>\n<|im_start|>assistant\n"
    )
    refused = cli("plan", folder, *SGLANG)
    assert (refused.code, refused.codes) == (3, ["no-rerank-prompt"])


@pytest.mark.parametrize(("version", "code"), [("0.5.23", 3), ("1.0.1", 0)])
def test_a_rerankers_own_template_needs_an_sglang_that_sends_its_roles(cli, tmp_path, version, code):
    template = 'The answer can only be "yes" or "no". {{ messages | selectattr("role", "eq", "document") | list }}'
    folder = checkpoints.write(tmp_path / "Qwen3-Reranker-0.6B", template=template, **QWEN)
    assert cli("plan", folder, *SGLANG, "--engine-version", version).code == code


@pytest.mark.parametrize(
    ("files", "overrides", "is_refused"),
    [
        ({}, {}, True),
        ({}, {"max_position_embeddings": 1024}, True),
        ({}, {"architectures": ["LlamaForSequenceClassification"], "classifier_from_token": ["Yes"]}, False),
        ({"1_Pooling/config.json": {"pooling_mode": "lasttoken"}}, {}, False),
    ],
)
def test_a_reranker_with_no_known_head_is_refused(cli, write, files, overrides, is_refused):
    result = cli("plan", write("other-reranker", files), *VLLM, "--", "--hf-overrides", json.dumps(overrides))
    assert (result.code, result.codes) == ((3, ["no-score-head"]) if is_refused else (0, []))


@pytest.mark.parametrize("hardware", ["dgx-spark", "h100"])
def test_an_encoder_gets_no_pool(cli, write, hardware):
    result = cli("plan", write(architectures=["BertModel"], **BERT), *VLLM, "--hardware", hardware)
    memory = result.json["memory"]
    assert (result.json["verdict"], memory["kv_bytes"], memory["request_bytes"]) == ("fits", 0, 0)
    assert float(result.flags["--gpu-memory-utilization"]) <= 0.03


def test_an_encoder_on_sglang_gets_one_batch(cli, write):
    assert cli("plan", write(architectures=["BertModel"], **BERT), *SGLANG).flags["--max-total-tokens"] == "8192"


def test_an_encoder_on_sglang_reuses_no_prefix(cli, write):
    assert "--disable-radix-cache" in cli("plan", write(architectures=["BertModel"], **BERT), *SGLANG).flags


@pytest.mark.parametrize(
    ("config", "pooling", "is_wrong"),
    [
        (
            BERT | {"architectures": ["BertModel"]},
            {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True},
            True,
        ),
        (BERT | {"architectures": ["BertModel"]}, {"pooling_mode_cls_token": True, "include_prompt": True}, False),
        (BERT | {"architectures": ["ModernBertModel"]}, {"pooling_mode": "cls"}, True),
        (BERT | {"architectures": ["Gemma3TextModel"]}, {"pooling_mode": "mean"}, False),
        ({}, {"pooling_mode": "mean"}, True),
        (QWEN, {"pooling_mode": "mean"}, True),
        (QWEN, {"pooling_mode_lasttoken": True}, False),
    ],
)
def test_sglang_is_refused_where_it_would_pool_another_way(cli, write, config, pooling, is_wrong):
    folder = write(files={"modules.json": [], "1_Pooling/config.json": pooling}, **config)
    result = cli("plan", folder, *SGLANG)
    assert (result.code, "wrong-pooling" in result.codes) == (3 if is_wrong else 0, is_wrong)
    assert cli("plan", folder, *VLLM).code == 0


@pytest.mark.parametrize(
    "pooling", [{"pooling_mode": "max"}, {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True}]
)
def test_a_pooling_that_no_engine_has_is_refused(cli, write, pooling):
    folder = write(files={"modules.json": [], "1_Pooling/config.json": pooling}, **QWEN)
    assert [cli("plan", folder, *engine).codes for engine in (VLLM, SGLANG)] == [["wrong-pooling"]] * 2


@pytest.mark.parametrize(
    ("module", "pooling", "refused"),
    [
        ("models.Pooling", "lasttoken", []),
        ("models.Dense", "lasttoken", ["1.0.1"]),
        ("base.modules.dense.Dense", "lasttoken", ["0.25.1", "1.0.1"]),
        ("sentence_transformer.modules.pooling.Pooling", "mean", ["0.25.1", "1.0.1"]),
    ],
)
def test_a_release_that_would_pass_over_a_module_is_refused(cli, write, module, pooling, refused):
    modules = [{"type": f"sentence_transformers.{module}"}]
    folder = write(files={"modules.json": modules, "1_Pooling/config.json": {"pooling_mode": pooling}}, **QWEN)
    engines = {"0.25.1": VLLM, "0.32.0": VLLM, "1.0.1": SGLANG}
    codes = {
        version: cli("plan", folder, *words, "--engine-version", version).codes for version, words in engines.items()
    }
    assert [version for version in codes if "wrong-pooling" in codes[version]] == refused


def test_an_encoder_must_still_fit_and_can_share(cli, write, model):
    folder = write(architectures=["BertModel"], **BERT)
    assert cli("plan", folder, *VLLM, "--memory", "1GiB").json["verdict"] == "no"
    assert cli("plan", "--together", folder, model("dense-8b"), *VLLM).json["verdict"] == "fits"


def test_roberta_is_held_to_its_tokenizers_length(cli, write):
    files = {"tokenizer_config.json": {"model_max_length": 512}}
    folder = write(files=files, architectures=["RobertaModel"], model_type="roberta", max_position_embeddings=514)
    assert cli("plan", folder, *VLLM).json["context"] == 512


def test_whispers_audio_counts_towards_a_request(cli, write):
    memory = cli("plan", write(**WHISPER), *VLLM).json["memory"]
    token_bytes = 2 * 2 * 32 * 2  # layers, KV heads, K and V of a head, and bytes
    assert memory["request_bytes"] == pytest.approx((448 + 1500) * token_bytes, rel=0.05)


def test_missing_audio_libraries_are_named_before_a_start(cli, write, child_engine, children):
    words = (write(**WHISPER), "--engine-path", child_engine, "--json")
    assert f"uv pip install --python {child_engine}/bin/python av scipy" in cli("plan", *words).advice
    refused = cli("up", *words)
    assert (refused.code, refused.codes, children()) == (1, ["no-audio"], [])


def test_sampling_defaults_are_not_claimed_on_sglang(cli, write):
    folder = write(model_type="laguna")
    assert "--override-generation-config" in cli("plan", folder, *VLLM).flags
    planned = cli("plan", folder, *SGLANG)
    assert "sampling" not in [decision["setting"] for decision in planned.json["decisions"]]
    assert "sampling-ignored" in cli("plan", folder, *SGLANG, "--", "--preferred-sampling-params", "{}").codes
