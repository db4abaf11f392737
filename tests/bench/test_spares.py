"""`bench` starts each later server from a spare. The engine is a real child process."""

import os

import pytest

from sparkserve.store import servers
from support import entries, tuning
from support.engines import free_port

MARK = "a spare process has imported the engine"


@pytest.fixture
def engine(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    folder = tuning.paced_engine(tmp_path / "paced", "0.34.0")
    commands = next(folder.glob("lib/python*/site-packages")) / "vllm" / "entrypoints" / "cli"
    commands.mkdir(parents=True)
    (commands / "serve.py").touch()
    return folder


def test_bench_makes_the_next_models_spare(cli, model, engine):
    entries.write_entries(engine, model(), **{name: {"hardware": "h100", "port": free_port()} for name in "ab"})
    sizes = ("--streams", 1, "--prompt-tokens", 16, "--output-tokens", 4, "--repeats", 1)
    result = cli("bench", "a", "b", *sizes, "--no-verify")
    assert result.code == 0, result.err
    assert [MARK in servers.locate_log(name).read_text() for name in "ab"] == [False, True]
