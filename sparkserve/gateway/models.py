"""One model behind the gateway: its state, its queue, and the changes between its states.

    stopped ─> starting ─> ready ─> sleeping ─> asleep ─> waking ─> ready
                  └─> failed <─┘        ready or asleep ─> stopping ─> stopped

Only the scheduler begins a change, and one at a time. An engine's death is the one change that comes by itself.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import aiohttp

from sparkserve.core import events
from sparkserve.core.errors import SparkserveError
from sparkserve.gateway.engine import RunningEngine, run_in_thread
from sparkserve.gateway.errors import Refusal
from sparkserve.gateway.history import History, Usage
from sparkserve.sharing import swap_costs
from sparkserve.sharing.allotments import Allotment
from sparkserve.startup import provide
from sparkserve.startup.start import StartOptions

State = Literal["stopped", "starting", "ready", "sleeping", "asleep", "waking", "stopping", "failed"]

_LONGEST_PAUSE_SECONDS = 300
_SOUND_SECONDS = 60  # of serving, after which earlier failures are forgotten
_PATIENT_SECONDS = 10  # requests wait out a pause up to this long, and are refused during a longer one


@dataclass(frozen=True)
class Surroundings:
    """What all the models of a gateway share."""

    url: str
    http: aiohttp.ClientSession
    how: StartOptions
    history: History
    on_change: Callable[[], None]
    queue_limit: int
    hang_seconds: float


class Model(events.Reporter):
    def __init__(self, seat: Allotment, around: Surroundings) -> None:
        self.seat = seat  # the next start's; a running engine keeps its own
        self.state: State = "stopped"
        self.phase = ""
        self.engine: RunningEngine | None = None
        self.usage = Usage()
        self.failure: SparkserveError | None = None
        self.retry_at = 0.0
        self.in_flight = 0
        self.last_used = self.ready_since = self.last_progress = time.monotonic()
        self.return_seconds = swap_costs.estimate_cost(seat).return_seconds
        self.draining = False  # new requests wait, so that those in flight come to an end
        self.preloads = seat.resident  # it is to be ready though no request waits
        self.order: Literal["unload", "stop"] | None = None
        self.is_provided = False
        self._around = around
        self._waiters: deque[tuple[float, asyncio.Future[RunningEngine]]] = deque()
        self._providing: asyncio.Task[None] | None = None
        self._failures = 0
        self._may_sleep = True

    @property
    def name(self) -> str:
        return self.seat.name

    @property
    def queued(self) -> int:
        return len(self._waiters)

    @property
    def waiting_since(self) -> float | None:
        return self._waiters[0][0] if self._waiters else None

    @property
    def held_seat(self) -> Allotment:
        """The seat as the scheduler must count it now."""
        seat = replace(self.engine.seat, alone=self.seat.alone) if self.engine else self.seat
        return seat if self._may_sleep else replace(seat, level=0)

    async def acquire(self) -> RunningEngine:
        """Wait until it is ready, whatever its state, and count one more request in flight. Call `release` after."""
        pause = self.retry_at - time.monotonic()
        if self.state == "failed" and self.failure and pause > _PATIENT_SECONDS:
            raise Refusal.from_failure(self.failure, retry_seconds=pause)
        if self.queued >= self._around.queue_limit:
            message = f"{self.queued} requests already wait for {self.name}, which is {self.state}."
            raise Refusal(429, "queue-full", f"{message} Try again shortly.", retry_seconds=self.return_seconds)
        entry = time.monotonic(), asyncio.get_running_loop().create_future()
        self._waiters.append(entry)
        self.admit()
        if not entry[1].done():
            self._around.on_change()
        try:
            engine: RunningEngine = await entry[1]
        except asyncio.CancelledError:
            if entry in self._waiters:
                self._waiters.remove(entry)
            elif not entry[1].cancelled() and not entry[1].exception():  # it was admitted in the same moment
                self.release()
            raise
        return engine

    def release(self) -> None:
        self.in_flight -= 1
        self.last_used = time.monotonic()
        if self.draining and not self.in_flight:
            self._around.on_change()

    def admit(self) -> None:
        """Let the waiting requests through, if it is ready for them."""
        while self._waiters and self.engine and self.state == "ready" and not self.draining:
            if not (waiter := self._waiters.popleft()[1]).done():
                if not self.in_flight:
                    self.last_progress = time.monotonic()
                self.in_flight += 1
                waiter.set_result(self.engine)

    def refuse_waiting(self, refusal: Refusal) -> None:
        while self._waiters:
            if not (waiter := self._waiters.popleft()[1]).done():
                waiter.set_exception(refusal.with_traceback(None))

    def reseat(self, seat: Allotment) -> None:
        """Its entry has changed, so what was learned of the old one no longer holds."""
        self.seat, self.is_provided, self._may_sleep = seat, False, True
        self._failures, self.retry_at = 0, 0
        self.preloads |= seat.resident
        self.order = "stop" if self.engine or self.state == "starting" else None

    def provide(self) -> None:
        """Fetch what it needs in the background. That takes no memory, so nobody gives way or waits for it."""
        if not self._providing or self._providing.done():
            self._providing = asyncio.create_task(self._provide())

    async def ensure_ready(self) -> None:
        """Start it or wake it, as its state calls for. A failure goes to the requests that wait."""
        if self.state == "asleep":
            await self._wake()
        if self.state in ("stopped", "failed"):
            await self._start()

    async def give_way(self, *, stop: bool) -> None:
        """Call it with nothing in flight."""
        engine = self.engine
        if engine and self.state == "ready" and self.held_seat.level and not stop:
            self._enter("sleeping")
            try:
                await engine.sleep(self._around.http)
            except SparkserveError as error:
                await self._abandon_sleep(engine, error)
            if engine is self.engine:
                self._enter("asleep")
        elif engine and (stop or self.state != "asleep"):
            self._enter("stopping")
            await self._end(engine)

    async def condemn(self, engine: RunningEngine, error: SparkserveError) -> None:
        """End an engine that is alive but of no use. It then counts as one that died."""
        if engine is self.engine and self.state == "ready":
            self._enter("stopping")
            engine.failure = await engine.add_logged_cause(error)
            await self._end(engine)

    def report(self, event: events.Event) -> None:
        """Called from the thread of a start."""
        match event:
            case events.StepBegan(name) | events.TransferBegan(name):
                self.phase = name
            case events.Noticed(findings) | events.Planned(findings=findings):
                self._around.history.note_findings(self.name, findings)

    async def _provide(self) -> None:
        seat = self.seat
        try:
            await run_in_thread(lambda: provide.provide_model(seat.model, self, install=False, force=False))
            self.is_provided = seat.model is self.seat.model
        except Exception as error:
            self._fail_start(error)
        self.phase = ""
        self._around.on_change()

    async def _start(self) -> None:
        around, seat, began = self._around, self.seat, time.monotonic()
        self._enter("starting")
        try:
            engine = await run_in_thread(lambda: RunningEngine(seat, around.how, self, around.url, around.hang_seconds))
        except Exception as error:
            self._fail_start(error)
            return
        self.engine = engine
        engine.watch()
        engine.ended.add_done_callback(lambda _: self._notice_end(engine))
        if not self.held_seat.level:
            self.return_seconds = time.monotonic() - began
        self._become_ready()

    async def _wake(self) -> None:
        engine, began = self.engine, time.monotonic()
        assert engine
        self._enter("waking")
        try:
            await engine.wake(self._around.http)
        except SparkserveError as error:
            await self._abandon_sleep(engine, error)
        if engine is self.engine:
            self.return_seconds = time.monotonic() - began
            self._become_ready()

    async def _abandon_sleep(self, engine: RunningEngine, error: SparkserveError) -> None:
        """An engine that sleep has harmed is stopped, and its successors are never put to sleep."""
        if await engine.is_healthy(self._around.http):
            self._may_sleep = False
        else:
            await engine.wait_for_death()
        if engine is self.engine:
            self.failure = error
            self._around.history.note_failure(self.name, error)
            await self._end(engine)

    async def _end(self, engine: RunningEngine) -> None:
        await engine.stop()
        self._notice_end(engine)

    def _notice_end(self, engine: RunningEngine) -> None:
        if engine is not self.engine:
            return
        error, was, self.engine = engine.failure, self.state, None
        if not error:
            self._enter("stopped")
            return
        if time.monotonic() - self.ready_since > _SOUND_SECONDS:
            self._failures = 0
        self.preloads = self.seat.resident or was in ("ready", "stopping")
        self._fail(error)

    def _fail_start(self, error: Exception) -> None:
        if not isinstance(error, SparkserveError):
            error = SparkserveError(f"{self.name} could not be started: {error!r}.", "See: sparkserve logs gateway")
        self.preloads = self.seat.resident and error.code != "stopped"
        self._failures = max(self._failures, 1)  # only an engine that had worked is restarted at once
        self._fail(error)
        self.refuse_waiting(Refusal.from_failure(error, retry_seconds=self.retry_at - time.monotonic()))

    def _fail(self, error: SparkserveError) -> None:
        pause = min(2 ** min(self._failures, 10) - 1, _LONGEST_PAUSE_SECONDS)
        self.failure, self._failures, self.retry_at = error, self._failures + 1, time.monotonic() + pause
        self._around.history.note_failure(self.name, error)
        self._enter("failed")
        if pause > _PATIENT_SECONDS:
            self.refuse_waiting(Refusal.from_failure(error, retry_seconds=pause))

    def _become_ready(self) -> None:
        self.ready_since = self.last_used = time.monotonic()
        self.preloads = False
        self._enter("ready")
        self.admit()

    def _enter(self, state: State) -> None:
        self.state, self.phase = state, ""
        self._around.history.note(f"{self.name} is {state}.")
        self._around.on_change()
