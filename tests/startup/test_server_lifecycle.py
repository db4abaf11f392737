"""A server from `up` to its end, by signal, crash or `down`, against small real child programs."""

import contextlib
import functools
import json
import os
import pty
import signal
import socket
import subprocess
from pathlib import Path

import httpx
import psutil
import pytest

from sparkserve.runtime import launch
from sparkserve.store import servers
from support import checkpoints
from support.commands import finish, run, spawn
from support.engines import environment, free_port, is_alive, wait_for


@pytest.fixture
def words(model, child_engine):
    """The words of an `up`, on a port of its own."""

    def make(*more, port=None):
        return "up", model(), "--engine-path", child_engine, "--port", port or free_port(), *more

    return make


def ready():
    return wait_for(lambda: [server for server in servers.list_running() if server.state == "ready"])[0]


def assert_nothing_left(children):
    assert children()
    wait_for(lambda: not any(is_alive(child["pid"]) for child in children()) and not servers.list_running(), 20)


def test_detached_life(words, children, cli, model, child_engine, monkeypatch):
    monkeypatch.setenv("SSH_CONNECTION", "192.0.2.1 50000 192.0.2.2 2222")
    monkeypatch.setenv("CHILD_DELAY", "0.5")
    port = free_port()
    result = run(*words("-d", port=port))
    assert result.code == 0
    assert "loading weights" in result.err
    for wanted in (f"http://127.0.0.1:{port}/v1", "curl ", f"ssh -L {port}:127.0.0.1:{port} -p 2222 "):
        assert wanted in result.out

    (server,) = cli("ps", "--json").json["servers"]
    assert (server["name"], server["served_name"], server["state"]) == ("tiny", "tiny", "ready")
    assert httpx.get(f"{server['url']}/health", trust_env=False).status_code == 200
    (child,) = children()
    assert child["argv"][1:3] == ["serve", str(model())]
    assert child["env"]["PATH"].startswith(f"{child_engine}/bin:")
    assert child["env"]["VLLM_NO_USAGE_STATS"] == "1"

    follower = spawn("logs", "-f", "tiny")
    assert "Starting to load" in follower.stdout.readline()
    assert cli("down", "--json").json["stopped"] == ["tiny"]
    assert not is_alive(child["pid"])
    assert finish(follower).code == 0
    assert cli("ps", "--json").json["servers"] == []
    assert "Model loading took" in cli("logs", "tiny", "--json").json["text"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
@pytest.mark.parametrize("phase", ["loading", "serving"])
def test_no_signal_leaves_a_process(words, children, monkeypatch, number, phase):
    monkeypatch.setenv("CHILD_ORPHAN", "session")
    monkeypatch.setenv("CHILD_DELAY", "60" if phase == "loading" else "0")
    # Under nohup the child would inherit an ignored SIGHUP, which sparkserve leaves ignored.
    process = spawn(*words(), preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL))
    wait_for(lambda: len(children()) == 2)
    if phase == "serving":
        assert "ready" in process.stdout.readline()
    process.send_signal(number)
    if number == signal.SIGKILL or phase == "loading":
        assert finish(process).code == (-number if number == signal.SIGKILL else 130)
    else:
        assert finish(process).code == 0
    assert_nothing_left(children)


def test_engine_that_ignores_sigterm_is_killed(words, children, cli, monkeypatch):
    monkeypatch.setenv("CHILD_STUBBORN", "1")
    monkeypatch.setattr(launch, "Launch", functools.partial(launch.Launch, grace_seconds=0.2))
    assert cli(*words("-d", "--no-verify")).code == 0
    assert cli("down", "tiny").code == 0
    assert not is_alive(children()[0]["pid"])


def test_killing_the_keeper_kills_the_engine(words, children, cli, monkeypatch):
    monkeypatch.setenv("CHILD_ORPHAN", "group")
    assert run(*words("-d")).code == 0
    psutil.Process(children()[0]["pid"]).parent().kill()
    assert_nothing_left(children)
    assert run(*words("-d")).code == 0  # the record that it left is no obstacle


def test_crash_shows_the_root_cause(words, children, tmp_path, monkeypatch):
    crash = tmp_path / "crash.txt"
    crash.write_text(
        "(EngineCore pid=7) Traceback (most recent call last):\n"
        "(EngineCore pid=7) ValueError: the flux capacitor is missing\n"
        "(APIServer pid=6) RuntimeError: Engine core initialization failed. See root cause above.\n"
    )
    monkeypatch.setenv("CHILD_CRASH", str(crash))
    monkeypatch.setenv("CHILD_ORPHAN", "group")
    result = run(*words("--json"))
    assert result.code == 1
    assert "flux capacitor" in result.advice
    assert str(servers.locate_log("tiny")) in result.advice
    assert_nothing_left(children)


