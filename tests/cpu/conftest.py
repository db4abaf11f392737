import os

import pytest

from support.commands import TEST_MODEL, run
from support.engines import free_port

KEY = "open-sesame"


@pytest.fixture(autouse=True)
def key(isolated, monkeypatch):
    """The server has a key, so each test also shows that its client sends it."""
    monkeypatch.setenv("SPARKSERVE_API_KEY", KEY)
    return KEY


@pytest.fixture(scope="session")
def cpu_environment(tmp_path_factory):
    """The variables of a user whose folders these tests share, so that the test model is downloaded once."""
    home = tmp_path_factory.mktemp("cpu-user")
    env = os.environ | {f"XDG_{kind}_HOME": str(home / kind) for kind in ("CONFIG", "CACHE", "STATE", "DATA")}
    return env | {"SPARKSERVE_API_KEY": KEY}


@pytest.fixture(scope="session")
def cpu_server(real_engines, cpu_environment, tmp_path_factory):
    """What `up --json` said of the one real vLLM that these tests share, with the environment that it runs in."""
    env, home = cpu_environment, tmp_path_factory.mktemp("cpu-server")
    words = ("up", TEST_MODEL, "-d", "--json", "--engine-path", real_engines / "vllm-cpu", "--port", free_port())
    result = run(*words, env=env, cwd=home, seconds=900)
    assert result.code == 0, result.err
    yield result.json | {"environment": env}
    assert run("down", env=env).code == 0
