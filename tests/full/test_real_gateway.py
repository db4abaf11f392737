"""A chat model on demand and a resident embedder on one port, through real vLLM and the makers' own clients."""

import http.client
import os
import signal
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import tomlkit

from sparkserve.core.command import format_url
from support.commands import TEST_MODEL, run
from support.engines import wait_for
from support.gateways import Gateway

pytestmark = pytest.mark.full

NOBODY = 65534
CANNOT_CONNECT, NO_HTTP = 7, "000"  # as curl says them
QUESTION = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "max_tokens": 12}


@pytest.fixture
def open_state_folder(isolated, monkeypatch):
    """Puts the state where any user may look, under a umask that hides nothing, so that only sparkserve closes it."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        monkeypatch.setenv("XDG_STATE_HOME", folder)
        umask = os.umask(0)
        yield Path(folder)
        os.umask(umask)
        run("down", "--all")


def list_listeners(pid):
    """Gives the sockets at which the processes of an engine take connections."""
    family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    found = [each for process in family for each in process.net_connections("all")]
    paths = {each.laddr for each in found if isinstance(each.laddr, str) and each.laddr}
    return paths, {each.laddr for each in found if each.status == psutil.CONN_LISTEN}


def run_curl(*words, user=None):
    identity = {"user": user, "group": user, "extra_groups": []} if user else {}
    command = ["curl", "-qsg", "--noproxy", "*", "-m", "3", "-o", os.devnull, "-w", "%{http_code}", *words]
    return subprocess.run(command, capture_output=True, text=True, cwd="/", **identity)


def check_that_nobody_reaches(engine, gateway):
    """Every route is on the socket. The engine's other sockets are its queues, and its ports are PyTorch's."""
    api = engine["url"].removeprefix("http+unix://")
    paths, ports = list_listeners(engine["pid"])
    assert api in paths
    assert run_curl("--unix-socket", api, "http://localhost/health").stdout == "200"
    assert run_curl(f"{gateway.url}/health", user=NOBODY).stdout == "200"
    for path in paths:
        assert run_curl("--unix-socket", path, "http://localhost/health", user=NOBODY).returncode == CANNOT_CONNECT
    with ThreadPoolExecutor(16) as pool:
        answers = pool.map(lambda address: run_curl(f"{format_url(*address)}/health", user=NOBODY).stdout, ports)
    assert set(answers) <= {NO_HTTP}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be a second user")
def test_two_clients_two_models_a_second_user_and_a_kill(real_engines, open_state_folder, monkeypatch):
    import anthropic
    import openai

    models = {
        "chat": {
            "model": TEST_MODEL,
            "context": "1K",
            "aliases": ["gpt-4"],
            "args": ["--override-generation-config", '{"temperature": 0}'],
        },
        "embed": {"model": "sentence-transformers/all-MiniLM-L6-v2", "resident": True},
    }
    Path("sparkserve.toml").write_text(
        tomlkit.dumps({"defaults": {"engine_path": str(real_engines / "vllm-cpu")}, "models": models})
    )
    monkeypatch.setenv("SPARKSERVE_API_KEY", "sesame")
    gateway = Gateway.start()
    gateway.http.headers["Authorization"] = "Bearer sesame"
    wait_for(lambda: gateway.read_states()["embed"] in ("ready", "failed"), 900)
    assert gateway.read_states() == {"chat": "stopped", "embed": "ready"}

    ours = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="sesame", max_retries=0, timeout=900)
    theirs = anthropic.Anthropic(base_url=gateway.url, api_key="sesame", max_retries=0, timeout=900)
    assert (
        [each.id for each in ours.models.list()]
        == [each.id for each in theirs.models.list()]
        == ["chat", "gpt-4", "embed"]
    )
    assert len(ours.embeddings.create(model="embed", input="Paris").data[0].embedding) == 384
    assert "Paris" in ours.chat.completions.create(model="gpt-4", **QUESTION).choices[0].message.content
    pieces = [
        each.choices[0].delta.content or ""
        for each in ours.chat.completions.create(model="chat", stream=True, **QUESTION)
    ]
    assert len(pieces) > 3 and "Paris" in "".join(pieces)
    assert "Paris" in ours.responses.create(model="chat", input=QUESTION["messages"], max_output_tokens=16).output_text
    assert "Paris" in theirs.messages.create(model="chat", **QUESTION).content[0].text
    with theirs.messages.stream(model="chat", **QUESTION) as stream:
        assert "Paris" in "".join(stream.text_stream)
    with pytest.raises(anthropic.NotFoundError, match="Did you mean chat"):
        theirs.messages.create(model="chta", **QUESTION)

    for path in ("/sleep", "/collective_rpc", "/invocations", "/v1/../invocations"):
        connection = http.client.HTTPConnection(gateway.url.removeprefix("http://"))
        connection.request("POST", path, '{"model": "chat", "prompt": "a"}', {"Authorization": "Bearer sesame"})
        assert b"no-such-route" in connection.getresponse().read()

    (engine,) = [each for each in run("ps", "--json").json["servers"] if each["name"] == "chat"]
    assert engine["in_flight"] == 0
    assert engine["measured_bytes"] > 500e6
    check_that_nobody_reaches(engine, gateway)
    sizes = "--streams", 1, "--repeats", 1, "--prompt-tokens", 16, "--output-tokens", 4
    assert run("bench", "--url", engine["url"], *sizes).code == 0

    os.kill(engine["pid"], signal.SIGKILL)
    assert "Paris" in ours.chat.completions.create(model="chat", **QUESTION).choices[0].message.content
    assert gateway.read_states() == {"chat": "ready", "embed": "ready"}
    assert "capital of France" not in run("logs", "gateway").out + run("logs", "chat").out
