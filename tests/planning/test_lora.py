"""LoRA adapters: their flags, their memory, whether they suit the model, and their pins."""

import json
from pathlib import Path

import pytest

import sparkserve
from sparkserve.core.units import GIB
from support.adapters import write_adapter
from support.engines import free_port

VLLM = ("--hardware", "h100", "--engine", "vllm", "--engine-version", "0.34.0", "--json")
SGLANG = ("--hardware", "h100", "--engine", "sglang", "--engine-version", "1.0.1", "--json")


def test_the_rank_and_the_count_follow_from_the_adapters(cli, model):
    one, other = write_adapter("one"), write_adapter("other", r=8, rank_pattern={"q_proj": 24})
    words = ("plan", model(), "--lora", "a=one", "--lora", f"b={other}")
    on_vllm, on_sglang = cli(*words, *VLLM), cli(*words, *SGLANG)
    assert (on_vllm.codes, on_vllm.flags["--max-lora-rank"], on_vllm.flags["--max-loras"]) == ([], "32", "2")
    assert f"--lora-modules a={one} b={other}" in " ".join(on_vllm.json["argv"])
    assert f"--lora-paths a={one} b={other}" in " ".join(on_sglang.json["argv"])
    assert (on_sglang.flags["--max-loras-per-batch"], "--enable-lora" in on_sglang.flags) == ("3", True)
    assert f"a={one}" in sparkserve.plan(model(), lora={"a": one}, hardware="h100").argv


def test_a_path_with_a_comma_reaches_vllm_as_json(cli, model):
    folder = write_adapter("a, b")
    word = cli("plan", model(), "--lora", f"x={folder}", *VLLM).flags["--lora-modules"]
    assert json.loads(word) == {"name": "x", "path": str(folder)}


def test_slots_that_flags_reserve_are_counted(cli, model):
    flags = ("--enable-lora", "--max-loras", "16", "--max-lora-rank", "256")
    plain, reserved = (cli("plan", model("dense-8b"), *VLLM, "--", *more).json["memory"] for more in ((), flags))
    # A rank takes the rows and columns of q, k, v, o and the MLP's three matrices, in each of 32 layers.
    expected = 16 * 256 * 32 * (2 * 8192 + 2 * 5120 + 3 * 18432) * 2
    assert reserved["weights_bytes"] - plain["weights_bytes"] == expected == 20 * GIB
    assert plain["kv_bytes"] - reserved["kv_bytes"] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("changes", "code", "verdict"),
    [
        ({"hidden": 128}, "adapter-mismatch", "no"),
        ({"layer": 2}, "adapter-mismatch", "no"),
        ({"base_model_name_or_path": "org/tiny-base"}, "adapter-base", "fits"),
        ({"use_dora": True}, "adapter-unsupported", "no"),
        ({"modules_to_save": ["lm_head"]}, "adapter-unsupported", "no"),
        ({"r": 1024}, "adapter-rank", "no"),
    ],
)
def test_an_adapter_that_does_not_suit(cli, model, changes, code, verdict):
    result = cli("plan", model(), "--lora", f"x={write_adapter(**changes)}", *VLLM)
    assert (result.codes, result.json["verdict"]) == ([code], verdict)


@pytest.mark.parametrize(
    "base", ["unsloth/tiny-bnb-4bit", "/hub/models--org--tiny/snapshots/abc/", "org/Tiny-FP8", None]
)
def test_another_build_of_the_base_is_the_base(cli, model, base):
    assert cli("plan", model(), "--lora", f"x={write_adapter(base_model_name_or_path=base)}", *VLLM).codes == []


def test_a_quantized_base_is_checked_by_its_hidden_size(cli, model):
    words = ("plan", model("dense-105b-nvfp4"), *VLLM, "--lora")
    assert "adapter-mismatch" in cli(*words, f"x={write_adapter('small')}").codes
    assert "adapter-mismatch" not in cli(*words, f"x={write_adapter('right', hidden=8192)}").codes


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["./sql"], "is not NAME=FOLDER"),
        (["x=./absent"], "There is no folder ./absent"),
        (["x=."], "has no adapter_config.json"),
        (["x=sql", "--lora", "x=sql"], "Two adapters are called x"),
        (["a:b=sql"], "cannot name an adapter"),
        (["x=odd"], "no usable rank"),
        (["x=prompt"], "only LoRA"),
        (["x=sql", "--", "--lora-modules", "y=sql"], "both with --lora and after --"),
    ],
)
def test_bad_input_names_its_cause(cli, model, words, said):
    write_adapter(), write_adapter("odd", r="8"), write_adapter("prompt", peft_type="PROMPT_TUNING")
    result = cli("plan", model(), *VLLM, "--lora", *words)
    assert result.code == 2
    assert said in result.advice


def test_adapters_in_the_engines_own_flags_are_read_too(cli, model):
    words = ("plan", model(), *VLLM, "--", "--lora-modules")
    typed = json.dumps({"name": "x", "path": str(write_adapter(r=64)), "base_model_name": "mine"})
    flags = cli(*words, typed).flags
    assert (flags["--max-lora-rank"], flags["--lora-modules"], "--enable-lora" in flags) == ("64", typed, True)
    assert cli(*words, typed, "--max-lora-rank", "16").codes == ["adapter-rank"]
    missing = cli(*words, "x=./absent")
    assert (missing.json["verdict"], missing.codes) == ("no", ["no-adapter"])


def test_a_path_in_the_config_starts_from_its_folder(cli, model, tmp_path):
    home = tmp_path / "home/config/sparkserve"
    folder, other = write_adapter(home / "sql"), write_adapter("other")
    (home / "sparkserve.toml").write_text(f'[models.chat]\nmodel = "{model()}"\nlora = {{ sql = "sql" }}\n')
    assert {f"sql={folder}", f"more={other}"} <= {*cli("plan", "chat", "--lora", "more=other", *VLLM).json["argv"]}


def test_containers_mount_it_and_a_guard_passes_it_on(cli, model):
    folder = write_adapter()
    words = (model(), "--lora", "x=sql", *VLLM[:-1])
    assert f"source={folder}," in cli("emit", "docker", *words).out
    assert f"--lora x={folder}" in cli("emit", "shell", *words, "--guard").out


def test_up_asks_each_adapter(cli, model, child_engine, monkeypatch):
    monkeypatch.setenv("CHILD_REQUESTS", "requests.jsonl")
    result = cli(
        "up", model(), "-d", "--lora", f"x={write_adapter()}", "--engine-path", child_engine, "--port", free_port()
    )
    assert (result.code, "lora   x" in result.out, "It failed" in result.err) == (0, True, False)
    assert '"model": "x"' in Path("requests.jsonl").read_text()
