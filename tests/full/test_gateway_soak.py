"""5,000 requests over five stand-in engines, among kills, hangs, bad clients, cancelled starts and config edits."""

import contextlib
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

from support import gateways
from support.engines import is_alive, wait_for
from support.gateways import Gateway, build_question, read_events, send_without_reading

pytestmark = pytest.mark.full

REQUESTS, CLIENTS = 5000, 24
ENTRIES = {
    "home": {"resident": True, "memory": "6GiB"},
    "a": {"memory": "28GiB", "aliases": ["a-too"]},
    "b": {"memory": "28GiB", "sleep_level": 2},
    "c": {"memory": "28GiB", "sleep_level": 0, "ttl": 1},
    "d": {"memory": "50GiB"},
}
ODDS = {"ask": 5000, "stream": 4500, "leave": 400, "kill": 30, "edit": 30, "die": 6, "hang": 6, "spoil": 6}
ODDS |= {"stall": 30, "retry": 60, "cancel": 30}
CLEAR_ERRORS = {"engine-died", "engine-hung", "no-answer", "stopped", "model_not_found", "gibberish"}


def judge_request(gateway, name, user, *, stream):
    """Gives "right", "paused" for a model that is not started again yet, or the code of the error."""
    reply = gateway.ask(name, user, stream=stream)
    pieces = read_events(reply.text) if stream and reply.is_success else [reply.json()]
    if error := pieces[-1].get("error"):
        assert error["code"] in CLEAR_ERRORS and error["message"], error
        return "paused" if "Retry-After" in reply.headers else error["code"]
    assert {(piece["engine"], piece["user"]) for piece in pieces} == {(name.removesuffix("-too"), user)}
    choices = [piece["choices"][0] for piece in pieces]
    assert (
        "".join(each.get("text") or each["delta"]["content"] for each in choices).strip()
        == "The capital of France is Paris."
    )
    return "right"


def test_every_request_gets_its_answer_or_a_clear_error(tmp_path, model, children, cli, capsys):
    engine, editing = gateways.make_sleepy_engine(tmp_path / "engine"), threading.Lock()
    gateways.write_config(engine, model(), **ENTRIES)
    gateway = Gateway.start("--hang-timeout", 3)
    gateway.http.timeout = 600
    (process,) = [
        psutil.Process(each["pid"])
        for each in wait_for(lambda: [s for s in cli("ps", "--json").json["servers"] if s["is_gateway"] and s["pid"]])
    ]

    stalled = []

    def edit_config(dice):
        name = dice.choice(list(ENTRIES))
        changed, without = (
            ENTRIES | {name: ENTRIES[name] | {"context": dice.choice([512, 1024])}},
            {k: v for k, v in ENTRIES.items() if k != "c"},
        )
        with editing:
            gateways.write_config(engine, model(), **dice.choice([ENTRIES, ENTRIES, changed, without]))
            if dice.random() < 0.2:
                Path("sparkserve.toml").write_text("[broken")

    def take_turn(number):
        dice = random.Random(number)
        (what,) = dice.choices(list(ODDS), list(ODDS.values()))
        # Work comes in runs, as it does from an agent.
        name = random.Random(number // 40 if dice.random() < 0.97 else -number).choice([*ENTRIES, "a-too"])
        if what == "edit":
            edit_config(dice)
        if what == "kill":
            for child in dice.sample(
                alive := [each for each in process.children(recursive=True) if is_engine(each)], min(len(alive), 1)
            ):
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
        if what == "stall":
            stalled.append(send_without_reading(gateway.url, name, "flood:8"))
            if len(stalled) > 2:
                stalled.pop(0).close()
        if what == "cancel":
            for route in ("/restart", "/unload"):
                with contextlib.suppress(httpx.TimeoutException):
                    gateway.http.post(route, json={"model": name}, timeout=0.2)
        for _ in range({"leave": 1, "retry": 5}.get(what, 0)):
            with contextlib.suppress(httpx.TimeoutException):
                gateway.http.post("/v1/chat/completions", json=build_question(name, "slow:0.3"), timeout=0.1)
        if what == "leave":
            return "left"
        return judge_request(gateway, name, f"{what} {number}", stream=what == "stream")

    def measure_memory():
        """Without what the stalled clients have not read, which the gateway rightly holds until they leave."""
        while stalled:
            stalled.pop().close()
        wait_for(lambda: not any(each["in_flight"] or each["queued"] for each in gateway.read_status()["models"]))
        return process.memory_info().rss

    def is_engine(child):
        with contextlib.suppress(psutil.Error):
            return "--served-model-name" in child.cmdline()
        return False

    with ThreadPoolExecutor(CLIENTS) as pool:
        outcomes = Counter(pool.map(take_turn, range(REQUESTS // 5)))
        early_bytes = measure_memory()
        outcomes.update(pool.map(take_turn, range(REQUESTS // 5, REQUESTS)))
    grown_mb = (measure_memory() - early_bytes) / 1e6
    events = Counter(each["event"] for each in children())
    with capsys.disabled():
        print(outcomes, events, f"{early_bytes / 1e6:.0f} MB, then {grown_mb:.1f} more")

    assert events["asked while asleep"] == 0
    assert grown_mb < 30
    # A model that keeps dying is paused, and the faster the machine, the more requests fall into that pause.
    assert outcomes["right"] > max(0.8 * (REQUESTS - outcomes["paused"]), REQUESTS / 3)
    gateway.http.close()
    wait_for(lambda: process.num_fds() < 50 and process.num_threads() < 8)
    assert cli("down").code == 0
    wait_for(lambda: not is_alive(process.pid))
    assert [each for each in children() if is_alive(each["pid"])] == []
