"""`restart`, and what `ps`, `up` and `down` say of a server that has changed or died. Each is a real child process."""

import json
import os
import signal
from pathlib import Path

import httpx
import pytest

from sparkserve.cli import output
from sparkserve.engines import routes
from sparkserve.store import servers
from support import commands, entries, gateways
from support.engines import free_port, is_alive, wait_for


@pytest.fixture
def configure(model, child_engine):
    return lambda **entry: entries.write_entries(child_engine, model(), tiny=entry)


@pytest.fixture
def up(cli, configure):
    def start(*words, **entry):
        configure(**{"context": "2K", **entry})
        result = cli("up", "tiny", "-d", "--no-verify", "--port", free_port(), *words)
        assert result.code == 0, result.err
        return servers.require_running("tiny")

    return start


def list_outdated(cli):
    return [each["name"] for each in cli("ps", "--json").json["servers"] if each["out_of_date"]]


def test_a_changed_entry_shows_until_a_restart_from_any_folder(
    up, cli, configure, children, monkeypatch, tmp_path_factory
):
    old = up("--users", "2", "--", "--seed", "7")
    configure(context="2048", ttl=60)
    assert list_outdated(cli) == []
    configure(context="1K")
    again = cli("up", "tiny", "-d", "--json", "--users", "2", "--port", old.port, "--", "--seed", "7")
    assert (again.code, again.codes) == (1, ["already-running"])
    assert "other settings: context." in again.advice

    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    assert "ready, out of date" in cli("ps").out
    assert "context. To take them up: sparkserve restart tiny" in cli("ps", "--json").advice
    (new,) = cli("restart", "--json").json["servers"]
    assert (new["url"], new["context"], is_alive(old.pid), list_outdated(cli)) == (old.url, 1024, False, [])
    assert " --seed 7" in " ".join(children()[-1]["argv"])


def test_a_server_keeps_a_port_that_it_did_not_ask_for(cli, configure):
    configure(port=free_port())
    url = cli("up", "tiny", "-d", "--no-verify", "--json").json["url"]
    configure()
    (new,) = cli("restart", "tiny", "--context", "512", "--json").json["servers"]
    assert (new["url"], new["context"], list_outdated(cli)) == (url, 512, [])


@pytest.mark.parametrize(
    ("entry", "code"), [({"context": "1M"}, 3), ({"context": "wide"}, 2), ({"model": "./gone"}, 2)]
)
def test_a_restart_that_cannot_work_leaves_the_server_running(up, cli, configure, entry, code):
    old = up()
    configure(**entry)
    assert (list_outdated(cli), cli("restart", "tiny").code, servers.is_running(old)) == (["tiny"], code, True)


def test_a_restart_never_drops_the_key(up, cli, monkeypatch, children):
    monkeypatch.setenv("SPARKSERVE_API_KEY", "sesame-1234")
    old = up()
    monkeypatch.delenv("SPARKSERVE_API_KEY")
    assert (cli("restart", "--json").codes, servers.is_running(old)) == (["no-key"], True)
    monkeypatch.setenv("SPARKSERVE_API_KEY", "sesame-1234")
    assert (cli("restart").code, children()[-1]["env"]["VLLM_API_KEY"]) == (0, "sesame-1234")


@pytest.mark.parametrize("words", [("--", "--api-key", "sesame-1234"), ("--env", "HF_TOKEN=sesame-1234")])
def test_a_typed_secret_is_not_kept(up, cli, words):
    up(*words)
    kept = [path.read_text() for path in Path(os.environ["XDG_STATE_HOME"]).rglob("*.json")]
    assert kept and "sesame" not in "".join(kept)
    assert (list_outdated(cli), cli("restart", "--json").codes) == ([], ["no-origin"])


def test_a_server_that_died_is_started_again_or_dismissed_by_its_alias(up, cli):
    old = up("--context", "512", aliases=["gpt-4o"])
    os.kill(old.pid, signal.SIGKILL)
    wait_for(lambda: not servers.list_running())
    (new,) = cli("restart", "gpt-4o", "--json").json["servers"]
    assert (new["url"], new["context"], cli("ps", "--json").codes) == (old.url, 512, [])
    os.kill(new["pid"], signal.SIGKILL)
    wait_for(lambda: not servers.list_running())
    result = cli("down", "gpt-4o")
    assert (result.code, result.out, cli("ps", "--json").codes) == (0, "gpt-4o had died already.\n", [])


