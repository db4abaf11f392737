"""A start that compiles kernels for long, against its time limit."""

import json
import sys


def start_compiler(monkeypatch, work):
    """A child of the engine with the name of NVIDIA's compiler."""
    program = f"import time; open('/proc/self/comm', 'w').write('cicc')\n{work}"
    monkeypatch.setenv("CHILD_WORKER", json.dumps([sys.executable, "-S", "-c", program]))


def test_a_start_that_compiles_says_so_and_outlasts_its_limit(up_on_h100, monkeypatch):
    start_compiler(monkeypatch, "while time.process_time() < 30: sum(range(10**6)); time.sleep(0.02)")
    monkeypatch.setenv("CHILD_DELAY", "5")
    result = up_on_h100("--timeout", "4")
    assert result.code == 0, result.err
    assert "compiling kernels, while loading weights" in result.err


def test_a_compiler_that_makes_no_progress_gains_no_time(up_on_h100, monkeypatch):
    start_compiler(monkeypatch, "time.sleep(60)")
    monkeypatch.setenv("CHILD_SAY", "Running FlashInfer autotune with 8 tokens")
    monkeypatch.setenv("CHILD_DELAY", "60")
    result = up_on_h100("--timeout", "2")
    assert result.codes[0] == "timeout"
    assert "it was still compiling kernels" in result.advice
