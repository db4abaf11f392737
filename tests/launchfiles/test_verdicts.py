"""What `check` says where a model is missing, a release is not known or a command needs a cluster."""

import json
from pathlib import Path

import pytest

from support import checkpoints


@pytest.fixture
def check(cli):
    def run(text, *words, hardware="h100"):
        Path("start.sh").write_text(text)
        return cli("check", "start.sh", "--json", "--offline", "--hardware", hardware, *words)

    return run


@pytest.mark.parametrize("missing", ["nobody/nothing", "/no/such/folder"])
def test_a_missing_model_does_not_hide_damage(check, missing):
    whole = check(f"vllm serve {missing} \\\n  --port 1\n")
    broken = check(f"vllm serve {missing} --api-key hush-hush-hush\n  --port 1\n")
    assert (broken.code, broken.json["findings"][0]["code"]) == (whole.code, whole.json["findings"][0]["code"])
    assert missing in broken.advice and "Line 1 has no backslash" in broken.advice
    assert "hush" not in broken.advice and "backslash" not in whole.advice


def test_the_damage_of_a_later_server_is_listed_too(check):
    result = check("vllm serve a/first\nvllm serve a/second --enforce-eager true\n")
    assert result.code == 2 and "a/first" in result.advice and "Line 2 gives --enforce-eager" in result.advice


def test_a_missing_draft_is_called_one(check, model):
    draft = '{"model": "a/small", "num_speculative_tokens": 2}'
    assert "draft model" in check(f"vllm serve {model('dense-8b')} --speculative-config '{draft}'").advice


def test_an_unknown_model_names_the_file_that_might_set_it(check):
    assert "reads site.env, which is not here" in check("source site.env\nvllm serve $WEIGHTS\n").advice


def test_rope_scaling_stays_for_an_old_release_and_is_respelled_for_a_new_one(check, model):
    text = f"""vllm serve {model("dense-8b")} --max-model-len 160000 --swap-space 2 --rope-scaling '{{"factor":4}}'"""
    old, new = check(text, "--engine-version", "0.9.0"), check(text, "--engine-version", "0.35.0")
    assert old.code == 0 and "0.9.0 has no flag" not in old.advice
    assert {"--swap-space", "--rope-scaling"} <= set(old.json["argv"])
    assert new.code == 3 and {'{"rope_parameters":{"factor":4}}', "160000"} <= set(new.json["argv"])


@pytest.mark.parametrize(
    "typed", ["""--rope-scaling '{"factor":4}'""", """--hf-overrides '{"rope_parameters":{"factor":4}}'"""]
)
@pytest.mark.parametrize("config", [{"rope_theta": 5e5}, {"rope_parameters": {"rope_theta": 5e5}}])
def test_a_correction_keeps_the_base_of_the_models_rope(check, tmp_path, typed, config):
    folder = checkpoints.write(tmp_path / "m", **config)
    argv = check(f"vllm serve {folder} {typed}").json["argv"]
    assert json.loads(argv[argv.index("--hf-overrides") + 1]) == {"rope_parameters": {"factor": 4, "rope_theta": 5e5}}


@pytest.mark.parametrize(
    ("engine", "config", "typed", "planned"),
    [
        ("vllm", {"rope_theta": 5e5}, {"factor": 4}, {"factor": 4, "rope_theta": 5e5}),
        ("vllm", {"rope_theta": 5e5}, {"factor": 4, "rope_theta": 7}, {"factor": 4, "rope_theta": 7}),
        (
            "vllm",
            {"rope_parameters": {"rope_theta": 7, "partial_rotary_factor": 0.5, "factor": 2}},
            {"factor": 4},
            {"factor": 4, "rope_theta": 7, "partial_rotary_factor": 0.5},
        ),
        (
            "vllm",
            {"rope_parameters": {"full_attention": {"rope_theta": 7}, "sliding_attention": {"rope_theta": 5}}},
            {"full_attention": {"factor": 4}},
            {"full_attention": {"factor": 4, "rope_theta": 7}, "sliding_attention": {"rope_theta": 5}},
        ),
        ("sglang", {"rope_theta": 5e5}, {"factor": 4}, {"factor": 4}),
    ],
)
def test_a_plan_keeps_the_rope_settings_that_an_override_would_lose(cli, tmp_path, engine, config, typed, planned):
    folder = checkpoints.write(tmp_path / "m", **config)
    flag, override = "--hf-overrides" if engine == "vllm" else "--json-model-override-args", {"rope_parameters": typed}
    result = cli("plan", folder, "--hardware", "h100", "--engine", engine, "--json", "--", flag, json.dumps(override))
    assert json.loads(result.flags[flag]) == {"rope_parameters": planned}
    assert "rope-base-lost" not in result.codes


@pytest.mark.parametrize(("backend", "is_carried"), [("FLASHINFER", True), ("LONG_GONE", False)])
def test_a_variable_becomes_a_flag_only_with_a_value_that_it_takes(check, model, backend, is_carried):
    result = check(f"VLLM_ATTENTION_BACKEND={backend} vllm serve {model('dense-8b')}", "--engine-version", "0.35.0")
    assert ("--attention-backend" in result.json["argv"]) == is_carried


@pytest.mark.parametrize(("backend", "code"), [("ray", 0), ("mp", 3)])
def test_only_ray_spreads_a_command_over_sparks(check, model, backend, code):
    flags = f"-tp 2 --gpu-memory-utilization 0.5 --distributed-executor-backend {backend}"
    result = check(f"vllm serve {model('dense-8b')} {flags}", hardware="dgx-spark")
    assert result.code == code and ("Ray cluster of 2" in result.advice) == (backend == "ray")


def test_a_command_of_thousands_of_words_is_refused(check):
    result = check("[Service]\nExecStart=vllm serve a/b" + " --seed 1 stray" * 2000)
    assert (result.codes, "more than 5,000 words" in result.advice) == (["limit"], True)
