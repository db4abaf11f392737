"""A start on dummy weights during a download takes only idle memory, and gives it back before any load."""

import threading

from sparkserve.gateway.scheduling import messages as m
from sparkserve.store import servers
from support import repos
from support.engines import wait_for
from support.simulation import Simulation, spec


def download_slowly(world, name="new"):
    world.ask(name)
    world.send(m.RehearsalDue(name))


def count(world, kind):
    return sum(isinstance(effect, kind) for effect in world.effects)


def test_a_rehearsal_evicts_nobody_and_begins_once_the_memory_is_idle():
    world = Simulation(spec("a"), spec("new", is_on_disk=False))
    world.use("a")
    download_slowly(world)
    assert (world.states["a"], count(world, m.Rehearse)) == ("ready", 0)
    world.ask("a", m.UnloadOrdered)
    world.finish("a")
    assert count(world, m.Rehearse) == 1


def test_a_rehearsal_waits_for_a_start_though_there_is_room():
    world = Simulation(spec("a", 30), spec("new", is_on_disk=False))
    world.ask("a")
    download_slowly(world)
    assert count(world, m.Rehearse) == 0
    world.finish("a")
    assert count(world, m.Rehearse) == 1


def test_a_wake_ends_the_rehearsal_and_waits_for_its_memory():
    world = Simulation(spec("a"), spec("new", is_on_disk=False))
    world.use("a")
    world.ask("a", m.UnloadOrdered)
    world.finish("a")
    download_slowly(world)
    world.ask("a")
    world.ask("a")
    assert (world.states["a"], count(world, m.EndRehearsal)) == ("asleep", 1)
    world.send(m.Rehearsed())
    assert world.states["a"] == "waking"


def test_a_request_that_needs_no_load_leaves_the_rehearsal_running():
    world = Simulation(spec("a", 30), spec("new", is_on_disk=False))
    world.use("a")
    download_slowly(world)
    world.ask("a")
    assert (count(world, m.Rehearse), count(world, m.EndRehearsal)) == (1, 0)


def test_no_rehearsal_begins_while_a_model_waits_for_its_turn():
    world = Simulation(spec("a"), spec("b"), spec("new", 30, is_on_disk=False))
    world.load("a")
    world.ask("b")
    download_slowly(world)
    assert count(world, m.Rehearse) == 0


def test_only_one_rehearsal_runs_and_none_for_a_download_that_is_over():
    world = Simulation(*(spec(name, 30, is_on_disk=False) for name in ("one", "two")))
    download_slowly(world, "one")
    download_slowly(world, "two")
    world.finish("two")
    world.send(m.Rehearsed())
    world.finish("two")
    assert [effect.name for effect in world.effects if isinstance(effect, m.Rehearse)] == ["one"]


def test_a_gateway_rehearses_a_download_and_stops_that_for_a_request(hub, serve, children):
    repos.publish(hub)
    gate = threading.Event()
    repos.hold_back_weights(hub, gate)
    gateway = serve(a={}, new={"model": repos.REPO})
    replies = []
    asking = threading.Thread(target=lambda: replies.append(gateway.ask("new")))
    asking.start()
    wait_for(servers.list_rehearsals)
    assert gateway.ask("a").is_success
    assert servers.list_rehearsals() == []
    gate.set()
    asking.join()
    assert replies[0].is_success


def test_a_failure_that_real_weights_would_share_answers_the_waiting_request(hub, serve):
    repos.publish(hub)
    repos.hold_back_weights(hub, gate := threading.Event())
    failing = {"CHILD_SAY": "vllm: error: unrecognized arguments: --nonsense", "CHILD_FAIL": "1"}
    reply = serve(new={"model": repos.REPO, "env": failing}).ask("new")
    gate.set()
    assert "failed a trial start on dummy weights" in reply.text
