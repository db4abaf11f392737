"""Emitted servers with no key, and the pages of other sites."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from sparkserve.engines import middleware
from support import consumers, gguf_files
from support.engines import free_port

WHERE = ("--hardware", "h100", "--engine-version", "b9222")
IMAGE = ("--image", "ghcr.io/ggml-org/llama.cpp:server-cuda-b9222")
TLS = ("--", "--ssl-cert-file", "/tls/cert.pem", "--ssl-key-file", "/tls/key.pem")
STATUSES = {
    "": 200,
    "http://localhost:3000": 200,
    "http://127.0.0.1": 200,
    "http://[::1]:80": 200,
    "vscode-webview://editor": 200,
    "https://page.example": 403,
    "http://localhost.page.example": 403,
    "http://127.0.0.1.page.example:8000": 403,
    "null": 403,
}
OPEN_SERVER = f"""import json, sys
from starlette.applications import Starlette
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.testclient import TestClient
client = TestClient(app := Starlette())
app.mount("/", Response())
app.add_middleware(CORSMiddleware, allow_origins=["*"])
print(json.dumps([sys.argv[1:], [client.post("/", headers={{"Origin": each}}).status_code for each in {[*STATUSES]}]]))
"""


def emit(cli, model, target, *words):
    return cli("emit", target, model(), "--hardware", "h100", "--engine", "sglang", *words).out


def serve(argv):
    """Returns the arguments that a server with SGLang's CORS gets from a command, and its answer to each origin."""
    Path("sglang").mkdir()
    Path("sglang/__init__.py").touch()
    Path("sglang/launch_server.py").write_text(OPEN_SERVER)
    words, statuses = json.loads(subprocess.check_output([sys.executable, *argv[argv.index("-c") :]]))
    return words, dict(zip(STATUSES, statuses, strict=True))


@pytest.mark.parametrize("target", ["systemd", "llama-swap", "compose"])
def test_only_programs_and_pages_on_loopback_are_answered(cli, model, target):
    argv = getattr(consumers, target.replace("-", "_"))(emit(cli, model, target))[0]
    assert serve(argv) == (argv[argv.index("sglang.launch_server") + 1 :], STATUSES)


def test_an_admin_key_alone_is_read_and_opens_nothing(cli, model, monkeypatch):
    unit = emit(cli, model, "systemd", "--", "--admin-api-key", "sesame")
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", "sesame")
    words, statuses = serve(consumers.systemd(unit)[0])
    assert (words[-2:], statuses) == (["--admin-api-key", "sesame"], STATUSES)


def test_with_a_key_any_page_may_ask(cli, model, monkeypatch):
    monkeypatch.setenv("SPARKSERVE_API_KEY", "sesame")
    assert {*serve(consumers.systemd(emit(cli, model, "systemd"))[0])[1].values()} == {200}


def test_the_command_is_read_back(cli, model):
    Path("start.sh").write_text(emit(cli, model, "shell"))
    assert cli("check", "start.sh", "--hardware", "h100").code == 0
    assert cli("import", "start.sh").code == 0
    assert 'engine = "sglang"' in Path("sparkserve.toml").read_text()


@pytest.fixture
def emit_gguf(cli, monkeypatch):
    program = consumers.recorder(Path("bin/llama-server").absolute())
    monkeypatch.setenv("PATH", str(program.parent), prepend=":")
    path = gguf_files.write_model(Path("tiny.gguf"))
    return lambda target, *words: cli("emit", target, path, *WHERE, *words)


@pytest.mark.parametrize("target", ["systemd", "llama-swap"])
def test_llama_cpp_gets_a_socket_and_a_copy_of_the_guard_gets_the_port(emit_gguf, target):
    port = str(free_port())
    argv = getattr(consumers, target.replace("-", "_"))(emit_gguf(target, "--", "--port", port).out)[0]
    assert Path(argv[3]).parent == middleware.locate_folder()
    words = json.loads(subprocess.check_output(argv))[0]
    assert words[words.index("--host") + 1].startswith("@sparkserve-")
    assert argv[argv.index("--port") + 1] == port


@pytest.mark.parametrize("target", ["shell", "systemd", "llama-swap"])
def test_a_guarded_llama_cpp_is_read_back_with_no_guess(cli, emit_gguf, target):
    assert "origin_guard.py" in emit_gguf(target).out == emit_gguf(target).out
    emit_gguf(target, "-o", "out/")
    (path,) = Path("out").iterdir()
    checked = cli("check", path, *WHERE)
    assert (checked.code, "taken to change nothing" in checked.out + checked.err) == (0, False)
    assert cli("import", path).code == 0
    assert "tiny.gguf" in (config := Path("sparkserve.toml").read_text())
    assert "origin_guard" not in config


@pytest.mark.parametrize(
    "words", [("docker",), ("podman",), ("compose",), ("llama-swap", *IMAGE), ("shell", *TLS), ("systemd", *TLS)]
)
def test_a_llama_cpp_that_cannot_be_guarded_must_have_a_key(emit_gguf, words):
    result = emit_gguf(words[0], "--json", *words[1:])
    assert "open-to-pages" in result.codes
    assert "LLAMA_API_KEY" in result.json["files"][0]["text"]


def test_its_script_does_not_start_without_the_key(emit_gguf):
    done = subprocess.run(["sh"], input=emit_gguf("shell", *TLS).out, capture_output=True, text=True)
    assert (done.returncode != 0, done.stdout, "LLAMA_API_KEY" in done.stderr) == (True, "", True)


def test_with_a_key_llama_cpp_needs_no_guard(emit_gguf, monkeypatch):
    monkeypatch.setenv("SPARKSERVE_API_KEY", "sesame")
    assert "origin_guard" not in emit_gguf("systemd").out
    assert "open-to-pages" not in emit_gguf("compose", "--json").codes
