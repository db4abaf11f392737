"""Trying a failed start again with a mechanical fix, and remembering it."""

import pytest

from sparkserve import disk
from support import engines

TOO_LONG = "ValueError: max_model_len (2048) is greater than the derived max_model_len (n_positions=1024 or None)."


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


def test_a_variable_is_recovered_only_if_the_user_left_it_alone(up, cli, crash, children, monkeypatch):
    crash("c++: fatal error: Killed signal terminated program cc1plus", "MAX_JOBS=1")
    assert up().json["env"]["MAX_JOBS"] == "1"
    cli("down")
    monkeypatch.setenv("MAX_JOBS", "8")
    assert up().code == 1
    assert [child["env"].get("MAX_JOBS") for child in children()] == [None, "1", "8"]


def test_a_fork_that_fails_is_spawned(up, crash, children, tmp_path):
    crash("RuntimeError: Cannot re-initialize CUDA in forked subprocess.", "METHOD=spawn")
    engine = engines.environment(tmp_path / "forking-vllm", version="0.25.1")
    assert up("--hardware", "h100", engine=engine).code == 0
    assert [child["env"]["VLLM_WORKER_MULTIPROC_METHOD"] for child in children()] == ["fork", "spawn"]
