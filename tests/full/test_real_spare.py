"""A restart from a spare process, through real vLLM on the CPU."""

import httpx
import pytest

from sparkserve.store import servers
from support.commands import TEST_MODEL, run
from support.engines import free_port

pytestmark = pytest.mark.full


def observe():
    """What vLLM logged of its own arguments, and its greedy answer."""
    (server,) = servers.list_running()
    (line,) = (line for line in server.log.read_text().splitlines() if "non-default args" in line)
    body = {"model": server.served_name, "prompt": "The capital of France is", "max_tokens": 12, "temperature": 0}
    answer = httpx.post(f"{server.url}/v1/completions", json=body, timeout=120, trust_env=False).json()
    return line.partition("non-default args")[2], answer["choices"][0]["text"]


def test_a_spare_gives_the_same_engine(real_engines):
    words = ("-d", "--no-verify", "--engine-path", real_engines / "vllm-cpu", "--port", free_port(), "--context", "2K")
    assert run("up", TEST_MODEL, *words, seconds=900).code == 0
    plain = observe()
    restarted = run("restart", seconds=900)
    assert restarted.code == 0, restarted.err
    assert "imported the engine, up to vllm.v1.engine.async_llm" in servers.list_running()[0].log.read_text()
    assert observe() == plain
