"""A hundred thousand random events, with work that takes time and sometimes fails."""

import heapq
import itertools
import random
from collections import Counter

import pytest

from sparkserve.gateway.scheduling import messages as m
from support.simulation import DIED, FINISHING, ROOM, Simulation, spec

SEEDS, EVENTS = 10, 10_000
LONGEST_WAIT_SECONDS = 1500  # each of the seven models ahead may start, have its turn and drain
SPECS = [
    spec("home", 15, resident=True, can_sleep=False),
    spec("a", 35, ttl=20),
    spec("b", 35, can_sleep=False, is_on_disk=False),
    spec("c", 45),
    spec("large", 80),
    spec("wide", 50, gpus=(0, 1)),
    spec("d", 60, gpus=(1,), ttl=5, can_sleep=False),
    spec("e", 30, gpus=(1,)),
]


class RandomWorld(Simulation):
    """Keeps its own account of the engines and the tickets, from the effects alone."""

    def __init__(self, seed):
        self.dice, self.agenda, self.order = random.Random(seed), [], itertools.count()
        self.engines, self.held, self.awake, self.work, self.loans = {}, {}, {}, {}, {}
        self.asked, self.waits, self.count = {}, [], 0
        super().__init__(*SPECS, drain_seconds=60)

    def later(self, seconds, action):
        heapq.heappush(self.agenda, (self.now + self.dice.uniform(0, seconds), next(self.order), action))

    def measure(self, effect):
        self.later(0.05, lambda: super(RandomWorld, self).measure(effect))

    def send(self, event):
        self.count += 1
        self.effects = []
        super().send(event)
        for effect in self.effects:
            if isinstance(effect, m.Enter):
                self.enter(effect)
            elif isinstance(effect, m.Admit | m.Refuse):
                self.answer(effect)
        for gpu in (0, 1):
            assert sum(count for gpus, count in self.held.values() if gpu in gpus) <= ROOM

    def enter(self, effect):
        name, state = effect.name, effect.state
        gpus = next(each.gpus for each in SPECS if each.name == name)
        self.engines[name], self.work[name] = state, effect
        if state == "starting":
            assert name not in self.held
            self.awake[name] = effect.granted_bytes
            self.later(5, lambda: self.report(effect, m.Profiling(name, self.dice.random() < 0.8)))
        if state in ("starting", "waking", "asleep"):
            self.held[name] = gpus, 5 if state == "asleep" else self.awake[name]
        if state in ("stopped", "failed"):
            self.held.pop(name, None)
        if state in FINISHING:
            faults = [m.Ended(name, DIED, is_out_of_memory=self.dice.random() < 0.5)]
            faults += [m.SleepFailed(name, DIED)] if state in ("sleeping", "waking") else []
            outcome = self.dice.choice(faults) if self.dice.random() < 0.03 else FINISHING[state](name)
            self.later(20 if state in ("starting", "downloading") else 2, lambda: self.report(effect, outcome))

    def report(self, work, event):
        if self.work[event.name] is work:
            self.send(event)

    def answer(self, effect):
        ticket = effect.ticket
        name, since = self.asked.pop(ticket)
        self.waits.append(self.now - since)
        if isinstance(effect, m.Admit) and name:
            assert self.engines[name] == "ready"
        if isinstance(effect, m.Admit) and ticket in self.loans:
            self.held[ticket] = (0,), self.scheduler.models[ticket].held_bytes
        self.later(200 if self.dice.random() < 0.01 else 5, lambda: self.leave(ticket))

    def leave(self, ticket):
        self.asked.pop(ticket, None)
        self.held.pop(ticket, None)
        super().leave(ticket)

    def act(self):
        dice, name, ticket = self.dice, self.dice.choice(SPECS).name, self.tickets + 1
        (what,) = dice.choices(
            ["ask", "impatient", "unload", "die", "hang", "edit", "shrink", "borrow"], [80, 12, *[1] * 6]
        )
        if what in ("ask", "impatient"):
            self.asked[ticket] = name, self.now
            self.ask(name)
        if what == "impatient":
            self.later(10, lambda: self.leave(ticket))
        if what == "unload":
            self.asked[ticket] = None, self.now
            self.ask(name, m.UnloadOrdered, restarts=dice.random() < 0.5)
        if what == "borrow":
            self.asked[ticket], self.loans[ticket] = (None, self.now), True
            self.ask(m.Footprint(name="tune", gpus=(0,), awake_bytes=50), m.Borrowed)
        if what in ("die", "hang") and self.engines.get(name) in ("ready", "asleep"):
            self.send(m.Ended(name, DIED) if what == "die" else m.Broke(name))
        if what == "edit":
            kept = [each for each in SPECS if each.name != name or dice.random() < 0.5]
            self.configure(*(m.Spec(**vars(each) | {"launch": each.name == name}) for each in kept))
            self.later(30, lambda: self.configure(*SPECS))
        if what == "shrink":
            self.real_room[0] = dice.randint(20, 90)
            self.later(60, lambda: self.real_room.update({0: ROOM}))

    def run_until(self, end):
        while (due := min(self.deadline, self.agenda[0][0] if self.agenda else end, end)) < end:
            self.now = due
            if self.agenda and self.agenda[0][0] == due:
                heapq.heappop(self.agenda)[2]()
            else:
                self.send(m.SchedulerEvent())
        self.now = end


@pytest.mark.parametrize("seed", range(SEEDS))
def test_memory_is_never_promised_twice_and_each_request_gets_one_answer_in_time(seed):
    world = RandomWorld(seed)
    while world.count < EVENTS:
        world.act()
        world.run_until(world.now + world.dice.expovariate(1 / (0.3 + seed)))
    world.run_until(world.now + LONGEST_WAIT_SECONDS)
    assert world.asked == {}
    assert max(world.waits) < LONGEST_WAIT_SECONDS
    assert Counter(world.answers.values()).most_common(1)[0][0] == "admitted"
