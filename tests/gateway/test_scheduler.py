"""Each rule of the scheduler. The room is 100, and a model takes 60 of it unless the test says otherwise."""

import pytest

from sparkserve.gateway.scheduling import messages as m
from support.simulation import DIED, Simulation, spec


def test_a_request_starts_its_model_and_is_admitted_when_that_is_ready():
    world = Simulation(spec("a"))
    ticket = world.ask("a")
    assert (world.states, world.answers) == ({"a": "starting"}, {})
    world.finish("a")
    assert world.answers == {ticket: "admitted"}


def test_a_full_queue_is_refused_and_one_that_leaves_frees_its_place():
    world = Simulation(spec("a"), queue_limit=1)
    first, second = world.ask("a"), world.ask("a")
    world.leave(first)
    third = world.ask("a")
    world.finish("a")
    assert world.answers == {second: "queue-full", third: "admitted"}


@pytest.mark.parametrize(("can_sleep", "leaving"), [(True, "sleeping"), (False, "stopping")])
def test_a_load_waits_until_the_evicted_model_has_freed_its_memory(can_sleep, leaving):
    world = Simulation(spec("a", can_sleep=can_sleep), spec("b"))
    world.use("b", "a")
    world.ask("b")
    assert world.states == {"a": leaving, "b": "asleep"}
    world.finish("a")
    assert world.states["b"] == "waking"


def test_the_model_idle_longest_is_evicted_and_a_resident_never():
    world = Simulation(spec("home", 10, resident=True), *(spec(name, 40) for name in "abc"))
    world.use("home", "a", "b", "a", "c")
    assert world.states == {"home": "ready", "a": "ready", "b": "asleep", "c": "ready"}


def test_an_idle_model_is_evicted_before_a_busy_one():
    world = Simulation(*(spec(name, 40) for name in "abc"))
    world.load("a")
    world.use("b")
    world.ask("c")
    assert world.states["b"] == "sleeping"


def test_a_draining_model_stays_the_choice():
    world = Simulation(*(spec(name, 40) for name in "abc"))
    world.load("a")
    other = world.load("b")
    world.wait(10)
    world.ask("c")
    world.leave(other)
    world.wait(10)
    assert world.states["b"] == "ready"


def test_a_sleeper_is_stopped_if_what_it_keeps_is_too_much():
    world = Simulation(spec("a"), spec("b"), spec("large", 93))
    world.use("a", "b", "large")
    assert world.states == {"a": "stopped", "b": "asleep", "large": "ready"}


def test_a_busy_model_has_its_turn_then_drains_and_is_cut_only_at_the_limit():
    world = Simulation(spec("a"), spec("b"))
    long = world.load("a")
    world.ask("b")
    in_turn = world.ask("a")
    world.wait(5)
    late = world.ask("a")
    assert world.answers == {long: "admitted", in_turn: "admitted"}
    world.leave(in_turn)
    world.wait(590)
    assert world.states["a"] == "ready"
    world.wait(10)
    assert world.answers[long] == "drain-timeout"
    assert world.states["a"] == "sleeping"
    assert late not in world.answers


def test_a_model_yields_within_its_turn_once_it_has_been_idle_for_a_moment():
    world = Simulation(spec("a"), spec("b"))
    world.leave(world.load("a"))
    world.ask("b")
    assert world.states["a"] == "ready"
    world.wait(0.1)
    assert world.states["a"] == "sleeping"


def test_a_drain_is_called_off_when_nobody_waits_for_it():
    world = Simulation(spec("a"), spec("b"))
    world.load("a")
    world.wait(10)
    rival, held = world.ask("b"), world.ask("a")
    world.leave(rival)
    assert world.answers[held] == "admitted"


def test_the_longest_waiter_is_loaded_first():
    world = Simulation(spec("a"), spec("b"), spec("c"))
    busy = world.load("a")
    world.ask("c")
    world.wait(1)
    world.ask("b")
    world.wait(10)
    world.leave(busy)
    world.finish("a")
    assert world.states == {"a": "asleep", "b": "stopped", "c": "starting"}


def test_a_later_model_evicts_nobody_ahead_of_an_earlier_one():
    world = Simulation(spec("busy", 50), spec("idle", 30), spec("first", 90), spec("later", 30))
    world.use("idle")
    world.load("busy")
    world.ask("first")
    world.ask("later")
    assert world.states["idle"] == "ready"


@pytest.mark.parametrize(("size", "state"), [(10, "starting"), (38, "stopped")])
def test_a_later_model_goes_first_only_if_it_leaves_room_for_the_earlier_one(size, state):
    world = Simulation(spec("busy"), spec("first"), spec("later", size))
    world.load("busy")
    world.ask("first")
    world.ask("later")
    assert world.states["later"] == state


