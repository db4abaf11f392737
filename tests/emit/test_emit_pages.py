"""Emitted servers with no key, and the pages of other sites."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from support import consumers, gguf_files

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


@pytest.mark.parametrize(
    ("key", "words", "is_open"), [("", (), True), ("", ("--guard",), False), ("sesame", (), False)]
)
def test_a_llama_cpp_that_nothing_guards_is_named(cli, monkeypatch, key, words, is_open):
    monkeypatch.setenv("SPARKSERVE_API_KEY", key)
    result = cli("emit", "systemd", gguf_files.write_model(Path("tiny.gguf")), "--hardware", "h100", "--json", *words)
    assert ("open-to-pages" in result.codes) is is_open
