"""Who is loaded when."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.engines import wait_for

LEVELS = {
    0: ["started", "started"],
    1: ["started", "/sleep?level=1", "/wake_up"],
    2: [
        "started",
        "/sleep?level=2",
        "/wake_up?tags=weights",
        "/collective_rpc",
        "/wake_up?tags=kv_cache",
        "/reset_prefix_cache",
    ],
}


@pytest.mark.parametrize("level", LEVELS)
def test_models_that_do_not_fit_together_take_turns(serve, events, cli, level):
    gateway = serve(a={"sleep_level": level}, b={"sleep_level": level})
    assert events() == []
    for name in "aba":
        answer = gateway.ask(name).json()
        assert (answer["engine"], "Paris" in answer["choices"][0]["text"]) == (name, True)
    assert events("a") == LEVELS[level]
    listed = {each["name"]: each["state"] for each in cli("ps", "--json").json["servers"]}
    assert listed == {"gateway": "ready", "a": "ready"} | ({"b": "asleep"} if level else {})


def test_the_one_idle_longest_gives_way_and_a_resident_never(serve):
    third = {"memory": "28GiB"}
    gateway = serve(home={"resident": True, "memory": "8GiB"}, a=third, b=third, c=third)
    wait_for(lambda: gateway.read_states()["home"] == "ready")
    for name in "abac":
        gateway.ask(name).raise_for_status()
    assert gateway.read_states() == {"home": "ready", "a": "ready", "b": "asleep", "c": "ready"}


def test_a_swap_waits_for_what_is_in_flight(serve, events):
    gateway = serve(a={}, b={})
    gateway.ask("a")
    with ThreadPoolExecutor() as pool:
        long = pool.submit(gateway.ask, "a", "slow:3", stream=True)
        wait_for(lambda: gateway.read_status()["models"][0]["in_flight"])
        assert gateway.ask("b").json()["engine"] == "b"
    assert long.result().text.endswith("[DONE]\n\n")
    assert "cut off" not in events()


def test_two_busy_models_neither_starve_nor_swap_at_every_request(serve):
    gateway, answered = serve(a={}, b={}), []
    for name in "ab":
        gateway.ask(name)

    def keep_asking(name):
        while len(list(itertools.groupby(answered))) < 4:
            answered.append(gateway.ask(name, "slow:0.05").json()["engine"])

    with ThreadPoolExecutor() as pool:
        list(pool.map(keep_asking, "aabb"))
    assert len(answered) > 5 * sum(model["swaps"] for model in gateway.read_status()["models"])


def test_ttl_and_the_buttons(serve):
    gateway = serve(a={"ttl": 1}, b={})
    gateway.ask("a")
    wait_for(lambda: gateway.read_states()["a"] == "asleep")
    assert [gateway.http.post(route, json={"model": "b"}).json()["state"] for route in ("/load", "/unload")] == [
        "ready",
        "asleep",
    ]


def test_a_full_queue_is_refused(serve):
    gateway = serve("--queue", 2, a={"env": {"CHILD_DELAY": "2"}})
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(gateway.ask, "aaaa"))
    assert sorted(reply.status_code for reply in replies) == [200, 200, 429, 429]
    assert [bool(reply.headers.get("retry-after")) for reply in replies] == [reply.is_error for reply in replies]


def test_a_wrong_answer_after_a_wake_reaches_no_client(serve, events):
    gateway = serve(a={}, b={})
    gateway.ask("a", "spoil")
    for name in "bab":
        assert "Paris" in gateway.ask(name).json()["choices"][0]["text"]
    assert events("a") == ["started", "/sleep?level=1", "/wake_up", "started"]
    first = gateway.read_status()["models"][0]
    assert (first["state"], first["last_failure"]["code"]) == ("stopped", "gibberish")


def test_a_death_on_the_way_to_sleep_is_reported_as_a_death(serve):
    gateway = serve(a={}, b={})
    gateway.ask("a", "fall")
    assert gateway.ask("b").is_success
    assert gateway.read_status()["models"][0]["last_failure"]["code"] == "engine-died"


def test_a_start_that_runs_out_of_memory_evicts_and_is_tried_again(serve, children, tmp_path):
    crowded = tmp_path / "crowded"
    gateway = serve(a={"memory": "10GiB"}, b={"memory": "10GiB", "env": {"CHILD_FAIL_WHILE": str(crowded)}})
    gateway.ask("a")
    crowded.symlink_to(f"/proc/{children()[0]['pid']}")  # it exists for as long as that engine runs
    assert gateway.ask("b").is_success
    assert gateway.read_states() == {"a": "stopped", "b": "ready"}