def test_a_wait_on_one_gpu_holds_up_no_swap_on_another():
    world = Simulation(spec("a"), spec("b"), spec("c", gpus=(1,)), spec("d", gpus=(1,)))
    world.use("c")
    world.load("a")
    world.ask("b")
    world.ask("d")
    assert world.states["c"] == "sleeping"


def test_one_start_runs_at_a_time_and_evicts_nobody_before_its_time():
    world = Simulation(spec("idle"), spec("elsewhere", gpus=(1,)), spec("large"), spec("small", 10, gpus=(0,)))
    world.use("idle")
    for name in ("elsewhere", "large", "small"):
        world.ask(name)
    assert world.states == {"idle": "ready", "elsewhere": "starting", "large": "stopped", "small": "stopped"}


def test_a_start_waits_for_a_change_on_its_gpu():
    world = Simulation(spec("a", 30), spec("b", 30))
    world.use("a")
    world.ask("a", m.UnloadOrdered)
    world.ask("b")
    assert world.states["b"] == "stopped"


def start_beside_a_sleeper(sleeper_gpu=0):
    world = Simulation(spec("sleeper", 30, ttl=1, gpus=(sleeper_gpu,)), spec("slow", 30))
    world.use("sleeper")
    world.finish("sleeper")
    world.ask("slow")
    return world


@pytest.mark.parametrize(
    ("is_profiling", "gpu", "state"), [(False, 0, "waking"), (True, 0, "asleep"), (True, 1, "waking")]
)
def test_a_wake_waits_only_for_a_start_that_profiles_its_gpu(is_profiling, gpu, state):
    world = start_beside_a_sleeper(gpu)
    world.send(m.Profiling("slow", is_profiling))
    world.ask("sleeper")
    assert world.states["sleeper"] == state


def test_a_start_that_begins_to_profile_during_a_wake_is_done_again_undisturbed():
    world = start_beside_a_sleeper()
    ticket = world.ask("sleeper")
    world.send(m.Profiling("slow", True))
    world.finish("slow", "sleeper")
    assert world.list_entered("slow") == ["starting", "stopping", "stopped", "starting"]
    world.leave(ticket)
    world.wait(5)
    assert world.states["sleeper"] == "ready"
    world.send(m.Profiling("slow", False))
    assert world.states["sleeper"] == "sleeping"


def test_a_start_is_cancelled_once_nobody_wants_it_and_its_memory_is_wanted():
    world = Simulation(spec("a"), spec("b"))
    first = world.ask("a")
    world.ask("b")
    world.wait(1000)
    assert world.states["a"] == "starting"
    world.leave(first)
    world.send(m.Ready("a"))  # it was on its way already
    world.finish("a")
    assert world.states == {"a": "stopped", "b": "starting"}


def test_a_start_that_nobody_wants_goes_on_while_its_memory_is_not_wanted():
    world = Simulation(spec("a"))
    world.leave(world.ask("a"))
    assert world.states == {"a": "starting"}


@pytest.mark.parametrize("is_on_disk", [True, False])
def test_an_unload_cancels_a_start_or_a_download(is_on_disk):
    world = Simulation(spec("a", is_on_disk=is_on_disk))
    request, order = world.ask("a"), world.ask("a", m.UnloadOrdered)
    assert world.answers == {request: "stopped"}
    world.finish("a")
    assert world.answers[order] == "admitted"
    assert world.states == {"a": "stopped"}


def test_a_restart_stops_a_model_that_could_sleep_and_keeps_its_requests():
    world = Simulation(spec("a"))
    world.use("a")
    world.ask("a", m.UnloadOrdered, restarts=True)
    world.ask("a")
    world.finish("a")
    assert world.list_entered("a") == ["starting", "ready", "stopping", "stopped", "starting"]


def test_a_download_evicts_nobody_and_holds_up_nobody():
    world = Simulation(spec("a"), spec("new", is_on_disk=False))
    world.ask("new")
    world.ask("a")
    assert world.states == {"a": "starting", "new": "downloading"}
    world.finish("new")
    assert world.states["new"] == "stopped"


def test_ttl_counts_from_the_end_of_the_last_request():
    world = Simulation(spec("a", ttl=10))
    ticket = world.load("a")
    world.wait(100)
    world.leave(ticket)
    world.wait(9)
    assert world.states["a"] == "ready"
    world.wait(2)
    assert world.states["a"] == "sleeping"


def test_memory_that_another_program_took_is_made_up_by_evicting():
    world = Simulation(spec("a", 40), spec("b", 40))
    world.use("a")
    world.real_room[0] = 60
    world.use("b")
    assert world.states == {"a": "asleep", "b": "ready"}


