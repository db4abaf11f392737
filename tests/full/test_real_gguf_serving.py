"""A planned start of the real llama-server: its context, its key and its closed routes."""

import httpx
import psutil
import pytest

from support import real_gguf
from support.commands import run
from support.engines import free_port

pytestmark = pytest.mark.full


def test_the_server_is_as_planned_and_closed(real_engines, monkeypatch):
    program, port = real_engines / "llama-cpp/bin/llama-server", free_port()
    if not program.exists():
        pytest.skip("needs llama.cpp")
    words = "up", real_gguf.convert_test_model(real_engines, "a.gguf"), "-d", "--json", "--engine-path", program
    monkeypatch.setenv("SPARKSERVE_API_KEY", "sesame,second")
    assert "would split" in run(*words).advice

    monkeypatch.delenv("SPARKSERVE_API_KEY")
    monkeypatch.setenv("LLAMA_API_KEY", "sesame,second")
    monkeypatch.setenv("LLAMA_ARG_ENDPOINT_PROPS", "1")
    longer = "--context", "12K", "--users", "2", "--", "--override-kv", "llama.context_length=int:12288"
    up = run(*words, "--port", port, *longer, seconds=300)
    assert up.code == 0, up.out

    with httpx.Client(base_url=up.json["url"], trust_env=False) as client:
        assert {client.get(route).status_code for route in ("/props", "/metrics", "/slots")} == {401}
        client.headers["Authorization"] = "Bearer second"
        props = client.get("/props").json()
        assert (props["total_slots"], props["default_generation_settings"]["n_ctx"]) == (2, 12288)
        assert client.get("/slots").status_code == client.post("/props", json={}).status_code == 501
    commands = [" ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"])]
    ours = [command for command in commands if f"--port {port}" in command]
    assert ours
    assert not any("sesame" in command for command in ours)
