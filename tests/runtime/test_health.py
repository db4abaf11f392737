"""A server that hangs, dies or loses its record is never passed over. Each is a real child process."""

import os
import signal
import socket
from dataclasses import replace

import psutil
import pytest

from sparkserve.runtime import health
from sparkserve.store import servers
from support.engines import free_port, is_alive, wait_for


@pytest.fixture
def server(cli, model, child_engine):
    assert cli("up", model(), "-d", "--port", free_port(), "--engine-path", child_engine).code == 0
    return servers.list_running()[0]


def list_states(cli):
    return [each["state"] for each in cli("ps", "--json").json["servers"]]


def test_a_paused_server_is_hung_until_it_goes_on(server, cli):
    assert (list_states(cli), cli("diagnose", "--json").codes) == (["ready"], [])
    os.kill(server.pid, signal.SIGSTOP)
    wait_for(lambda: list_states(cli) == ["hung"])
    assert f"kill -CONT {server.pid}" in cli("diagnose", "tiny", "--json").advice
    os.kill(server.pid, signal.SIGCONT)
    wait_for(lambda: list_states(cli) == ["ready"])


def test_a_silent_server_is_hung_unless_a_gateway_watches_it(server, cli, monkeypatch):
    monkeypatch.setattr(health, "_ANSWER_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        servers.update(server := replace(server, url=f"http://127.0.0.1:{silent.getsockname()[1]}"))
        assert (list_states(cli), cli("ps", "--json").codes) == (["hung"], ["engine-hung"])
        servers.update(replace(server, gateway="http://127.0.0.1:1"))
        assert list_states(cli) == ["ready"]


@pytest.mark.parametrize(("tokens", "codes"), [((5, 5), ["engine-hung"]), ((5, 9), [])])
def test_a_server_that_makes_no_token_is_told_from_a_busy_one(server, cli, monkeypatch, tokens, codes):
    pages = iter(f"vllm:generation_tokens_total {count}\n" for count in tokens)
    answers = {"/v1/models": lambda: "", "/metrics": lambda: next(pages), "/v1/completions": lambda: None}
    monkeypatch.setattr(health, "_ask", lambda _, route, *more: answers[route]())
    assert cli("diagnose", "--json").codes == codes


def test_a_death_is_reported_with_its_cause_until_it_is_dismissed(server, cli):
    with server.log.open("a") as log:
        log.write("INFO: Application startup complete.\nValueError: a bad request, long ago\n")
    os.kill(server.pid, signal.SIGKILL)
    wait_for(lambda: not servers.list_running())
    result = cli("ps", "--json")
    assert (result.codes, cli("diagnose", "--json").codes) == (["engine-died"], ["killed"])
    assert "killed by signal 9" in result.advice
    assert (cli("down", "tiny").code, cli("ps", "--json").codes) == (0, [])


def test_a_killed_keeper_leaves_a_trace(server, cli):
    psutil.Process(server.pid).parent().kill()
    wait_for(lambda: not servers.list_running() and not is_alive(server.pid))
    assert "lost its keeper" in cli("ps", "--json").advice
    assert cli("diagnose", "--json").codes == ["keeper-lost"]


def test_a_stop_is_no_death(server, cli):
    cli("down")
    assert cli("ps", "--json").codes == cli("diagnose", "--json").codes == []


@pytest.mark.parametrize("content", [b"", b"\xff{", None])
def test_a_damaged_record_hides_no_server(server, cli, content):
    server.record.unlink() if content is None else server.record.write_bytes(content)
    assert (list_states(cli), cli("ps", "--json").codes) == (["unknown"], ["damaged-record"])
    assert cli("down", "--all", "--json").json["stopped"] == ["tiny"]
    assert not is_alive(server.pid)


def test_a_read_only_state_folder_hides_no_server(server, cli):
    paths = [*server.record.parents[1].rglob("*")]
    for path in paths:
        path.chmod(path.stat().st_mode & 0o555)
    try:
        assert list_states(cli) == ["ready"]
        assert cli("down", "--all", "--json").json["stopped"] == ["tiny"]
    finally:
        for path in filter(os.path.exists, paths):
            path.chmod(0o700)


@pytest.mark.parametrize("name", ["a b", "x" * 200, ".hidden"])
def test_a_server_of_any_name_is_reached_by_its_stem(name):
    log = servers.locate_log(name)
    assert servers.locate_log(log.stem) == log
