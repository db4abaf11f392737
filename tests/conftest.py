import functools
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from sparkserve import cli as command_line
from sparkserve.catalog import profiles
from sparkserve.diagnosis import signatures
from sparkserve.engines import registry
from sparkserve.engines.installed import releases
from sparkserve.runtime import supervisor
from sparkserve.store import servers
from support import checkpoints, engines
from support.commands import Result
from support.hub import Hub

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="Rewrite the files of tests/golden.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Only the slow checks may skip. A quick test that does would leave a hole that nobody sees."""
    report = yield
    if report.skipped and not item.get_closest_marker("full"):
        report.outcome, report.longrepr = "failed", f"A quick test must not skip: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def warm_cache(tmp_path_factory):
    """A cache folder with the shipped profiles parsed, which would otherwise take a third of the tests' time."""
    home = tmp_path_factory.mktemp("warm")
    with pytest.MonkeyPatch.context() as patch:
        for kind in ("CONFIG", "CACHE"):
            patch.setenv(f"XDG_{kind}_HOME", str(home / kind.lower()))
        profiles.load_rulebook()
        profiles.load_by_name("chips")
        profiles.load_by_name("hardware")
        signatures.load_signatures()
        for engine in registry.load_engines().values():
            for version in releases.list_versions(engine):
                releases.load_table(engine, version)
    return home / "cache"


@pytest.fixture(autouse=True)
def isolated(request, warm_cache, tmp_path, monkeypatch):
    """Each test has its own user folders and working folder, sees no GPU or engine, and cannot reach the Hub."""
    is_real = any(request.node.get_closest_marker(name) for name in ("cpu_engine", "full"))
    for kind in ("CONFIG", "CACHE", "STATE", "DATA"):
        monkeypatch.setenv(f"XDG_{kind}_HOME", str(tmp_path / "home" / kind.lower()))
    foreign = ("VLLM_", "SGLANG_", "SSH_CONNECTION", "VIRTUAL_ENV", "CONDA_PREFIX", "MAX_JOBS", "COLUMNS")
    for name in [name for name in os.environ if name.startswith(foreign if is_real else (*foreign, "HF_"))]:
        monkeypatch.delenv(name)
    if not is_real:
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setenv("PATH", os.defpath)
        shutil.copytree(warm_cache, tmp_path / "home/cache", copy_function=os.link)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("CHILD_REPORT", str(tmp_path / "children.jsonl"))
    monkeypatch.chdir(tmp_path)
    state = os.environ["XDG_STATE_HOME"]
    yield
    monkeypatch.setenv("XDG_STATE_HOME", state)
    supervisor.stop_servers(servers.list_running())


@pytest.fixture
def cli(capsys):
    """Runs a command in this process."""

    def run(*words):
        code = command_line.run([str(word) for word in words])
        return Result(code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Gives the folder of one of checkpoints.MODELS, which must not be changed."""
    root = tmp_path_factory.mktemp("models")
    return functools.cache(lambda name="tiny": checkpoints.write(root / name, name))


@pytest.fixture(scope="session")
def child_engine(tmp_path_factory):
    """An environment that passes for a CPU build of vLLM."""
    return engines.environment(tmp_path_factory.mktemp("child-vllm"))


@pytest.fixture
def children(tmp_path):
    """Gives what the child servers of this test have reported."""
    return lambda: engines.reports(tmp_path / "children.jsonl")


@pytest.fixture
def hub(monkeypatch):
    with Hub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def real_engines():
    """The folder of real environments that the scripts in .ci build."""
    return Path(os.environ["SPARKSERVE_TEST_ENGINES"])
