"""Drives a scheduler with made-up events and times."""

from sparkserve.core.errors import SparkserveError
from sparkserve.gateway.scheduling import messages as m
from sparkserve.gateway.scheduling.scheduler import Scheduler

ROOM = 100
DIED = SparkserveError("It died.", "", code="engine-died")
FINISHING = {
    "downloading": m.Downloaded,
    "starting": m.Ready,
    "waking": m.Ready,
    "sleeping": m.Asleep,
    "stopping": m.Ended,
}


def spec(name, awake=60, **more):
    usual = {"gpus": (0,), "asleep_bytes": 5, "can_sleep": True, "least_bytes": awake // 2, "return_seconds": 1}
    return m.Spec(name=name, awake_bytes=awake, **usual | more)


class Simulation:
    """Answers each Measure at once, and leaves every other piece of work for the test to finish."""

    def __init__(self, *specs, queue_limit=256, drain_seconds=600):
        self.scheduler = Scheduler(queue_limit, drain_seconds)
        self.now, self.deadline, self.tickets = 0.0, float("inf"), 0
        self.real_room = {0: ROOM, 1: ROOM}
        self.effects, self.answers = [], {}
        self.configure(*specs)

    def send(self, event):
        step = self.scheduler.handle(event, self.now)
        self.deadline = step.deadline
        self.effects += step.effects
        for effect in step.effects:
            if isinstance(effect, m.Admit | m.Refuse):
                assert effect.ticket not in self.answers, "a second answer"
            if isinstance(effect, m.Admit | m.Refuse | m.Cut):
                self.answers[effect.ticket] = "admitted" if isinstance(effect, m.Admit) else effect.refusal.code
        for effect in step.effects:
            if isinstance(effect, m.Measure):
                self.measure(effect)

    def measure(self, effect):
        self.send(m.Measured({gpu: self.real_room[gpu] for gpu in effect.held}))

    def configure(self, *specs):
        self.send(m.Configured({0: ROOM, 1: ROOM}, specs))

    def ask(self, name, event=m.Requested, **more):
        self.tickets += 1
        self.send(event(self.tickets, name, **more))
        return self.tickets

    def leave(self, ticket):
        self.send(m.Left(ticket))

    def finish(self, *names):
        for name in names:
            self.send(FINISHING[self.states[name]](name))

    def wait(self, seconds):
        """Time passes, and the scheduler is called only when it has asked to be."""
        end = self.now + seconds
        while self.deadline <= end:
            self.now = self.deadline
            self.send(m.SchedulerEvent())
        self.now = end

    def load(self, name):
        """Loads a model, and gives the ticket of a request that is then in flight."""
        ticket = self.ask(name)
        while ticket not in self.answers:
            self.finish(*[each for each, state in self.states.items() if state in FINISHING])
            self.wait(0.1)
        return ticket

    def use(self, *names):
        """Each in turn serves a request, and is then idle."""
        for name in names:
            self.leave(self.load(name))
            self.wait(3)

    @property
    def states(self):
        return {name: model.state for name, model in self.scheduler.models.items() if not model.is_loan}

    def list_entered(self, name):
        return [each.state for each in self.effects if isinstance(each, m.Enter) and each.name == name]
