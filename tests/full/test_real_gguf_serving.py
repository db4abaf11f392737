"""The real llama-server behind the gateway, and from an emitted script."""

import contextlib
import math
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

from support import consumers, real_gguf
from support.commands import run
from support.engines import free_port, wait_for

pytestmark = pytest.mark.full

CONFIG = """version = 1
[models.chat]
model = "smol.gguf"
context = 512
args = ["--threads", "1"]
[models.embed]
model = "embed.gguf"
[models.rank]
model = "rank.gguf"
[presets.brief]
model = "chat"
set = { max_tokens = 3 }
"""
QUESTION = "What is the capital of France?"
MESSAGES = [{"role": "user", "content": QUESTION}]
TEXTS = ["Cats sleep for most of the day.", "Paris is the capital of France."]
KEY = {"Authorization": "Bearer sesame"}


@pytest.fixture(autouse=True)
def llama_server(isolated, real_engines, monkeypatch):
    monkeypatch.setenv("PATH", str(real_engines / "llama-cpp/bin"), prepend=":")
    real_gguf.convert_test_model(real_engines, "smol.gguf")
    monkeypatch.setenv("SPARKSERVE_API_KEY", "sesame")
    yield
    run("down")


def test_the_gateway_serves_each_task_on_a_socket_and_counts_its_tokens(real_engines, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("s")))  # short enough for a socket's path
    real_gguf.convert_bert(real_engines, "sentence-transformers/all-MiniLM-L6-v2", "embed.gguf")
    real_gguf.convert_bert(real_engines, "cross-encoder/ms-marco-MiniLM-L6-v2", "rank.gguf")
    Path("sparkserve.toml").write_text(CONFIG)
    port = free_port()
    assert run("serve", "-d", "--port", port).code == 0
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=KEY, timeout=120, trust_env=False) as client:

        def ask(route, model, **body):
            return client.post(route, json={"model": model, **body})

        assert ask("/v1/chat/completions", "brief", messages=MESSAGES, stream=True).text.endswith("[DONE]\n\n")
        assert "message_stop" in ask("/v1/messages", "brief", messages=MESSAGES, stream=True).text
        assert "response.completed" in ask("/v1/responses", "brief", input=QUESTION, stream=True).text
        question, *texts = (
            e["embedding"] for e in ask("/v1/embeddings", "embed", input=[QUESTION, *TEXTS]).json()["data"]
        )
        assert math.dist(question, texts[1]) < 0.7 < 1.2 < math.dist(question, texts[0])
        assert ask("/v1/rerank", "rank", query=QUESTION, documents=TEXTS).json()["results"][0]["index"] == 1
        assert ask("/v1/score", "rank").json()["error"]["code"] == "wrong-task"
        assert "stores no responses" in ask("/v1/responses", "chat", input="Hi", previous_response_id="r").text
        assert [each["tokens"] for each in client.get("/status").json()["models"]] == [9, 0, 0]

        def stream_in_turn(_):
            return {
                ask("/v1/completions", "chat", prompt="Hi", max_tokens=1, stream=True).status_code for _ in range(10)
            }

        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(stream_in_turn, range(4))) == [{200}] * 4

        model = str(Path("smol.gguf").absolute())
        (engine,) = (
            p
            for p in psutil.process_iter(["name", "cmdline"])
            if p.info["name"] == "llama-server" and model in p.info["cmdline"]
        )
        assert engine.net_connections("unix")
        assert not engine.net_connections("inet")
        assert run("restart", "chat").code == 0
        assert not engine.is_running()
        assert ask("/v1/chat/completions", "brief", messages=MESSAGES).json()["usage"]["completion_tokens"] == 3


@contextlib.contextmanager
def run_emitted(*words):
    """Yields the address of an emitted script's server, and its process."""
    port = free_port()
    assert run("emit", "shell", "smol.gguf", "--port", port, "-o", "smol.sh", *words).code == 0
    with subprocess.Popen(["sh", "smol.sh"]) as server:
        try:
            while not consumers.is_healthy(port):
                with pytest.raises(subprocess.TimeoutExpired):
                    server.wait(0.2)
            yield f"http://127.0.0.1:{port}", server
        finally:
            server.terminate()
    wait_for(lambda: not consumers.is_healthy(port))


@contextlib.contextmanager
def run_up(*words):
    yield run("up", "smol.gguf", "-d", "--json", "--port", free_port(), *words).json["url"], None


def test_an_emitted_script_answers_only_with_its_key(monkeypatch):
    monkeypatch.setenv("LLAMA_API_KEY", "sesame")
    with (
        run_emitted("--", "--threads", "1") as (url, server),
        httpx.Client(base_url=f"{url}/v1", timeout=120, trust_env=False) as client,
    ):
        body = {"messages": MESSAGES, "max_tokens": 12, "temperature": 0}
        assert client.post("/chat/completions", json=body).status_code == 401
        assert "Paris" in client.post("/chat/completions", json=body, headers=KEY).text
        assert "sesame" not in psutil.Process(server.pid).cmdline()


@pytest.mark.parametrize("start", [run_up, run_emitted])
def test_without_a_key_no_other_sites_page_is_answered(monkeypatch, start):
    monkeypatch.delenv("SPARKSERVE_API_KEY")
    with (
        start("--context", "4096", "--", "--threads", "1") as (url, _),
        httpx.Client(base_url=url, timeout=120, trust_env=False) as client,
    ):
        body = {"messages": MESSAGES, "max_tokens": 12, "temperature": 0}
        assert "Paris" in client.post("/v1/chat/completions", json=body, headers={"Origin": url}).text
        for method, route in (("POST", "/v1/chat/completions"), ("OPTIONS", "/v1/completions"), ("GET", "/props")):
            reply = client.request(method, route, json=body, headers={"Origin": "https://page.example"})
            assert (reply.status_code, reply.headers.get("access-control-allow-origin")) == (403, None)

        endless = {"prompt": "Hi", "max_tokens": 4000, "ignore_eos": True, "stream": True}
        with client.stream("POST", "/v1/completions", json=endless) as reply:
            pieces = reply.iter_lines()
            next(pieces)
            assert "llamacpp:requests_processing 1" in client.get("/metrics").text
        wait_for(lambda: "llamacpp:requests_processing 0" in client.get("/metrics").text, 20)
