"""The guards of engines that would answer any web page. Tests in tests/full run the real engines."""

import os
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import httpx
import pytest

from sparkserve.core.errors import SparkserveError
from sparkserve.core.options import Options
from sparkserve.placement import pages
from sparkserve.placement.other_sites import origin_guard
from sparkserve.resolve import plans
from sparkserve.runtime import launch, ports
from sparkserve.store.config_search import find_current_project
from support import consumers, gguf_files
from support.engines import free_port, wait_for

ECHO = """import http.server, socketserver, sys
class Echo(http.server.BaseHTTPRequestHandler):
    protocol_version, log_message = "HTTP/1.1", lambda *_: None
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.rfile.read(int(self.headers.get("content-length", 0))))
    do_POST = do_GET
socketserver.ThreadingUnixStreamServer("\\0" + sys.argv[2][1:], Echo).serve_forever()
"""


def start_guard(port, program=sys.executable):
    words = [origin_guard.__file__, program, "-c", ECHO, "--host", "127.0.0.1", "--port", str(port)]
    return subprocess.Popen([sys.executable, "-I", "-S", *words], stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize(
    ("origin", "host", "is_foreign"),
    [
        ("https://page.example", "127.0.0.1:8000", True),
        ("null", "127.0.0.1:8000", True),
        ("http://localhost.page.example", "localhost:8000", True),
        ("http://127.0.0.1.page.example", "127.0.0.1:8000", True),
        ("http://page.example:8000", "page.example:8000", True),  # its name was pointed at this machine
        ("http://192.0.2.7", "192.0.2.1:8000", True),
        ("http://localhost:3000", "127.0.0.1:8000", False),
        ("http://[::1]:3000", "127.0.0.1:8000", False),
        ("http://192.0.2.1:8000", "192.0.2.1:8000", False),
        ("http://spark-1.local:8000", "spark-1.local:8000", False),
        ("https://spark.example", "spark.example", False),  # a certificate proves the name
        ("", "127.0.0.1:8000", False),
        ("app://notes.example", "127.0.0.1:8000", False),
    ],
)
def test_which_pages_are_foreign(origin, host, is_foreign):
    assert origin_guard.is_foreign(origin.encode(), host.encode()) is is_foreign


def test_each_request_is_judged_and_the_port_closes_with_the_engine():
    port, body = free_port(), os.urandom(2**22)
    with start_guard(port) as engine, httpx.Client(timeout=60, trust_env=False) as client:
        try:
            wait_for(lambda: consumers.is_healthy(port))
            url = f"http://127.0.0.1:{port}/"
            assert client.post(url, content=body).content == body
            refused = client.post(url, content=body, headers={"ORIGIN": "https://page.example"})
            assert (refused.status_code, refused.json()["error"]["code"]) == (403, "cross-site")
        finally:
            engine.kill()
        assert engine.stderr.read() == ""  # which ends when the guard has
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


def test_a_taken_port_stops_the_start():
    with socket.create_server(("127.0.0.1", 0)) as taken, start_guard(taken.getsockname()[1]) as engine:
        assert "Address already in use" in engine.stderr.read()
    assert engine.returncode == 1


def test_a_missing_engine_is_named():
    with start_guard(free_port(), "./absent") as engine:
        assert engine.stderr.read() == "Cannot run ./absent: No such file or directory\n"
    assert engine.returncode == 1


def test_an_address_in_a_variable_reaches_the_guard():
    port = str(free_port())
    values = {"hardware": "h100", "engine_version": "b9222", "env": {"LLAMA_ARG_PORT": port}}
    path = str(gguf_files.write_model(Path("tiny.gguf")))
    argv = launch.prepare_launch(plans.plan_model(path, Options.parse(values, find_current_project()))).command.argv
    assert argv[argv.index("--port") + 1] == port


def test_only_a_build_that_cannot_refuse_pages_and_has_no_key_is_guarded(monkeypatch):
    options = Options.parse({"hardware": "h100", "engine_version": "b9222"}, find_current_project())
    model = plans.plan_model(str(gguf_files.write_model(Path("tiny.gguf"))), options)
    assert origin_guard.__file__ in launch.prepare_launch(model).command.argv

    facts = model.plan.facts
    table = replace(
        facts.release.table, flags={**(flags := facts.release.table.flags), "--cors-origins": flags["--host"]}
    )
    later = replace(model, plan=replace(model.plan, facts=replace(facts, release=replace(facts.release, table=table))))
    line = launch.prepare_launch(later).command.line()
    assert line.startswith("llama-server ")
    assert "--cors-origins localhost" in line

    monkeypatch.setenv("SPARKSERVE_API_KEY", "sesame")
    assert launch.prepare_launch(model).command.argv[0] == "llama-server"


def prepare(model, **options):
    parsed = Options.parse({"hardware": "h100", **options}, find_current_project())
    return launch.prepare_launch(plans.plan_model(str(model()), parsed))


def test_sglang_is_guarded_unless_it_has_a_key(model, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "/mine")
    prepared = prepare(model, engine="sglang")
    assert prepared.environment["PYTHONPATH"] == f"{pages.GUARD_FOLDER}:/mine"
    monkeypatch.setattr(launch.images, "choose_tool", lambda: "docker")
    assert f"target={pages.GUARD_FOLDER},readonly" in launch.wrap_in_container(prepared, "image").command.line()
    monkeypatch.setenv("SPARKSERVE_API_KEY", "sesame")
    assert prepare(model, engine="sglang").environment["PYTHONPATH"] == "/mine"


@pytest.mark.parametrize(("version", "is_closed_by_flag"), [("0.25.1", True), ("0.32.0", False)])
def test_an_older_vllm_gets_the_default_of_the_newer(model, version, is_closed_by_flag):
    argv = prepare(model, engine="vllm", engine_version=version).command.argv
    assert (argv[-2:] == ("--allowed-origins", "[]")) is is_closed_by_flag


def test_the_guard_runs_the_customization_that_it_hides_and_needs_no_starlette(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    env = {"PYTHONPATH": f"{pages.GUARD_FOLDER}:{tmp_path}"}
    done = subprocess.run([sys.executable, "-c", "pass"], env=env, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("theirs\n", "")


@pytest.mark.parametrize(
    ("version", "key", "can_bind"), [("b7700", "x", False), ("b7700", "", True), ("b9222", "x", True)]
)
def test_an_old_build_with_no_guard_gets_no_port_that_is_still_closing(monkeypatch, version, key, can_bind):
    monkeypatch.setenv("SPARKSERVE_API_KEY", key)
    port, path = free_port(), str(gguf_files.write_model(Path("tiny.gguf")))
    monkeypatch.setattr(ports, "DEFAULT_PORT", port)

    def choose(**more):
        options = Options.parse({"hardware": "h100", "engine_version": version, **more}, find_current_project())
        return launch.choose_site(plans.plan_model(path, options)).port

    assert (choose() == port) is can_bind
    if not can_bind:
        with pytest.raises(SparkserveError, match="a moment ago"):
            choose(port=port)
