"""Other commands beside a running gateway: they use its models, or borrow its memory."""

import json
import signal

import httpx
import pytest

import sparkserve
from sparkserve.store import servers
from support import commands, tuning
from support.engines import free_port, wait_for
from support.gateways import Gateway

BRIEFLY = ("--streams", 1, "--prompt-tokens", 16, "--output-tokens", 4, "--repeats", 2, "--warmup", 0)


@pytest.fixture
def paced_gateway(cli, model, tmp_path):
    """A gateway on this machine, with the entry chat on an engine that can be measured."""
    assert cli("add", model(), "--name", "chat", "--engine-path", tuning.paced_engine(tmp_path / "paced")).code == 0
    return Gateway.start()


def list_borrowers(gateway):
    return [loan["borrower"] for loan in gateway.read_status()["loans"]]


def test_up_loads_an_entry_through_the_gateway(serve, cli, events):
    gateway = serve(chat={"aliases": ["gpt"]})
    assert f"{gateway.url}/v1" in cli("up", "chat").out
    assert cli("up", "gpt", "-d", "--json").json["url"] == gateway.url
    assert gateway.ask("chat").is_success
    assert events() == ["started"]


def test_a_new_entry_is_the_gateways_at_once(serve, cli, model):
    gateway = serve(a={})
    assert f"The gateway serves it at {gateway.url}/v1" in cli("add", model(), "--name", "new").out
    assert cli("up", "new", "--json").json["url"] == gateway.url


def test_add_recommends_up_for_an_entry_that_the_gateway_leaves_out(serve, cli, model):
    serve("a", a={})
    assert "sparkserve up new" in cli("add", model(), "--name", "new").out


def test_bench_measures_an_entry_through_the_gateway(paced_gateway):
    gateway, result = paced_gateway, commands.run("bench", "chat", *BRIEFLY, seconds=30)
    assert result.code == 0, result.err
    (chat,) = gateway.read_status()["models"]
    assert (chat["state"], chat["swaps"]) == ("ready", 1)
    assert chat["requests"] > 0


def test_a_detached_server_borrows_until_it_is_stopped(serve, cli):
    gateway = serve(chat={})
    gateway.ask("chat")
    own = commands.run("up", "chat", "-d", "--json", "--port", free_port()).json
    assert (own["name"], own["served_name"]) == ("chat-own", "chat")
    assert gateway.read_states() == {"chat": "asleep"}
    assert "chat-own leaves" in gateway.ask("chat").json()["error"]["message"]
    assert "chat-own has borrowed 44.9 GiB" in cli("ps").out
    assert commands.run("restart", "chat").code == 0
    assert list_borrowers(gateway) == ["chat-own"]
    assert Gateway.at(own["url"]).ask("chat").is_success
    assert cli("down", "chat").out == "Stopped chat-own.\n"
    wait_for(lambda: not list_borrowers(gateway))
    assert gateway.ask("chat").is_success


@pytest.mark.parametrize("words", [(), ("--exec",)])
def test_a_killed_borrower_gives_the_memory_back(serve, events, words):
    gateway = serve(a={}, b={"port": free_port()})
    with commands.spawn("up", "b", *words) as borrower:
        try:
            wait_for(lambda: events("b"))
            assert gateway.ask("a").status_code == 503
        finally:
            borrower.send_signal(signal.SIGKILL)
    wait_for(lambda: not list_borrowers(gateway))
    assert gateway.ask("a").is_success


def test_a_borrower_is_planned_for_the_memory_that_eviction_frees(serve, cli, tmp_path):
    machine, saved = cli("hardware", "--hardware", "h100", "--json").json, tmp_path / "machine.json"

    def save(path, free_gib):
        machine["gpus"][0]["free_bytes"] = free_gib * 2**30
        path.write_text(json.dumps(machine))

    save(saved, 78)
    gateway = serve(a={"hardware": str(saved), "env": {"CHILD_FREES": str(saved)}})
    gateway.ask("a")
    save(saved, 33)
    save(saved.with_suffix(".asleep"), 77)
    with sparkserve.up("a", memory="60GiB") as server:
        assert Gateway.at(server.url).ask("a").is_success
        assert [round(loan["memory_bytes"] / 2**30) for loan in gateway.read_status()["loans"]] == [60]
        assert round(servers.require_running("a-own").memory_bytes / 2**30) == 60
    wait_for(lambda: not list_borrowers(gateway))


def test_a_resident_is_not_lent(serve):
    gateway = serve(home={"resident": True})
    gateway.ask("home")
    own = commands.run("up", "home", "--port", free_port(), "-d", "--json").json
    assert own["memory_bytes"] < 35 * 2**30
    assert gateway.ask("home").is_success


def test_tune_holds_one_loan_for_all_its_trials(paced_gateway, cli, children):
    tuning.offer("try = { sequences = [11] }")
    result = commands.run("tune", "chat", "--port", free_port(), *BRIEFLY, seconds=60)
    wait_for(lambda: not list_borrowers(paced_gateway))
    assert len(children()) > 1, result.err
    log = cli("logs", "gateway").out
    assert log.count("has borrowed") == log.count("the tuning of chat has given the memory back") == 1, result.err


@pytest.mark.parametrize("body", [{"borrower": "x"}, {"borrower": "x", "pid": 1, "gpus": [7], "memory_bytes": 1}])
def test_a_loan_that_makes_no_sense_is_refused(serve, body):
    assert serve(a={}).http.post("/loans", json=body).status_code == httpx.codes.BAD_REQUEST


@pytest.mark.parametrize(("env", "state"), [({"CHILD_DELAY": "600"}, "starting"), ({"CHILD_FAIL": "1"}, "failed")])
def test_down_stops_a_model_that_is_starting_or_keeps_failing(serve, cli, env, state):
    gateway = serve(home={"resident": True, "env": env})
    wait_for(lambda: gateway.read_states()["home"] == state)
    assert cli("down", "home").out == "Stopped home.\n"
    assert gateway.read_states() == {"home": "stopped"}
    assert cli("down", "nobody").code == 2
