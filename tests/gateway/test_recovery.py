"""Engines that die or hang, and a gateway that is stopped or killed."""

import contextlib
import os
import signal

import httpx
import pytest

from support import commands
from support.engines import free_port, is_alive, wait_for
from support.gateways import build_question, read_events


def test_the_request_after_a_kill_is_answered(serve, children):
    gateway = serve(a={})
    for _ in range(3):
        assert gateway.ask("a").status_code == 200
        os.kill(children()[-1]["pid"], signal.SIGKILL)
    assert len(children()) == 3


def test_a_death_is_told_in_each_apis_format_with_its_cause(serve):
    gateway = serve(a={})
    reply = gateway.ask("a", "die")
    assert (reply.status_code, "out of memory" in reply.json()["error"]["message"]) == (502, True)
    *tokens, last = read_events(gateway.ask("a", "die", "/v1/messages", stream=True).text)
    assert (len(tokens), last["type"], "out of memory" in last["error"]["message"]) == (6, "error", True)


def test_a_death_halfway_through_a_whole_answer_is_told_too(serve):
    reply = serve(a={}).ask("a", "cut")
    assert (reply.status_code, reply.json()["error"]["code"]) == (502, "engine-died")


def test_a_hang_is_ended_and_a_slow_answer_is_not(serve, events):
    gateway = serve("--hang-timeout", 2, a={})
    assert gateway.ask("a", "slow:4").status_code == 200
    assert gateway.ask("a", "hang").json()["error"]["code"] == "engine-hung"
    assert (gateway.ask("a").status_code, events()) == (200, ["started", "started"])


def test_a_hang_is_found_though_each_client_gives_up_sooner(serve):
    gateway = serve("--hang-timeout", 2, a={})
    gateway.ask("a")

    def ask_impatiently():
        with contextlib.suppress(httpx.TimeoutException):
            gateway.http.post("/v1/chat/completions", json=build_question("a", "hang"), timeout=0.3)
        return gateway.read_status()["models"][0]["last_failure"]

    assert wait_for(ask_impatiently)["code"] == "engine-hung"


def test_a_request_that_crashes_the_engine_is_not_sent_to_the_next(serve):
    gateway = serve(a={})
    assert gateway.ask("a", "crash").status_code == 502
    assert gateway.ask("a").is_success
    assert gateway.read_status()["models"][0]["failures"] == 1


def test_a_model_that_keeps_failing_backs_off_and_holds_up_no_other(serve, events):
    gateway = serve(broken={"env": {"CHILD_FAIL": "1"}}, sound={})
    pauses = []
    for _ in range(3):
        reply = gateway.ask("broken")
        assert (reply.status_code, "out of memory" in reply.text) == (503, True)
        pauses.append(int(reply.headers["retry-after"]))
    assert pauses == sorted(set(pauses))
    assert gateway.ask("sound").status_code == 200


@pytest.mark.parametrize("how", ["down", signal.SIGTERM, signal.SIGKILL])
def test_no_engine_outlives_the_gateway(serve, cli, children, how):
    gateway = serve(a={}, b={})
    for name in "ab":
        gateway.ask(name)
    (pid,) = [each["pid"] for each in cli("ps", "--json").json["servers"] if each["name"] == "gateway"]
    if how == "down":
        assert sorted(cli("down", "--json").json["stopped"]) == ["a", "b", "gateway"]
    else:
        os.kill(pid, how)
    wait_for(lambda: not any(map(is_alive, [pid, *(each["pid"] for each in children())])))
    wait_for(lambda: not cli("ps", "--json").json["servers"])
    assert "a is asleep." in cli("logs", "gateway").out


def test_down_of_one_model_leaves_the_gateway(serve, cli):
    gateway = serve(a={})
    gateway.ask("a")
    assert cli("down", "a").code == 0
    wait_for(lambda: gateway.read_states() == {"a": "stopped"})
    assert (gateway.ask("a").status_code, cli("serve", "--json").codes) == (200, ["already-running"])


def test_ctrl_c_during_a_start(configure, children):
    configure(a={"resident": True, "env": {"CHILD_DELAY": "100"}})
    process = commands.spawn("serve", "--port", free_port())
    wait_for(children)
    process.send_signal(signal.SIGINT)
    assert (commands.finish(process, 60).code, is_alive(children()[0]["pid"])) == (0, False)
