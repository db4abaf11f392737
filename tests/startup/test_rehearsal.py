"""A start on dummy weights while the real ones download. The Hub holds the weights back until the test lets go."""

import threading
from pathlib import Path

import pytest

from sparkserve.checkpoint import cache
from sparkserve.store import servers
from support import commands, engines, repos
from support.engines import free_port, is_alive, wait_for

BAD_FLAG = "vllm: error: unrecognized arguments: --nonsense"
NO_WEIGHTS = "RuntimeError: Cannot find any model weights with `/some/folder`"


@pytest.fixture
def let_go(hub):
    """Publishes a model whose download stalls, and gives the function that lets it go on."""
    repos.publish(hub)
    gate = threading.Event()
    repos.hold_back_weights(hub, gate)
    yield gate.set
    gate.set()


@pytest.fixture
def spawn_up(tmp_path, let_go):
    engine = engines.environment(tmp_path / "gpu-vllm", version="0.32.0", packages=["flashinfer_python-0.6.1"])
    words = "up", repos.REPO, "-d", "--json", "--engine-path", engine, "--hardware", "h100", "--port", free_port()
    return lambda *more: commands.spawn(*words, *more)


def wait_for_end(children):
    wait_for(lambda: children() and not is_alive(children()[0]["pid"]))


def list_settings(child):
    """A child's flags with their values, but for its loader and those of the API server, which compiles nothing."""
    pairs = zip(child["argv"], [*child["argv"][1:], ""], strict=True)
    own = "--load-format", "--served-model-name", "--port", "--uds", "--middleware", "--enable-prompt-tokens-details"
    return {flag: value for flag, value in pairs if flag.startswith("--") and flag not in own}


def list_variables(child):
    return {name: value for name, value in child["env"].items() if name.startswith("VLLM_")}


def test_a_long_download_is_rehearsed_privately_with_the_real_settings(spawn_up, let_go, children):
    up = spawn_up("--", "--max-num-seqs", "7")
    wait_for_end(children)
    stored = {path.parent.name for path in Path("home").rglob("*.json")}
    let_go()
    assert commands.finish(up).code == 0
    dummy, real = children()
    assert "--load-format dummy" in " ".join(dummy["argv"])
    assert "--uds" in dummy["argv"] or dummy["env"].pop("VLLM_API_KEY")  # where the socket's path is too long
    assert "dummy" not in real["argv"]
    assert (dummy["argv"][2], list_settings(dummy)) == (real["argv"][2], list_settings(real))
    assert real["env"]["VLLM_ENABLE_STARTUP_PLAN"] == "1"
    assert list_variables(dummy) == list_variables(real) | {"VLLM_ENABLE_STARTUP_PLAN": "0"}
    assert not stored & {"lessons", "starts", "rates"}


def test_a_shared_failure_ends_the_wait_and_the_download_resumes(spawn_up, let_go, crash, monkeypatch, children):
    crash(BAD_FLAG, cure="no cure")
    failed = commands.finish(spawn_up(), seconds=40)
    assert failed.code != 0
    assert "--nonsense" in failed.advice
    assert all("dummy" in each["argv"] for each in children())
    let_go()
    monkeypatch.delenv("CHILD_CRASH")
    assert commands.finish(spawn_up()).code == 0


def test_a_failure_of_the_dummys_own_is_ignored(spawn_up, let_go, crash, children, cli):
    crash(NO_WEIGHTS, cure="VLLM_ENABLE_STARTUP_PLAN=1")
    up = spawn_up()
    wait_for_end(children)
    wait_for(lambda: not servers.list_rehearsals())
    assert cli("ps", "--json").codes == []
    let_go()
    assert commands.finish(up).code == 0


def test_a_rehearsal_is_no_server_and_gives_way_to_a_real_start(spawn_up, let_go, up, monkeypatch, children):
    monkeypatch.setenv("CHILD_DELAY", "60")
    downloading = spawn_up()
    monkeypatch.delenv("CHILD_DELAY")
    (dummy,) = wait_for(children)
    assert servers.list_running() == []
    assert up().code == 0
    assert not is_alive(dummy["pid"])
    downloading.terminate()
    commands.finish(downloading)


def test_no_dummy_kv_goes_to_a_store_of_the_users(spawn_up, let_go, children):
    up = spawn_up("--", "--kv-transfer-config", '{"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both"}')
    wait_for(lambda: any(cache.locate_root().glob("*/blobs/*.incomplete")))
    threading.Timer(4, let_go).start()
    assert commands.finish(up).code == 0
    assert ["dummy" in each["argv"] for each in children()] == [False]
