"""The README's commands, and the first one installed each way, with the real demo engine and the real model."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from sparkserve.runtime import supervisor
from sparkserve.store import servers
from support.commands import TEST_MODEL
from support.engines import wait_for

pytestmark = pytest.mark.full

ROOT = Path(__file__).parents[2]


def shell(line, **options):
    return subprocess.run(line, shell=True, check=True, **options)


def assert_serves(line, folder):
    with subprocess.Popen(line, shell=True, cwd=folder, stdin=subprocess.DEVNULL) as process:
        try:
            wait_for(
                lambda: process.poll() is not None or [s for s in servers.list_running() if s.state == "ready"], 1500
            )
            (server,) = servers.list_running()
            question = [{"role": "user", "content": "What is the capital of France?"}]
            body = {"model": server.served_name, "messages": question, "max_tokens": 12, "temperature": 0}
            reply = httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=120, trust_env=False)
        finally:
            supervisor.stop_servers(servers.list_running())
    assert "Paris" in reply.json()["choices"][0]["message"]["content"]
    assert (process.returncode, server.engine) == (0, "transformers")


def test_from_the_readme_a_wheel_and_git(tmp_path, monkeypatch, real_engines):
    monkeypatch.setenv("PATH", f"{Path(sys.base_prefix, 'bin')}:{os.defpath}")
    shell(f"git clone -q '{ROOT}' clone")
    first, tests, *_, tour = re.findall(r"```sh\n(.+?)\n```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert TEST_MODEL in first
    assert_serves(first, tmp_path / "clone")
    assert tests in (ROOT / ".ci/run").read_text().splitlines()  # which runs it, so it is not run twice
    said = shell(f"set -e\n{tour.replace(' && ', '; ')}", cwd="clone", stdout=subprocess.PIPE, text=True).stdout
    assert all(
        part in said for part in ("is intact", "is up to date", "chat is ready", "Paris", "decode", "shows no failure")
    )

    shell(f"'{sys.executable}' -m build -q -o dist clone")
    shutil.rmtree(tmp_path / "clone")
    for name, source in (("wheel", "dist/*.whl"), ("git", f"'git+file://{ROOT}'")):
        shell(f"python3 -m venv {name} && {name}/bin/pip install -q {source}")
        assert_serves(f"{name}/bin/sparkserve up {TEST_MODEL}", tmp_path)
    shell(f"git/bin/sparkserve quantize {TEST_MODEL} -o small --tool-path '{real_engines}/llm-compressor'")
    assert_serves("git/bin/sparkserve up ./small", tmp_path)
    shutil.rmtree(tmp_path / "home")  # several GB
