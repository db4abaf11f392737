"""One model's state and queue, and each change between its states.

stopped ─> (downloading) ─> starting ─> ready ─> sleeping ─> asleep ─> waking ─> ready
any but stopped ─> stopping ─> stopped, or ─> failed, which is stopped with a backoff
"""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

from sparkserve.core.errors import SparkserveError
from sparkserve.gateway.errors import Refusal
from sparkserve.gateway.scheduling.messages import Admit, Cut, Effect, Enter, Failed, Refuse, Spec, State, Swap, Ticket
from sparkserve.gateway.scheduling.turns import Turns

_LONGEST_BACKOFF_SECONDS = 300
_SHORT_BACKOFF_SECONDS = 10  # requests wait out a backoff up to this long, and are refused during a longer one
_HEALTHY_SECONDS = 60  # of serving, after which earlier failures are forgotten
_TURN_FACTOR = 4  # so that busy models spend most of their time serving, and not swapping
_SHORTEST_TURN_SECONDS, _LONGEST_TURN_SECONDS = 2, 120
_SHORTEST_IDLE_SECONDS, _LONGEST_IDLE_SECONDS = 0.05, 2


@dataclass
class Reaction:
    """The scheduler's answer to one event."""

    now: float
    effects: list[Effect] = field(default_factory=list)
    deadline: float = math.inf  # when it must be called again, even if nothing happens

    def has_reached(self, time: float) -> bool:
        """Return True if that time has come, and otherwise ask to be called then."""
        if time > self.now:
            self.deadline = min(self.deadline, time)
        return time <= self.now


