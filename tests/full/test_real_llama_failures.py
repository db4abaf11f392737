"""The real llama-server fails as `diagnose` and `check` expect, and an imported command serves what it did."""

import subprocess
from pathlib import Path

import httpx
import pytest

from sparkserve.diagnosis.causes import diagnose_file
from support import real_gguf
from support.commands import run
from support.engines import free_port

pytestmark = pytest.mark.full

FAILURES = {
    "-m gone.gguf": "missing-file",
    "-m cut.gguf": "damaged-checkpoint",
    "-m page.gguf": "not-gguf",
    "-m new.gguf": "model-too-new",
    "-m a.gguf --no-such-flag": "unknown-flag",
    "-m a.gguf -fa -c 512": "bad-flag-value",
    "-m a.gguf --ctx-size=512": "bad-flag-value",
    "-m a.gguf -c 512 -fa off -ctv q8_0": "bad-kv-dtype",
    "-m a.gguf -c 512 -md page.gguf": "bad-draft",
}


@pytest.fixture
def server(real_engines):
    if not (program := real_engines / "llama-cpp/bin/llama-server").exists():
        pytest.skip("needs .ci/tools")
    real_gguf.convert_test_model(real_engines, "a.gguf")
    return program


def find_cause(server, flags):
    """On a busy machine llama-server exits before it has written its log, so a start may have to be repeated."""
    for _ in range(10):
        with Path("log").open("w") as log:
            words = [server, "--port", str(free_port()), *flags.split()]
            assert subprocess.run(words, stdout=log, stderr=log, timeout=60, check=False).returncode
        if (codes := [cause.code for cause in diagnose_file(Path("log"))])[:1] == [FAILURES[flags]]:
            break
    return next(iter(codes), None)


def test_each_failure_is_diagnosed(server):
    with Path("a.gguf").open("rb") as file:
        start = file.read(2**23)
    Path("cut.gguf").write_bytes(start)
    Path("page.gguf").write_text("<html>")
    Path("new.gguf").write_bytes(Path("a.gguf").read_bytes().replace(b"\0llama", b"\0zebra", 1))
    assert {flags: find_cause(server, flags) for flags in FAILURES} == FAILURES


def test_an_imported_command_has_the_slots_that_check_gave_it(server):
    Path("start.sh").write_text(f"LLAMA_ARG_N_PARALLEL=2 {server} -m a.gguf -a chat -c 1024 -t 1 -fa")
    assert run("check", "start.sh", "--json").json["context"] == 512
    assert run("import", "start.sh").code == 0
    started = run("up", "chat", "--detach", "--json", "--port", free_port())
    try:
        served = httpx.get(f"{started.json['url'].removesuffix('/v1')}/props", trust_env=False).json()
    finally:
        run("down", "--all")
    assert (served["total_slots"], served["default_generation_settings"]["n_ctx"]) == (2, 512)
