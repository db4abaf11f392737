"""Entries with `command`, in a real gateway."""

import json
import sys
from pathlib import Path

import pytest

from support.commands import run
from support.engines import is_alive, wait_for
from support.gateways import build_program


def test_a_program_takes_its_turn_and_gets_its_words_as_they_are_and_none_of_our_keys(serve, monkeypatch):
    for name in ("SPARKSERVE_API_KEY", "HF_TOKEN", "FAR", "WANTED_TOKEN"):
        monkeypatch.setenv(name, f"sesame-{name}")
    stop = [sys.executable, "-c", "open('stopped-{port}', 'w')"]
    art = build_program("$(id) *", memory="45GiB", remote_name="sd", pass_env=["WANTED_TOKEN"], stop_command=stop)
    gateway = serve(
        "--yes", a={}, art=art | {"env": {"AT": ":{port}"}}, far={"url": "http://127.0.0.1:1", "key_variable": "FAR"}
    )
    gateway.http.headers["Authorization"] = "Bearer sesame-SPARKSERVE_API_KEY"
    assert gateway.ask("a").status_code == 200
    seen = gateway.ask("art", route="/v1/images/generations").json()
    assert seen["argv"][1] == "$(id) *"
    assert seen["env"]["AT"] == f":{seen['argv'][0]}"
    assert json.loads(seen["body"])["model"] == "sd"
    assert [name for name, value in seen["env"].items() if "sesame" in value] == ["WANTED_TOKEN"]
    assert "sesame" not in str(seen["headers"])
    assert gateway.read_states() == {"a": "asleep", "art": "ready", "far": "failed"}
    assert "art" in [each["name"] for each in run("ps", "--json").json["servers"]]
    assert "Running on" in run("logs", "art").out

    assert gateway.ask("a", route="/v1/audio/speech").json()["error"]["code"] == "wrong-task"
    assert gateway.ask("a").status_code == 200
    assert not is_alive(seen["pid"])
    assert Path(f"stopped-{seen['argv'][0]}").exists()


def test_a_program_with_no_memory_runs_alone_until_it_is_measured(serve):
    gateway = serve("--yes", small=build_program(memory="1GiB"), new=build_program())
    gateway.ask("small")
    gateway.ask("new")
    assert gateway.read_states() == {"small": "stopped", "new": "ready"}
    gateway.ask("small")
    assert run("plan", "--serve", "--json").json["programs"][1]["basis"] == "measured"
    wait_for(lambda: gateway.ask("new") and gateway.ask("small") and "stopped" not in gateway.read_states().values())


def test_a_program_that_cannot_start_fails_with_its_cause(serve):
    gateway = serve("--yes", gone={"command": ["no-such-program", "{port}"]})
    assert "Is no-such-program installed" in gateway.ask("gone").json()["error"]["message"]


def test_a_change_under_a_running_gateway_waits_for_a_yes(serve, configure):
    gateway = serve("--yes", tool=build_program("old", memory="1GiB"))
    configure(tool=build_program("new", memory="1GiB"), more=build_program(resident=True))
    wait_for(lambda: len(gateway.read_status()["faults"]) == 2)
    assert gateway.ask("tool").json()["label"] == "old"
    assert gateway.ask("more").json()["error"]["code"] == "untrusted"
    run("trust", "tool", "--yes")
    wait_for(lambda: gateway.ask("tool").json()["label"] == "new")
    assert gateway.ask("more").json()["error"]["code"] == "untrusted"


@pytest.mark.parametrize("words", [(), ("--systemd", "--yes")])
def test_neither_a_script_nor_a_unit_serves_a_cloned_program(configure, words):
    configure(tool={"command": ["touch", "ran", "{port}"], "resident": True})
    assert run("serve", "--json", *words).codes == ["untrusted"]
    assert not Path("ran").exists()


def test_models_are_sized_for_what_a_resident_program_leaves(configure, cli):
    configure(a={"memory": "max"}, art=build_program(memory="30GiB", resident=True), big=build_program(memory="60GiB"))
    cli("trust", "--yes")
    plan = cli("plan", "--serve", "--json")
    assert plan.json["models"][0]["awake_bytes"] + 30 * 2**30 <= plan.json["gpus"][0]["room_bytes"]
    assert "big needs 60.0 GiB" in plan.json["findings"][0]["message"]