@dataclass(eq=False)
class Model:
    spec: Spec  # for its next start
    running: Spec  # as its engine was started
    state: State = "stopped"
    held_bytes: int = 0
    waiting: dict[Ticket, float] = field(default_factory=dict)  # with the time of each, the oldest first
    in_flight: set[Ticket] = field(default_factory=set)
    turns: Turns = field(default_factory=Turns)
    unloaders: set[Ticket] = field(default_factory=set)  # orders that wait for it to be unloaded
    order: Literal["unload", "stop"] | None = None
    preloads: bool = False  # it is to be loaded though no request waits
    draining_since: float | None = None  # new requests wait, so that those in flight come to an end
    yielded_at: float = -math.inf  # when it last began to drain
    is_loan: bool = False  # it has no engine, and stands for memory that another command has borrowed
    is_removed: bool = False
    is_downloaded: bool = False
    is_profiling: bool = False
    was_disturbed: bool = False  # another model moved while it profiled, so none may during its next start
    ran_out_of_memory: bool = False  # so its next start gets its GPUs to itself
    sleep_is_harmful: bool = False
    failure: SparkserveError | None = None
    failures: int = 0
    retry_at: float = -math.inf
    ready_since: float = 0
    last_used: float = 0
    return_seconds: float = 0
    load_began: float = 0
    evicted: tuple[str, ...] = ()  # to make room for the load that it waits for

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def is_down(self) -> bool:
        return self.state in ("stopped", "failed")

    @property
    def is_serving(self) -> bool:
        return self.state == "ready" and self.draining_since is None

    @property
    def is_wanted(self) -> bool:
        return bool(self.waiting) or self.spec.resident

    @property
    def is_evictable(self) -> bool:
        return not self.spec.resident or bool(self.order)

    @property
    def footprint(self) -> Spec:
        """The spec that counts now: its engine's, or else that of its next start."""
        return self.spec if self.is_down else self.running

    def take_spec(self, spec: Spec) -> None:
        """Take up an entry. If its launch has changed, stop the engine and forget what was learned of it."""
        if spec.launch != self.spec.launch:
            self.order, self.preloads = "stop", spec.resident
            self.is_downloaded = self.sleep_is_harmful = False
            self.failures, self.retry_at, self.return_seconds = 0, -math.inf, spec.return_seconds
        elif spec.resident and (self.is_removed or not self.spec.resident):
            self.preloads = self.is_removed or self.state != "ready"
        self.spec, self.is_removed = spec, False

    def remove(self, refusal: Refusal, reaction: Reaction) -> None:
        self.is_removed, self.order, self.preloads = True, "stop", False
        self.refuse_waiting(refusal, reaction)

    def enqueue(self, ticket: Ticket, key: str | None, queue_limit: int, reaction: Reaction) -> None:
        """Queue a request. Each key has a limit of its own, and none while it waits only for a seat."""
        backoff = self.retry_at - reaction.now
        if self.failure and backoff > _SHORT_BACKOFF_SECONDS:
            reaction.effects.append(Refuse(ticket, Refusal.from_failure(self.failure, retry_seconds=backoff)))
        elif not self.is_serving and self.turns.count_waiting(key) >= queue_limit:
            message = f"{queue_limit} requests already wait for {self.name}, which is {self.state}. Try again shortly."
            reaction.effects.append(
                Refuse(ticket, Refusal(429, "queue-full", message, retry_seconds=self.return_seconds))
            )
        else:
            self.waiting[ticket] = reaction.now
            self.turns.join(ticket, key)

    def release(self, ticket: Ticket, reaction: Reaction) -> None:
        self.waiting.pop(ticket, None)
        self.turns.leave(ticket)
        self.unloaders.discard(ticket)
        if ticket in self.in_flight:
            self.in_flight.remove(ticket)
            self.last_used = reaction.now

    def admit_waiting(self, reaction: Reaction) -> None:
        for ticket in self.turns.take_admitted(self.running.seats) if self.waiting else ():
            reaction.effects.append(Admit(ticket))
            self.in_flight.add(ticket)
            del self.waiting[ticket]

    def refuse_waiting(self, refusal: Refusal, reaction: Reaction) -> None:
        reaction.effects += (Refuse(ticket, refusal) for ticket in self.waiting)
        self._drop(self.waiting)

    def cut_in_flight(self, refusal: Refusal, reaction: Reaction) -> None:
        reaction.effects += (Cut(ticket, refusal) for ticket in self.in_flight)
        self._drop(self.in_flight)

    def has_had_its_turn(self, reaction: Reaction) -> bool:
        """Return True if it may be evicted. A busy model first serves for a few times as long as its load takes."""
        if self.state in ("starting", "waking"):
            return not self.is_wanted
        turn = min(max(_TURN_FACTOR * self.return_seconds, _SHORTEST_TURN_SECONDS), _LONGEST_TURN_SECONDS)
        # A client that sends its next request at once has not gone idle.
        idle = min(max(self.return_seconds / 20, _SHORTEST_IDLE_SECONDS), _LONGEST_IDLE_SECONDS)
        is_idle = not self.in_flight and reaction.has_reached(self.last_used + idle)
        return is_idle or reaction.has_reached(self.ready_since + turn)

    def has_expired(self, reaction: Reaction) -> bool:
        is_idle = self.state == "ready" and not self.in_flight and not self.waiting
        return bool(is_idle and self.spec.ttl and reaction.has_reached(self.last_used + self.spec.ttl))

    def load(self, granted_bytes: int, reaction: Reaction) -> None:
        """Wake it, or start it with this much memory."""
        self.held_bytes, self.load_began = granted_bytes, reaction.now
        if self.state == "asleep":
            self.enter("waking", reaction)
            return
        can_sleep = self.spec.can_sleep and not self.sleep_is_harmful
        self.running = replace(self.spec, awake_bytes=granted_bytes, can_sleep=can_sleep)
        if self.is_loan:
            self.state = "ready"
        else:
            self.enter("starting", reaction)
            self.is_profiling = self.was_disturbed

    def become_ready(self, can_sleep: bool, reaction: Reaction) -> None:
        self.running = replace(self.running, can_sleep=self.running.can_sleep and can_sleep)
        by: Literal["start", "wake"] = "start" if self.state == "starting" else "wake"
        seconds = reaction.now - self.load_began
        self.return_seconds = self.spec.return_seconds if by == "start" and self.running.can_sleep else seconds
        reaction.effects.append(Swap(self.name, by, self.evicted, seconds))
        self.ready_since = self.last_used = reaction.now
        self.preloads = self.was_disturbed = self.ran_out_of_memory = False
        self.evicted = ()
        self.enter("ready", reaction)

    def end(self, error: SparkserveError | None, reaction: Reaction) -> None:
        """Note that its download, start or engine is over, and after a failure back off."""
        was, self.held_bytes = self.state, 0
        self._drop(self.in_flight)
        never_ran = was in ("downloading", "starting")
        if not error:
            self.enter("stopped", reaction)
            if never_ran:
                self.preloads = False
                self.refuse_waiting(Refusal(503, "stopped", f"{self.name} was stopped before it was ready."), reaction)
            return
        if never_ran:
            self.failures = max(self.failures, 1)  # only an engine that had worked is restarted at once
        elif reaction.now - self.ready_since > _HEALTHY_SECONDS:
            self.failures = 0
        self.preloads = not self.order and (self.spec.resident or was == "ready" or (self.preloads and not never_ran))
        self.fail(error, reaction, refuses_all=never_ran)

    def fail(self, error: SparkserveError, reaction: Reaction, *, refuses_all: bool) -> None:
        backoff = min(2 ** min(self.failures, 10) - 1, _LONGEST_BACKOFF_SECONDS)
        self.failure, self.failures, self.retry_at = error, self.failures + 1, reaction.now + backoff
        self.ran_out_of_memory = False
        reaction.effects.append(Failed(self.name, error))
        self.enter("failed", reaction)
        if refuses_all or backoff > _SHORT_BACKOFF_SECONDS:
            self.refuse_waiting(Refusal.from_failure(error, retry_seconds=backoff), reaction)

    def enter(self, state: State, reaction: Reaction) -> None:
        self.state, self.is_profiling, self.draining_since = state, False, None
        reaction.effects.append(Enter(self.name, state, self.held_bytes if state == "starting" else 0))

    def _drop(self, tickets: dict[Ticket, float] | set[Ticket]) -> None:
        for ticket in tickets:
            self.turns.leave(ticket)
        tickets.clear()