def test_one_that_runs_alone_shares_with_residents_only():
    world = Simulation(
        spec("home", 10, resident=True), spec("a", 10), spec("alone", 20, can_sleep=False, runs_alone=True)
    )
    world.use("home", "a", "alone")
    assert world.states == {"home": "ready", "a": "stopped", "alone": "ready"}
    world.use("a")
    assert world.states == {"home": "ready", "a": "ready", "alone": "stopped"}


def test_memory_that_came_back_is_used_again():
    world = Simulation(spec("a", 40), spec("b", 40))
    world.real_room[0] = 60
    world.use("a")
    world.real_room[0] = 100
    world.use("b")
    assert world.states == {"a": "ready", "b": "ready"}


def test_a_sleeper_that_no_longer_fits_is_started_smaller():
    world = Simulation(spec("a", ttl=1))
    world.use("a")
    world.finish("a")
    world.real_room[0] = 40
    world.ask("a")
    world.finish("a")
    assert world.effects[-1] == m.Enter("a", "starting", 40)


def test_a_model_that_cannot_fit_is_refused_without_evicting():
    world = Simulation(spec("small", 10), spec("large", 80))
    world.use("small")
    world.real_room[0] = 30
    assert world.answers[world.ask("large")] == "no-memory"
    assert world.states["small"] == "ready"


def test_a_resident_that_lacked_memory_is_started_when_it_is_back():
    world = Simulation()
    world.real_room[0] = 10
    world.configure(spec("home", resident=True))
    world.real_room[0] = 100
    world.wait(11)
    assert world.states == {"home": "starting"}


def test_a_start_that_runs_out_of_memory_evicts_all_and_is_tried_once_more():
    world = Simulation(spec("home", 10, resident=True), spec("a", 30), spec("b", 30))
    world.use("home", "a")
    ticket = world.ask("b")
    world.send(m.Ended("b", DIED, is_out_of_memory=True))
    world.finish("a")
    assert world.states == {"home": "ready", "a": "stopped", "b": "starting"}
    world.send(m.Ended("b", DIED, is_out_of_memory=True))
    assert world.answers[ticket] == "engine-died"


def test_a_loan_evicts_and_holds_its_memory_until_it_is_returned():
    world = Simulation(spec("a"))
    world.use("a")
    loan = world.ask(m.Footprint(name="tune", gpus=(0,), awake_bytes=90), m.Borrowed)
    world.finish("a")
    assert world.answers[loan] == "admitted"
    refused = world.ask("a")
    world.finish("a")
    assert world.answers[refused] == "no-memory"
    world.leave(loan)
    assert world.answers[world.load("a")] == "admitted"


def test_failed_starts_back_off_and_a_long_backoff_refuses_at_once():
    world, backoffs = Simulation(spec("home", resident=True)), []
    for _ in range(4):
        world.send(m.Ended("home", DIED))
        backoffs.append(world.deadline - world.now)
        world.wait(backoffs[-1] - 0.5)
        early = world.ask("home")
        world.wait(0.5)
    assert backoffs == [1, 3, 7, 15]
    assert early not in world.answers
    world.send(m.Ended("home", DIED))
    assert world.answers[world.ask("home")] == "engine-died"
    world.ask("home", ends_backoff=True)
    assert world.states == {"home": "starting"}


def test_an_unload_ends_the_restarts_of_a_resident():
    world = Simulation(spec("home", resident=True))
    world.send(m.Ended("home", DIED))
    world.ask("home", m.UnloadOrdered)
    world.wait(1000)
    assert world.states == {"home": "stopped"}


@pytest.mark.parametrize(("served_seconds", "state"), [(1, "failed"), (100, "starting")])
def test_a_death_is_restarted_at_once_unless_another_came_shortly_before(served_seconds, state):
    world = Simulation(spec("a"))
    world.load("a")
    world.send(m.Ended("a", DIED))
    world.finish("a")
    world.wait(served_seconds)
    world.send(m.Ended("a", DIED))
    assert world.states == {"a": state}


def test_a_restart_that_nobody_waits_for_evicts_nobody():
    world = Simulation(spec("a"), spec("b"))
    world.load("a")
    world.send(m.Ended("a", DIED))
    world.finish("a")
    world.send(m.Ended("a", DIED))
    world.use("b")
    assert world.states == {"a": "failed", "b": "ready"}


def test_a_broken_engine_is_stopped_with_its_requests_in_flight_and_restarted():
    world = Simulation(spec("a"))
    world.load("a")
    world.send(m.Broke("a"))
    world.send(m.Ended("a", DIED))
    assert world.list_entered("a") == ["starting", "ready", "stopping", "failed", "starting"]


