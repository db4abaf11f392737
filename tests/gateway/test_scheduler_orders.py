"""The scheduler's rules for orders, changed entries and failures, where they meet a load or each other."""

import pytest

from sparkserve.gateway.scheduling import messages as m
from support.simulation import DIED, Simulation, spec


@pytest.mark.parametrize(("can_sleep", "state"), [(True, "asleep"), (False, "stopped")])
def test_an_unload_is_answered_once_the_model_is_out_of_memory(can_sleep, state):
    world = Simulation(spec("a", can_sleep=can_sleep))
    busy = world.load("a")
    order, later = world.ask("a", m.UnloadOrdered), world.ask("a")
    world.ask("a", m.UnloadOrdered)
    assert later not in world.answers
    world.leave(later)
    world.leave(busy)
    world.finish("a")
    assert world.answers[order] == "admitted"
    assert world.states == {"a": state}


def test_a_restart_stops_a_sleeper_and_an_unload_does_not_undo_that():
    world = Simulation(spec("a"))
    world.use("a")
    world.ask("a", m.UnloadOrdered)
    world.ask("a", m.UnloadOrdered, restarts=True)
    world.ask("a", m.UnloadOrdered)
    world.ask("a")
    world.finish("a")
    assert world.list_entered("a")[-2:] == ["asleep", "stopping"]


def test_a_restart_of_a_starting_model_keeps_its_requests():
    world = Simulation(spec("a"))
    request = world.ask("a")
    world.ask("a", m.UnloadOrdered, restarts=True)
    world.finish("a", "a")
    assert world.answers[request] == "admitted"


def test_an_unload_refuses_the_requests_that_wait_out_a_backoff():
    world = Simulation(spec("a"))
    world.ask("a")
    world.send(m.Ended("a", DIED))
    request = world.ask("a")
    world.ask("a", m.UnloadOrdered)
    assert world.answers[request] == "stopped"


def test_an_engine_that_wakes_after_its_entry_changed_gets_no_request():
    world = Simulation(spec("a"), spec("b"))
    world.use("a", "b")
    request = world.ask("a")
    world.finish("b")
    world.configure(spec("a", launch="new"), spec("b"))
    world.finish("a")
    assert request not in world.answers
    assert world.states["a"] == "stopping"


def test_a_changed_entry_starts_with_its_new_size():
    world = Simulation(spec("a", 30))
    world.configure(spec("a", 50, launch="new"))
    world.ask("a")
    assert world.effects[-1] == m.Enter("a", "starting", 50)


def test_an_entry_that_becomes_resident_is_loaded_and_an_unloaded_resident_stays_out():
    world = Simulation(spec("a"))
    world.configure(spec("a", resident=True))
    assert world.states == {"a": "starting"}
    world.ask("a", m.UnloadOrdered)
    world.finish("a")
    world.configure(spec("a", resident=True))
    assert world.states == {"a": "stopped"}


def test_a_resident_that_is_removed_and_put_back_is_loaded_again():
    world = Simulation(home := spec("home", resident=True, can_sleep=False))
    busy = world.load("home")
    world.configure()
    world.configure(home)
    world.leave(busy)
    world.finish("home")
    assert world.states == {"home": "starting"}


def test_a_model_waits_for_the_memory_of_a_resident_that_is_leaving():
    world = Simulation(spec("home", 80, resident=True))
    world.load("home")
    world.configure(spec("a"))
    assert world.ask("a") not in world.answers


def test_a_resident_evicts_though_no_request_waits():
    world = Simulation(spec("a"))
    world.use("a")
    world.configure(spec("a"), spec("home", resident=True))
    assert world.states["a"] == "sleeping"


def test_a_start_that_is_stopped_from_outside_is_not_begun_again():
    world = Simulation(spec("a", resident=True))
    request = world.ask("a")
    world.send(m.Ended("a"))
    assert world.answers == {request: "stopped"}
    assert world.states == {"a": "stopped"}


