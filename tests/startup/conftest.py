"""Fixtures that run `up -d` against a real child process."""

import pytest

from support import engines
from support.engines import free_port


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


@pytest.fixture
def up_on_h100(up, on_gpu):
    return lambda *words: up("--hardware", "h100", *words, **on_gpu)