def test_an_alias_answers(up):
    server = up(aliases=["gpt-4o", "tiny"])
    for name, status in (("tiny", 200), ("gpt-4o", 200), ("other", 404)):
        reply = httpx.post(f"{server.url}/v1/completions", json={"model": name, "prompt": "a"}, trust_env=False)
        assert reply.status_code == status


def test_a_server_that_another_program_runs_is_left_to_it(cli, configure):
    configure()
    waiting = commands.spawn("up", "tiny", "--no-verify", "--port", free_port())
    assert "is ready" in waiting.stdout.readline()
    assert cli("restart", "--json").codes == ["managed"]
    assert (cli("restart", "--force").code, commands.finish(waiting).code) == (0, 0)


@pytest.mark.parametrize(("agrees", "code", "context"), [(True, 0, 1024), (False, 1, 2048)])
def test_on_a_terminal_up_offers_to_restart(up, cli, monkeypatch, agrees, code, context):
    old = up()
    monkeypatch.setattr(output, "can_ask", lambda: True)
    monkeypatch.setattr(output, "confirm", lambda question: "context" in question and agrees)
    assert cli("up", "tiny", "-d", "--no-verify", "--context", "1K").code == code
    assert [(each.context, each.port) for each in servers.list_running()] == [(context, old.port)]


def test_ps_shows_the_context_the_memory_and_the_load(up, cli, monkeypatch):
    page = 'vllm:num_requests_running{engine="0"} 3.0\nvllm:num_requests_waiting{engine="0"} 1.0\n'
    monkeypatch.setenv("CHILD_METRICS", page + 'vllm:num_requests_waiting_by_reason{reason="capacity"} 1.0\n')
    server = up()
    row = cli("ps").out.splitlines()[1]
    assert all(part in row for part in (f"{server.url}/v1 ", " 2,048 ", "iB ", "3 active, 1 queued"))


def test_sglangs_totals_are_not_counted_again_by_priority():
    lines = [f'sglang:num_running_reqs{{priority="{rank}"}} {count}.0' for rank, count in (("", 5), ("1", 2), ("2", 3))]
    assert (routes.read_load("\n".join(lines)), routes.read_load("")) == ((5, 0), None)


def test_a_record_of_the_first_release_opens(up, cli):
    server = up()
    first = "name served_name url port model engine engine_version commit state started pid version"
    record = json.loads(server.record.read_text())
    server.record.write_text(json.dumps({key: record[key] for key in first.split()} | {"started": 1.0}))
    (shown,) = cli("ps", "--json").json["servers"]
    assert (shown["state"], shown["url"], shown["context"], shown["out_of_date"]) == ("ready", server.url, None, False)
    assert (cli("restart", "--json").codes, cli("down", "--json").json["stopped"]) == (["no-origin"], ["tiny"])


def test_the_gateway_and_its_models_restart(cli, model, tmp_path):
    engine = gateways.make_sleepy_engine(tmp_path / "engine")
    gateways.write_config(engine, model(), a={}, b={})
    gateway = gateways.Gateway.start("--queue", "7")
    assert gateway.ask("a").status_code == 200
    old = servers.require_running("a")
    assert (list_outdated(cli), cli("restart", "a").code, is_alive(old.pid)) == ([], 0, False)
    assert (cli("restart", "a", "--context", "1K").code, gateway.read_states()) == (2, {"a": "ready", "b": "stopped"})

    gateways.write_config(engine, model(), a={"context": "wide"}, b={})
    assert list_outdated(cli) == ["a"]
    gateways.write_config(engine, model(), a={}, b={})
    before = servers.find_gateway()
    assert commands.run("restart").code == 0
    assert (servers.is_running(before), servers.find_gateway().url) == (False, gateway.url)
    assert gateways.Gateway.at(gateway.url).ask("b").status_code == 200


def test_logs_gives_the_last_lines(up, cli):
    up()
    cli("down")
    lines = cli("logs", "tiny").out.splitlines()
    assert len(lines) > 2
    assert (cli("logs", "-n", "2").out.splitlines(), cli("logs", "-n", "0", "--json").json["text"]) == (lines[-2:], "")


def test_doctor_sees_the_engines_of_the_entries(cli, configure):
    assert "no-engine" in cli("doctor", "--json").codes
    configure()
    assert "no-engine" not in cli("doctor", "--json").codes
    configure(engine_path="./gone")
    assert "gone holds no working engine" in cli("doctor", "--json").advice
    configure(context="wide")
    assert {"name": "config", "result": "warning"} in cli("doctor", "--json").json["checks"]