def test_a_failed_start_is_not_begun_again_unasked():
    world = Simulation(spec("a"))
    world.load("a")
    world.send(m.Ended("a", DIED))
    world.send(m.Ended("a", DIED))
    world.wait(1000)
    assert world.states == {"a": "failed"}


def test_an_engine_that_dies_while_it_is_being_unloaded_is_not_restarted():
    world = Simulation(spec("a"))
    world.load("a")
    world.ask("a", m.UnloadOrdered)
    world.send(m.Ended("a", DIED))
    assert world.states == {"a": "failed"}


def test_a_death_that_begins_a_long_backoff_refuses_the_waiting_requests():
    world = Simulation(spec("a"))
    for _ in range(5):
        world.load("a")
        world.send(m.Broke("a"))
        waiting = world.ask("a")
        world.send(m.Ended("a", DIED))
    assert world.answers[waiting] == "engine-died"


def test_a_start_that_runs_out_of_memory_with_nobody_to_evict_fails():
    world = Simulation(spec("a"))
    request = world.ask("a")
    world.send(m.Ended("a", DIED, is_out_of_memory=True))
    assert world.answers == {request: "engine-died"}


def test_an_engine_that_turns_out_unable_to_sleep_is_stopped():
    world = Simulation(spec("a", ttl=1))
    world.leave(world.ask("a"))
    world.send(m.Ready("a", can_sleep=False))
    world.wait(2)
    assert world.states == {"a": "stopping"}


def test_a_loan_outlasts_a_change_of_the_config_and_is_named_in_a_refusal():
    world = Simulation(spec("a"))
    world.ask(m.Footprint(name="tune", gpus=(0,), awake_bytes=90), m.Borrowed)
    world.configure(spec("a"))
    world.ask("a")
    assert "and tune leaves" in world.effects[-1].refusal.message


def test_one_measurement_is_asked_for_at_a_time():
    world = Simulation(spec("a"))
    world.measure = lambda effect: None
    world.ask("a")
    world.ask("a")
    assert world.effects == [m.Measure({0: 0, 1: 0})]


def test_a_loan_is_not_evicted_with_the_model_of_its_name():
    world = Simulation(spec("a", 30), spec("b"))
    world.load("a")
    loan = world.ask(m.Footprint(name="a", gpus=(0,), awake_bytes=30), m.Borrowed)
    world.ask("b")
    world.wait(1000)
    assert (world.states["a"], world.answers[loan]) == ("sleeping", "admitted")


def test_a_second_want_of_memory_fails_though_another_model_could_go_by_now():
    world = Simulation(spec("home", 10, resident=True), spec("a", 30), spec("b", 30))
    world.load("home")
    world.use("a")
    request = world.ask("b")
    world.send(m.Ended("b", DIED, is_out_of_memory=True))
    world.finish("a")
    world.ask("home", m.UnloadOrdered)
    world.send(m.Ended("b", DIED, is_out_of_memory=True))
    assert world.answers[request] == "engine-died"


def test_a_model_that_fits_now_waits_if_it_would_not_beside_the_one_ahead():
    world = Simulation(spec("busy", 30, can_sleep=False), spec("large", 80), spec("small", 30))
    world.load("busy")
    world.ask("large")
    world.ask("small")
    assert world.states["small"] == "stopped"


def test_the_queue_of_a_draining_model_has_its_limit():
    world = Simulation(spec("a"), queue_limit=1)
    world.load("a")
    world.ask("a", m.UnloadOrdered)
    first, second = world.ask("a"), world.ask("a")
    assert (world.answers.get(first), world.answers.get(second)) == (None, "queue-full")


def test_a_sleepers_time_to_return_is_that_of_its_last_wake():
    world = Simulation(spec("a", ttl=1))
    world.use("a")
    world.finish("a")
    world.ask("a")
    world.wait(7)
    world.finish("a")
    assert world.scheduler.models["a"].return_seconds == 7


def test_a_model_that_dies_asleep_is_not_started_for_nobody():
    world = Simulation(spec("a", ttl=1))
    world.use("a")
    world.finish("a")
    world.send(m.Ended("a", DIED))
    world.wait(100)
    assert world.states == {"a": "failed"}
