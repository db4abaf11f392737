"""`up --image` against a stand-in for Docker's client. tests/full/test_podman.py runs real containers."""

import os
import sys
from pathlib import Path

import pytest

from support import consumers
from support.commands import run
from support.engines import CHILD, free_port, reports
from support.gateways import Gateway

IMAGE = "vllm/vllm-openai-cpu:v0.32.0"
DOCKER = f"""#!{sys.executable} -IS
import json, os, sys
verb = sys.argv[1]
with open("calls", "a") as calls:
    print(json.dumps(sys.argv), file=calls)
if verb == "pull":
    sys.exit("pull access denied") if "private" in sys.argv[2] else open("pulled", "w")
if verb == "image":
    print("sha256:1") if os.path.exists("pulled") else sys.exit(1)
if verb == "run":
    words = [word.replace("0.0.0.0", "127.0.0.1") for word in sys.argv[sys.argv.index({IMAGE!r}) + 1 :]]
    os.execv(sys.executable, [sys.executable, {str(CHILD)!r}, "serve", *words])
"""


@pytest.fixture
def calls(tmp_path, monkeypatch):
    consumers.recorder(tmp_path / "bin/docker").write_text(DOCKER)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.defpath}")
    return lambda: [call for call in reports(Path("calls")) if call[1] != "image"]


def test_the_image_is_pulled_run_as_emit_writes_it_and_removed(cli, calls, model):
    words = (model(), "--image", IMAGE, "--port", free_port(), "--hardware", "cpu")
    assert run("up", *words, "-d").code == 0
    assert cli("down").code == 0
    pull, started, removed = calls()
    assert pull[1:] == ["pull", IMAGE]
    assert removed[1:] == ["rm", "--force", started[started.index("--name") + 1]]
    emitted = consumers.systemd(cli("emit", "systemd", *words).out)[0]
    assert consumers.container(started, {})[::2] == consumers.container(emitted, {})[::2]


@pytest.mark.parametrize(
    ("words", "advice"), [(["private/engine"], "pull access denied"), ([IMAGE, "--offline"], f"docker pull {IMAGE}")]
)
def test_an_image_that_cannot_be_had(calls, model, words, advice):
    result = run("up", model(), "--json", "--port", free_port(), "--image", *words)
    assert result.code == 1 and advice in result.advice
    assert "run" not in [call[1] for call in calls()]


def test_behind_the_gateway_it_gets_a_secret_that_no_command_shows(cli, calls, model, children):
    gateway = Gateway.start(model(), "--name", "a", "--image", IMAGE, "--hardware", "cpu")
    assert gateway.ask("a").status_code == 200
    started, secret = calls()[-1], children()[0]["env"]["VLLM_API_KEY"]
    assert {"VLLM_API_KEY", "--middleware"} <= set(started)
    assert "--uds" not in started
    assert secret not in " ".join(started) + cli("ps", "--json").out


def test_with_no_container_tool(model, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    result = run("up", model(), "--image", IMAGE, "--port", free_port())
    assert result.code == 1 and "docker is not on PATH" in result.err