def test_death_while_serving_fails_the_foreground(words, children):
    process = spawn(*words())
    assert "ready" in process.stdout.readline()
    os.kill(children()[0]["pid"], signal.SIGKILL)
    result = finish(process)
    assert result.code == 1
    assert "signal 9" in result.err


def test_slow_start_meets_the_deadline(words, children, monkeypatch):
    monkeypatch.setenv("CHILD_DELAY", "60")
    result = run(*words("--timeout", "2", "--json"))
    assert (result.code, result.codes[0]) == (1, "timeout")
    assert_nothing_left(children)


def test_healthy_is_not_enough(words, children, monkeypatch):
    monkeypatch.setenv("CHILD_STATUS", "500")
    result = run(*words("-d", "--json"))
    assert (result.code, result.codes[0]) == (1, "no-answer")
    assert_nothing_left(children)


def test_busy_port_is_reported_before_loading(words, children, cli):
    with socket.create_server(("127.0.0.1", 0)) as other:
        result = cli(*words("--json", port=other.getsockname()[1]))
    assert (result.code, result.codes) == (1, ["port-busy"])
    assert not children()


def test_stale_record_harms_nobody(words, children, cli):
    assert run(*words("-d")).code == 0
    server = ready()
    record = json.loads(server.record.read_text())
    cli("down")
    server.record.write_text(json.dumps(record | {"pid": os.getpid()}))
    os.mkfifo(server.pipe)
    assert cli("ps", "--json").json["servers"] == []
    assert cli("down", "--all", "--json").json["stopped"] == []
    assert not server.record.exists()


def test_two_at_once(model, child_engine, cli, monkeypatch):
    monkeypatch.setenv("CHILD_DELAY", "1")
    start = ("up", model(), "-d", "--json", "--engine-path", child_engine, "--name")
    results = [finish(process) for process in [spawn(*start, name) for name in ("a", "a", "b/../ü")]]
    assert sorted(result.code for result in results) == [0, 0, 1]
    assert any("already-running" in result.codes for result in results)
    assert len({server["url"] for server in cli("ps", "--json").json["servers"]}) == 2
    assert cli("down").code == 2
    assert sorted(cli("down", "--all", "--json").json["stopped"]) == ["a", "b/../ü"]


def test_exec_becomes_the_engine(words, children):
    process = spawn(*words("--exec"))
    assert wait_for(children)[0]["pid"] == process.pid
    assert not servers.list_running()
    process.terminate()
    assert finish(process).code == -signal.SIGTERM


def test_key_stays_out_of_argv_and_output(words, children):
    port = free_port()
    result = run(*words("-d", "--json", "--", "--api-key", "s3cret", "--port", port, "--served-model-name", "x"))
    assert result.code == 0
    assert (result.json["url"], result.json["served_name"]) == (f"http://127.0.0.1:{port}", "x")
    assert children()[0]["env"]["VLLM_API_KEY"] == "s3cret"
    assert "s3cret" not in f"{children()[0]['argv']} {result.out} {result.err} {ready().record.read_text()}"


def test_sglang_is_started_through_its_python(model, children, tmp_path):
    engine = environment(tmp_path / "sglang", "sglang", "0.5.23", ["flashinfer_python-0.7.2"])
    result = run("up", model(), "-d", "--engine-path", engine, "--hardware", "h100", "--port", free_port())
    assert result.code == 0, result.err
    assert Path(children()[0]["argv"][0]).name == "launch_server.py"


def test_refusal_starts_nothing_unless_forced(child_engine, children, tmp_path):
    folder = checkpoints.write(tmp_path / "big", "dense-105b-nvfp4")
    words = ("up", folder, "-d", "--json", "--engine-path", child_engine, "--hardware", "cpu", "--port", free_port())
    refused = run(*words)
    assert (refused.code, refused.json["verdict"], children()) == (3, "no", [])
    assert run(*words, "--force").code == 0


def test_no_engine_and_no_terminal_prints_the_command(cli, model):
    result = cli("up", model(), "--hardware", "h100")
    assert result.code == 1
    assert "sparkserve engine install vllm==" in result.err


@pytest.mark.parametrize("is_seen", [True, False])
def test_no_engine_on_a_terminal_asks_only_if_the_question_is_seen(model, is_seen):
    leader, follower = pty.openpty()
    process = spawn("up", model(), stdin=follower, stdout=follower, stderr=follower if is_seen else subprocess.PIPE)
    os.write(leader, b"n\n")
    result = finish(process)
    os.close(follower)
    said = result.err or ""
    with contextlib.suppress(OSError):  # a terminal ends with an error
        while piece := os.read(leader, 4096):
            said += piece.decode(errors="replace")
    os.close(leader)
    assert (result.code, "demo engine" in said, "[Y/n]" in said) == (1, True, is_seen)
