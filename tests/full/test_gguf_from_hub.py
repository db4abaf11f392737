"""The real llama.cpp serves a split build from a Hub on loopback, and again offline after its `main` has moved."""

import os
import subprocess
from pathlib import Path

import pytest

from support import gguf_files, real_gguf
from support.commands import run
from support.engines import free_port
from support.hub import Hub

pytestmark = pytest.mark.full

MODEL = "org/smol-GGUF:Q4_K_M"
PARTS = [f"Q4_K_M/smol-Q4_K_M-0000{number}-of-00003.gguf" for number in (1, 2, 3)]


def serve_and_ask(engine, *flags):
    """Return the commit that was served, and its answer."""
    import openai

    up = run("up", MODEL, "--engine-path", engine, "--context", "512", "--port", free_port(), "-d", "--json", *flags)
    assert up.code == 0, up.out + up.err
    client = openai.OpenAI(base_url=f"{up.json['url']}/v1", api_key="none", max_retries=0)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    reply = client.chat.completions.create(model=MODEL, messages=question, max_tokens=12, temperature=0)
    (server,) = run("ps", "--json").json["servers"]
    assert run("down", "--all").code == 0
    return server["commit"], reply.choices[0].message.content


def test_a_split_build_answers_and_does_again_offline_after_main_has_moved(real_engines, monkeypatch):
    tools, upload = real_engines / "llama-cpp/bin", Path("upload")
    if not tools.exists():
        pytest.skip("needs .ci/tools")
    (upload / "Q4_K_M").mkdir(parents=True)
    whole = real_gguf.convert_test_model(real_engines, "smol.gguf")
    subprocess.run([tools / "llama-quantize", whole, "q4.gguf", "Q4_K_M"], check=True)
    split = ["--split-max-tensors", "100", "q4.gguf", upload / "Q4_K_M/smol-Q4_K_M"]
    subprocess.run([tools / "llama-gguf-split", *split], check=True)
    gguf_files.write_model(upload / "smol-UD-Q4_K_M.gguf")  # a near name, which must not be fetched

    with Hub() as hub:
        for name in [name for name in os.environ if name.startswith("HF_")]:
            monkeypatch.delenv(name)
        for name, value in {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(Path("hf").absolute()),
            "NO_PROXY": "127.0.0.1",
        }.items():
            monkeypatch.setenv(name, value)
        first = hub.publish("org/smol-GGUF", upload)
        commit, answer = serve_and_ask(tools / "llama-server")
        assert commit == first and "Paris" in answer
        assert {name for name, _, _ in hub.sent} == set(PARTS)

        gguf_files.write_model(upload / "Q4_K_M/smol-Q4_K_M.gguf", parts=3)
        assert hub.publish("org/smol-GGUF", upload) != first
        assert f"{MODEL} has moved" in run("outdated").out
        hub.requests.clear()
        commit, answer = serve_and_ask(tools / "llama-server", "--offline")
        assert commit == first and "Paris" in answer and hub.requests == []
        hub.shutdown()
