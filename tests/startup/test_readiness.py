"""What `up` checks and says once a server answers: its output, kernels, draft and key."""

import json
import stat
from pathlib import Path

import pytest

from sparkserve import disk
from support import checkpoints, engines
from support.engines import free_port, is_alive

SOUP = "ureau Ranchoaterra bilingual getX stoolPIPE ravel hemisph"


def test_gibberish_fails_with_the_sample_unless_unverified(up, cli, children, monkeypatch):
    monkeypatch.setenv("CHILD_TEXT", SOUP)
    result = up()
    assert (result.code, result.codes) == (1, ["gibberish"])
    assert SOUP in result.advice
    assert "damaged weights" in result.advice
    assert not is_alive(children()[0]["pid"])
    assert cli("diagnose", "--json").codes == ["gibberish"]
    assert up("--no-verify", "--name", "a").json["output_check"]["verdict"] == "skipped"
    assert up("--name", "b", "--", "--load-format", "dummy").json["output_check"]["verdict"] == "skipped"


def test_a_cure_for_gibberish_that_costs_speed_says_so(up, monkeypatch, on_gpu):
    monkeypatch.setenv("CHILD_TEXT", SOUP)
    monkeypatch.setenv("CHILD_CURE", "--enforce-eager")
    result = up("--hardware", "h100", **on_gpu | {"name": "dense-8b"})
    assert {"retry", "slower"} <= set(result.codes)
    assert "THIS COSTS SPEED" in result.err


def test_a_fallback_and_a_dead_draft_are_reported(up, monkeypatch, on_gpu):
    monkeypatch.setenv("CHILD_SAY", "INFO Using 'MARLIN' NvFp4 MoE backend")
    counters = {"drafts": 100, "accepted_tokens": 2}
    metrics = "".join(f'vllm:spec_decode_num_{name}_total{{engine="0"}} {n}.0\n' for name, n in counters.items())
    monkeypatch.setenv("CHILD_METRICS", metrics)
    result = up("--hardware", "b200", "--draft", "mtp", **on_gpu)
    assert {"kernel-fallback", "dead-draft", "kv-differs"} <= set(result.codes)
    assert result.json["observed"]["draft_acceptance"] == 1.02
    assert "kernel-fallback" not in up("--hardware", "h100", "--name", "weight-only", **on_gpu).codes


def test_each_precision_and_the_draft_have_their_own_kernels(up, monkeypatch, on_gpu):
    """As an H100 logged them for a mix of FP8 and NVFP4, with MTP."""
    said = (
        "INFO Selected CutlassFP8ScaledMMLinearKernel for ModelOptFp8LinearMethod",
        "INFO Using 'MARLIN' NvFp4 MoE backend",
        "INFO Using TRITON Unquantized MoE backend",
    )
    monkeypatch.setenv("CHILD_SAY", "\n".join(said))
    result = up("--hardware", "h100", "--", "--linear-backend", "marlin", "--load-format", "dummy", **on_gpu)
    assert "kernel-fallback" not in result.codes
    assert result.json["observed"]["moe_backend"] == "MARLIN + TRITON"
    assert "checking its answers" not in result.json["phases"]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_key_is_in_no_argv_output_or_log(up, cli, children, monkeypatch, tmp_path, engine):
    key = "sk-o'pen sesame"
    monkeypatch.setenv("SPARKSERVE_API_KEY", key)
    monkeypatch.setenv("CHILD_SAY", f"server_args=ServerArgs(api_key={key!r}) {key}")
    (tmp_path / "own.yaml").write_text("dtype: bfloat16\n")
    folder = engines.environment(tmp_path / engine, engine, {"vllm": "0.32.0", "sglang": "0.5.23"}[engine])
    result = up("--hardware", "h100", "--", "--config", tmp_path / "own.yaml", engine=folder)
    (child,) = children()
    assert "sesame" not in result.out + result.err + json.dumps(child["argv"]) + cli("logs").out
    config = Path(child["argv"][child["argv"].index("--config") + 1])
    if engine == "vllm":
        assert child["env"]["VLLM_API_KEY"] == key
    else:
        assert config.read_text() == f"api-key: {key}\ndtype: bfloat16\n"
    kept = [path for path in disk.locate_state_folder().rglob("*") if path.suffix in (".json", ".log", ".yaml")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in kept} == {0o600}
    cli("down")
    assert config.exists() == (engine == "vllm")


def test_an_embedding_model_is_not_asked_for_text(cli, child_engine, monkeypatch, tmp_path):
    monkeypatch.setenv("CHILD_TEXT", SOUP)
    folder = checkpoints.write(tmp_path / "embedder", architectures=["BertModel"])
    result = cli("up", folder, "-d", "--json", "--port", free_port(), "--engine-path", child_engine)
    assert (result.code, result.json["output_check"]) == (0, {"verdict": "doubtful", "samples": []})
    assert "--task" in result.advice  # this server gave text where vectors were asked for


def test_the_ready_text_names_the_kernels_the_guard_and_the_key(cli, model, child_engine, monkeypatch):
    monkeypatch.setenv("CHILD_SAY", "Using FLASHINFER attention backend\nUsing 'MARLIN' NvFp4 MoE backend")
    monkeypatch.setenv("SPARKSERVE_API_KEY", "sesame")
    text = cli("up", model(), "-d", "--port", free_port(), "--engine-path", child_engine, "--min-free", "1MiB").out
    assert "\n  uses   FLASHINFER (attention), MARLIN (experts)\n  check  passed\n" in text
    assert "\n  tools  the model made no call, which proves nothing\n  guard  " in text
    assert "Bearer $SPARKSERVE_API_KEY" in text
