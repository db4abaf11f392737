"""The real llama-server under real podman, in an image that is laid out like its makers'."""

import re
import subprocess
import tarfile
from pathlib import Path

import httpx
from test_podman import containers, image, podman, pytestmark  # noqa: F401

from support import real_gguf
from support.commands import run
from support.engines import free_port

IMAGE = "localhost/ggml-org/llama.cpp:server-b9222"


def build_image(prefix):
    server = prefix / "bin/llama-server"
    linked = re.findall(r"(/\S+) \(0x", subprocess.run(["ldd", server], capture_output=True, text=True).stdout)
    with tarfile.open("root.tar", "w") as tar:
        tar.add(server, "app/llama-server")
        tar.add(prefix / "lib", "lib")
        for path in (path for path in linked if not path.startswith(str(prefix))):
            tar.add(Path(path).resolve(), path)
    built = podman("import", '--change=ENTRYPOINT ["/app/llama-server"]', "root.tar", IMAGE)
    assert built.returncode == 0, built.stderr
    Path("root.tar").unlink()


def test_it_answers_from_the_image_and_any_name_finds_the_program(real_engines, monkeypatch):
    build_image((real_engines / "llama-cpp").resolve())
    model = real_gguf.convert_test_model(real_engines, "smol.gguf")
    words = "up", model, "--image", IMAGE, "-d", "--json", "--context", "512", "--port", free_port()
    refused = run(*words)
    assert (refused.code, "open-to-pages" in refused.codes, containers()) == (1, True, [])
    monkeypatch.setenv("SPARKSERVE_API_KEY", "sesame")
    up = run(*words)
    assert up.code == 0, up.err
    question = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "max_tokens": 12}
    url = f"{up.json['url']}/v1/chat/completions"
    with httpx.Client(timeout=120, trust_env=False) as client:
        assert client.post(url, json=question).status_code == 401
        key = {"Authorization": "Bearer sesame"}
        assert "Paris" in client.post(url, json=question | {"temperature": 0}, headers=key).text
    assert run("down").code == 0
    assert not containers()

    podman("tag", IMAGE, "localhost/mine:1")
    assert run("plan", model, "--image", "localhost/mine:1", "--json").json["argv"][0] == "/app/llama-server"
    assert run("plan", model, "--image", "localhost/stand-in:1", "--json").codes == ["no-engine"]
