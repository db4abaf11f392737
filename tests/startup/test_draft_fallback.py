"""Starting again without a draft that ended the start."""

import pytest

from support.engines import free_port

DRAFT_CRASH = """\
[2026-03-04 10:00:00] Scheduler hit an exception: Traceback (most recent call last):
  File "/v/site-packages/sglang/srt/managers/scheduler.py", line 1, in run_scheduler_process
  File "/v/site-packages/sglang/srt/speculative/eagle_worker.py", line 2, in __init__
AttributeError: 'NextN' object has no attribute 'first'
"""


@pytest.mark.parametrize("crash", [DRAFT_CRASH, "ZeroDivisionError: division by zero", "no last words"])
def test_our_draft_is_dropped_and_the_users_is_not(up_on_h100, cli, children, monkeypatch, tmp_path, crash):
    (tmp_path / "crash").write_text(crash)
    monkeypatch.setenv("CHILD_CRASH", str(tmp_path / "crash"))
    assert up_on_h100("--draft", "mtp").code == 1
    assert len(children()) == 1
    up_on_h100()
    assert ["--speculative-config" in child["argv"] for child in children()[1:]] == [True, False]


def test_a_start_without_the_draft_says_so(up_on_h100, monkeypatch, tmp_path):
    engine = tmp_path / "gpu-vllm/bin/vllm"
    first, rest = engine.read_text().split("\n", 1)
    crash = f"import os, sys\nif '--speculative-config' in sys.argv: print({DRAFT_CRASH!r}); os.kill(os.getpid(), 9)"
    engine.write_text(f"{first}\n{crash}\n{rest}")
    result = up_on_h100()
    assert result.code == 0, result.err
    assert "without the draft that sparkserve chose" in result.advice
    assert {"retry", "slower"} <= set(result.codes)
    refused = up_on_h100("--draft", "mtp", "--name", "own", "--port", free_port())
    assert "failed while starting own" in refused.advice
    assert "--draft off" in refused.advice
