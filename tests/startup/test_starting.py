"""The guard, the output check, recovery and exposure, through `up` and a real child process."""

import json
import signal
import stat
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from sparkserve import disk
from sparkserve.core.units import GIB
from sparkserve.runtime import launch
from sparkserve.runtime.keeper import memory_guard
from support import checkpoints, engines
from support.engines import free_port, is_alive, wait_for

SOUP = "ureau Ranchoaterra bilingual getX stoolPIPE ravel hemisph"
TOO_LONG = "ValueError: max_model_len (2048) is greater than the derived max_model_len (n_positions=1024 or None)."


@pytest.fixture
def up(cli, model, child_engine):
    def run(*words, name="tiny", engine=child_engine):
        return cli("up", model(name), "-d", "--json", "--port", free_port(), "--engine-path", engine, *words)

    return run


@pytest.fixture
def crash(monkeypatch, tmp_path):
    def set_up(text, cure):
        (tmp_path / "crash").write_text(text)
        monkeypatch.setenv("CHILD_CRASH", str(tmp_path / "crash"))
        monkeypatch.setenv("CHILD_CURE", cure)

    return set_up


@pytest.fixture
def on_gpu(tmp_path):
    engine = engines.environment(tmp_path / "gpu-vllm", version="0.32.0", packages=["flashinfer_python-0.6.1"])
    return {"engine": engine, "name": "hybrid"}


def change_launch(monkeypatch, **changes):
    prepare = launch.prepare_launch
    monkeypatch.setattr(launch, "prepare_launch", lambda *arguments: replace(prepare(*arguments), **changes))


def test_the_guard_kills_and_says_what_to_change(up, cli, monkeypatch):
    monkeypatch.setattr(
        memory_guard, "measure_memory", lambda: (2**60, 0)
    )  # only the keeper sees that the floor is crossed
    result = up("--min-free", "900TiB", "--memory", "3GiB")
    assert (result.code, result.codes) == (1, ["memory-guard"])
    assert "the floor is 921,600.0 GiB" in result.advice
    assert "--context" in result.advice
    assert "The plan leaves the host" in result.err
    assert cli("diagnose", "--json").codes == cli("ps", "--json").codes == ["memory-guard"]


def test_a_floor_that_is_already_crossed_starts_nothing(up, children):
    result = up("--min-free", "900TiB")
    assert (result.code, result.codes, children()) == (1, ["memory-guard"], [])


def test_the_guard_is_on_by_default_only_for_unified_memory(up, on_gpu):
    assert up("--hardware", "dgx-spark", "--name", "a", **on_gpu).json["min_free_bytes"] == 3 * GIB
    assert up("--hardware", "h100", "--name", "b", **on_gpu).json["min_free_bytes"] is None


@pytest.mark.parametrize("ending", ["down", "engine killed", "keeper killed"])
def test_the_stop_command_runs_however_it_ends(up, cli, monkeypatch, tmp_path, ending):
    marker = tmp_path / "it's $stopped"
    change_launch(monkeypatch, stop_command=("touch", str(marker)))
    engine = psutil.Process(up().json["pid"])
    assert not marker.exists()
    if ending == "down":
        cli("down")
    else:
        (engine if ending == "engine killed" else engine.parent()).send_signal(signal.SIGKILL)
    wait_for(lambda: marker.exists() and not is_alive(engine.pid))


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


def test_a_recovery_is_announced_and_remembered(up, cli, crash, children, model, child_engine):
    crash(TOO_LONG, "--max-model-len 1024")
    result = up()
    assert (result.code, result.json["context"], len(children())) == (0, 1024, 2)
    assert "Retry 1 of 2, with context 1024 (was 2048)" in result.err

    def context(*words):
        return cli("plan", model(), "--json", "--engine-path", child_engine, *words).json["context"]

    assert context() == 1024
    assert context("--context", "2000") == 2000
    assert context("--hardware", "cpu") == 2048
    assert context("--engine-version", "0.35.0") == 2048


@pytest.mark.parametrize("words", [("--context", "2048"), ("--", "--max-model-len", "2048")])
def test_a_setting_of_the_user_is_never_recovered(up, crash, children, words):
    crash(TOO_LONG, "--max-model-len 1024")
    result = up(*words)
    assert (result.code, result.codes, len(children())) == (1, ["engine-died"], 1)
    assert "Set --max-model-len to 1024" in result.advice


def test_it_retries_twice_at_most_and_keeps_nothing_that_failed(up, crash, children, on_gpu):
    crash("torch.OutOfMemoryError: CUDA out of memory.", "never")
    assert up("--hardware", "h100", "--draft", "off", **on_gpu).code == 1
    fractions = [float(c["argv"][c["argv"].index("--gpu-memory-utilization") + 1]) for c in children()]
    assert fractions[0] > fractions[1] > fractions[2] == fractions[-1]
    assert not (disk.locate_state_folder() / "lessons").exists()


def test_a_recovery_that_costs_speed_says_so(up, monkeypatch, on_gpu):
    monkeypatch.setenv("CHILD_TEXT", SOUP)
    monkeypatch.setenv("CHILD_CURE", "--enforce-eager")
    result = up("--hardware", "h100", **on_gpu | {"name": "dense-8b"})
    assert {"retry", "slower"} <= set(result.codes)
    assert "THIS COSTS SPEED" in result.err


def test_a_variable_is_recovered_only_if_the_user_left_it_alone(up, cli, crash, children, monkeypatch):
    crash("c++: fatal error: Killed signal terminated program cc1plus", "MAX_JOBS=1")
    assert up().json["env"]["MAX_JOBS"] == "1"
    cli("down")
    monkeypatch.setenv("MAX_JOBS", "8")
    assert up().code == 1
    assert [child["env"].get("MAX_JOBS") for child in children()] == [None, "1", "8"]


def test_tritons_cache_stays_in_one_place(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("TRITON_HOME", "TRITON_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    given = ({}, {"TRITON_HOME": "/fast"}, {"TRITON_CACHE_DIR": "/mine"})
    found = [launch.build_environment(None, each)["TRITON_CACHE_DIR"] for each in given]
    assert found == [f"{tmp_path}/.triton/cache", "/fast/.triton/cache", "/mine"]


def test_a_fork_that_fails_is_spawned(up, crash, children, tmp_path):
    crash("RuntimeError: Cannot re-initialize CUDA in forked subprocess.", "METHOD=spawn")
    engine = engines.environment(tmp_path / "forking-vllm", version="0.25.1")
    assert up("--hardware", "h100", engine=engine).code == 0
    assert [child["env"]["VLLM_WORKER_MULTIPROC_METHOD"] for child in children()] == ["fork", "spawn"]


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