def test_a_model_that_sleep_has_harmed_is_stopped_from_then_on():
    world = Simulation(spec("a"), spec("b"))
    world.use("a", "b")
    world.ask("a")
    world.finish("b")
    world.send(m.SleepFailed("a", DIED))
    world.finish("a", "a")
    world.leave(world.tickets)
    world.use("b")
    assert world.states["a"] == "stopped"


def test_a_changed_entry_finishes_its_requests_before_its_new_engine_starts():
    world = Simulation(spec("a", 10), spec("same", 10))
    world.use("same")
    old = world.load("a")
    world.configure(spec("a", 10, launch="new"), spec("same", 10, ttl=1000))
    new = world.ask("a")
    assert new not in world.answers
    world.leave(old)
    world.finish("a")
    assert world.states == {"a": "starting", "same": "ready"}


def test_a_removed_entry_keeps_its_memory_until_its_engine_is_gone():
    world = Simulation(spec("a"), spec("b"))
    old = world.load("a")
    world.configure(spec("b"))
    assert world.answers[world.ask("a")] == "model_not_found"
    world.ask("b")
    world.leave(old)
    assert world.states == {"a": "stopping", "b": "stopped"}
    world.finish("a")
    assert world.states == {"b": "starting"}


def test_an_entry_that_comes_back_waits_for_its_old_engine():
    world = Simulation(spec("a", 10))
    world.use("a")
    world.configure()
    world.configure(spec("a", 10))
    world.ask("a")
    assert world.states == {"a": "stopping"}
    world.finish("a")
    assert world.states == {"a": "starting"}


def test_closing_refuses_what_waits_and_lets_what_is_in_flight_finish():
    world = Simulation(spec("a"), spec("b"))
    running, waiting = world.load("a"), world.ask("b")
    world.send(m.Closing(30))
    world.wait(29)
    assert world.answers == {running: "admitted", waiting: "stopped"}
    world.wait(2)
    world.finish("a")
    assert world.states == {}


def test_ttl_drains_no_model_that_is_in_use():
    world = Simulation(spec("a", ttl=10))
    world.load("a")
    world.send(m.SchedulerEvent())
    world.wait(1000)
    assert set(world.answers.values()) == {"admitted"}


def test_a_request_that_comes_as_the_ttl_runs_out_is_served():
    world = Simulation(spec("a", ttl=10))
    world.use("a")
    world.now += 100
    assert world.answers[world.ask("a")] == "admitted"


def test_a_turn_follows_the_time_that_the_last_load_took():
    world = Simulation(spec("a", can_sleep=False), spec("b"))
    world.ask("a")
    world.wait(20)
    world.finish("a")
    world.ask("b")
    world.wait(79)
    assert world.answers[world.ask("a")] == "admitted"
    world.wait(2)
    assert world.ask("a") not in world.answers


def test_a_slow_first_start_does_not_lengthen_the_turn_of_a_model_that_sleeps():
    world = Simulation(spec("a"), spec("b"))
    world.ask("a")
    world.wait(100)
    world.finish("a")
    world.ask("b")
    world.wait(5)
    assert world.ask("a") not in world.answers


def test_a_model_that_is_starting_is_the_last_to_be_evicted():
    world = Simulation(spec("sleeper", 40), spec("idle", 40), spec("slow", 40))
    world.use("sleeper", "idle")
    world.ask("sleeper", m.UnloadOrdered)
    world.finish("sleeper")
    world.ask("slow")
    world.ask("sleeper")
    assert world.states["idle"] == "sleeping"


def test_nobody_is_evicted_for_memory_that_a_stop_is_about_to_free():
    world = Simulation(spec("a", 40), spec("b", 40, can_sleep=False), spec("c", 40))
    world.use("a", "b")
    world.ask("b", m.UnloadOrdered)
    world.ask("c")
    assert world.states["a"] == "ready"


def test_a_drain_goes_on_while_a_small_model_starts_ahead():
    world = Simulation(spec("busy"), spec("first"), spec("later", 10))
    world.load("busy")
    world.wait(10)
    world.ask("first")
    world.ask("later")
    assert world.states["later"] == "starting"
    assert world.ask("busy") not in world.answers


def test_a_later_model_that_needs_an_eviction_of_its_own_waits_its_turn():
    world = Simulation(spec("idle", 40), spec("busy", 50), spec("first", 62), spec("later", 20))
    world.use("idle")
    world.load("busy")
    world.ask("first")
    world.ask("later")
    assert world.states["idle"] == "ready"
