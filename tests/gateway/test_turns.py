"""The scheduler's rules for keys that share a model."""

from sparkserve.gateway.scheduling import messages as m
from support.simulation import DIED, Simulation, spec


def flood(world, key, count, name="a"):
    return [world.ask(name, key=key) for _ in range(count)]


def list_admitted(world):
    return [ticket for ticket, answer in world.answers.items() if answer == "admitted"]


def test_a_newcomer_is_served_before_the_rest_of_a_flood():
    world = Simulation(spec("a", seats=2))
    many = flood(world, "ann", 202)
    world.finish("a")
    other = world.ask("a", key="bob")
    world.leave(many[0])
    assert list_admitted(world) == [*many[:2], other]


def test_keys_take_one_seat_in_turn():
    world = Simulation(spec("a", seats=1))
    keys = {ticket: key for key in "xyz" for ticket in flood(world, key, 3)}
    world.finish("a")
    for _ in range(8):
        world.leave(list_admitted(world)[-1])
    assert "".join(map(keys.get, list_admitted(world))) == "xyzxyzxyz"


def test_a_key_of_long_requests_does_not_come_to_hold_every_seat():
    world = Simulation(spec("a", seats=4))
    long, _ = flood(world, "ann", 9), flood(world, "bob", 9)
    world.finish("a")
    for _ in range(5):
        world.leave([each for each in list_admitted(world) if each not in long][-1])
    assert [each for each in list_admitted(world) if each in long] == long[:2]


def test_one_key_cannot_fill_the_queue_against_another():
    world = Simulation(spec("a"), queue_limit=2)
    many, other = flood(world, "ann", 3), world.ask("a", key="bob")
    world.finish("a")
    assert (world.answers[many[2]], world.answers[other]) == ("queue-full", "admitted")


def test_a_wait_for_a_seat_is_never_refused():
    world = Simulation(spec("a", seats=1), queue_limit=2)
    world.use("a")
    flood(world, "ann", 9)
    assert "queue-full" not in world.answers.values()


def test_requests_without_a_key_do_not_wait_for_a_seat():
    world = Simulation(spec("a", seats=1))
    seated, others = world.ask("a", key="ann"), flood(world, None, 3)
    world.finish("a")
    assert set(list_admitted(world)) == {seated, *others}


def test_a_backlog_does_not_bring_its_model_back_before_the_one_that_evicted_it():
    world = Simulation(spec("a", seats=1), spec("b"))
    world.use("b", "a")
    many = flood(world, "ann", 9)
    world.wait(10)
    world.ask("b", key="bob")
    world.leave(many[0])
    world.finish("a")
    assert world.states == {"a": "asleep", "b": "waking"}


def test_the_seats_of_an_engine_that_died_are_free_for_its_next_start():
    world = Simulation(spec("a", seats=1))
    many = flood(world, "ann", 3)
    world.finish("a")
    world.send(m.Ended("a", DIED))
    world.finish("a")
    world.leave(many[0])
    assert list_admitted(world) == many[:2]


def test_a_key_whose_last_request_has_left_takes_no_turn():
    world = Simulation(spec("a"))
    world.leave(world.ask("a", key="ann"))
    other = world.ask("a", key="bob")
    world.finish("a")
    assert list_admitted(world) == [other]
