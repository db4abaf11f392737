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


def test_it_answers_from_the_image_and_any_name_finds_the_program(real_engines):
    build_image((real_engines / "llama-cpp").resolve())
    model = real_gguf.convert_test_model(real_engines, "smol.gguf")
    up = run("up", model, "--image", IMAGE, "-d", "--json", "--context", "512", "--port", free_port())
    assert up.code == 0, up.err
    question = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "max_tokens": 12}
    url = f"{up.json['url']}/v1/chat/completions"
    assert "Paris" in httpx.post(url, json=question | {"temperature": 0}, timeout=120, trust_env=False).text
    assert run("down").code == 0
    assert not containers()

    podman("tag", IMAGE, "localhost/mine:1")
    assert run("plan", model, "--image", "localhost/mine:1", "--json").json["argv"][0] == "/app/llama-server"
    assert run("plan", model, "--image", "localhost/stand-in:1", "--json").codes == ["no-engine"]
