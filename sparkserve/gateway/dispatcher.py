"""Runs the scheduler on the event loop: it passes on each event, and carries out the effects."""

import asyncio
import contextlib
import itertools
import math
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from sparkserve.core.background import run_in_thread
from sparkserve.core.errors import SparkserveError
from sparkserve.core.planned import PlannedModel
from sparkserve.gateway import memory
from sparkserve.gateway.errors import Refusal
from sparkserve.gateway.history import History
from sparkserve.gateway.runs import EngineSetup, Run, Send
from sparkserve.gateway.scheduling import messages
from sparkserve.gateway.scheduling.messages import SchedulerEvent, Ticket
from sparkserve.gateway.scheduling.scheduler import Scheduler
from sparkserve.sharing.allotments import Allotment, Division

_RETURNING_SECONDS = 30  # within which a stopped engine has given back its memory


class Tenant(Protocol):
    """An entry that takes its turn in this machine's memory."""

    @property
    def spec(self) -> messages.Spec: ...

    def create_run(self, setup: EngineSetup, history: History, send: Send) -> Run: ...


@dataclass
class _Holder:
    """The task that holds a ticket."""

    admitted: asyncio.Future[None]
    timeout: asyncio.Timeout  # brought forward to interrupt it
    cut_by: Refusal | None = None


class Dispatcher:
    def __init__(self, scheduler: Scheduler, setup: EngineSetup, history: History) -> None:
        self.scheduler, self.history = scheduler, history
        self.division = Division({}, {})  # for the next start of each model
        self.engines: dict[str, Run] = {}  # the latest of each model, which may have ended
        self._setup = setup
        self._tenants: dict[str, Tenant] = {}
        self._stopped_at = -math.inf
        self._loop = asyncio.get_running_loop()
        self.crashed: asyncio.Future[None] = self._loop.create_future()  # it gets the exception of a task of ours
        self._tickets = itertools.count()
        self._holders: dict[Ticket, _Holder] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._is_empty = asyncio.Event()

    def send(self, event: SchedulerEvent) -> None:
        reaction = self.scheduler.handle(event, self._loop.time())
        if self._timer:
            self._timer.cancel()
        self._timer = (
            self._loop.call_at(reaction.deadline, self.send, SchedulerEvent()) if reaction.deadline < math.inf else None
        )
        for effect in reaction.effects:
            self._carry_out(effect)
        if not self.scheduler.models:
            self._is_empty.set()

    def configure(self, division: Division, tenants: Sequence[Tenant]) -> None:
        self.division, self._tenants = division, {each.spec.name: each for each in tenants}
        self.send(messages.Configured(division.room, [each.spec for each in tenants]))
        is_quiet = all(model.state != "starting" for model in self.scheduler.models.values())  # or that start makes it
        if is_quiet and (spare := self._setup.start_options.spare) and (model := self._guess_next_start()):
            self._spawn(run_in_thread(lambda: spare.make(model)))

    @contextlib.asynccontextmanager
    async def hold(self, build_event: Callable[[Ticket], SchedulerEvent]) -> AsyncIterator[None]:
        """Wait for a new ticket to be admitted, and hold it for the block. A refusal or a cut raises a Refusal."""
        ticket, holder = next(self._tickets), _Holder(self._loop.create_future(), asyncio.timeout(None))
        self._holders[ticket] = holder
        try:
            async with holder.timeout:
                self.send(build_event(ticket))
                await holder.admitted
                yield
        except TimeoutError as error:
            raise holder.cut_by or error from None
        finally:
            del self._holders[ticket]
            self.send(messages.Left(ticket))

    def close(self, drain_seconds: float) -> None:
        """Take no more requests, and stop each engine once those in flight have ended or have had this long."""
        self._is_empty.clear()
        self.send(messages.Closing(drain_seconds))

    async def wait_until_closed(self) -> None:
        await self._is_empty.wait()

    def expect_freed_memory(self) -> None:
        """Note that an engine has just ended, so that the next measuring waits for its memory to come back."""
        self._stopped_at = self._loop.time()

    def get_state(self, name: str) -> messages.State:
        return model.state if (model := self.scheduler.models.get(name)) else "stopped"

    def list_running(self) -> dict[str, Allotment]:
        """Return the allotments of the models that hold memory, by name."""
        holding = [name for name, model in self.scheduler.models.items() if model.held_bytes]
        return {name: run.allotment for name, run in self.engines.items() if name in holding and run.allotment}

    def admits_at_once(self, name: str, key: str | None) -> bool:
        model = self.scheduler.models.get(name)
        return bool(model and model.is_serving and (key is None or model.turns.has_seat(model.running.seats)))

    def describe_wait(self, name: str) -> str:
        """Say what a request for this model is waiting for."""
        model = self.scheduler.models.get(name)
        if not model or model.state not in ("downloading", "starting", "waking"):
            return f"{name} is waiting for its turn"
        return f"{name} is {model.state}: {self.engines[name].phase}".removesuffix(": ")

    def _carry_out(self, effect: messages.Effect) -> None:
        match effect:
            case messages.Admit(ticket) if not self._holders[ticket].admitted.done():
                self._holders[ticket].admitted.set_result(None)
            case messages.Refuse(ticket, refusal) if not self._holders[ticket].admitted.done():
                self._holders[ticket].admitted.set_exception(refusal.with_traceback(None))
            case messages.Cut(ticket, refusal):
                self._holders[ticket].cut_by = refusal
                self._holders[ticket].timeout.reschedule(self._loop.time())
            case messages.Measure(held):
                self._spawn(self._measure(held))
            case messages.Enter(name, state, granted_bytes):
                self.history.note(f"{name} is {state}.")
                self._begin_work(name, state, granted_bytes)
            case messages.Rehearse(name):
                self._spawn(self.engines[name].rehearse())
            case messages.EndRehearsal(name):
                self.engines[name].end_rehearsal()
            case messages.Failed(name, error):
                self.history.note_failure(name, error)
                self.history.note_failed_run(name, self.engines[name].progress.began)
            case messages.Swap():
                self.history.note_swap(effect)

    def _begin_work(self, name: str, state: messages.State, granted_bytes: int) -> None:
        if state in ("downloading", "starting"):
            self.engines.pop(name, None)  # so that they are in the order of their starts
            start_options = replace(self._setup.start_options, next_model=self._guess_next_start())
            self.engines[name] = self._tenants[name].create_run(
                replace(self._setup, start_options=start_options), self.history, self.send
            )
        match state:
            case "downloading":
                self._spawn(self.engines[name].download())
            case "starting":
                self._spawn(self.engines[name].run(granted_bytes))
            case "sleeping":
                self._spawn(self.engines[name].sleep())
            case "waking":
                self._spawn(self.engines[name].wake())
            case "stopping":
                self.engines[name].stop()
            case "stopped" | "failed":
                self.expect_freed_memory()

    def _guess_next_start(self) -> PlannedModel | None:
        """Return the model that is likeliest to be started next, or None if all stay loaded or sleep.

        That is the stopped one that ran last, else one that has never run, else one that is stopped when it is evicted.
        """
        names = dict.fromkeys([*reversed(self.engines), *self.division.allotments])
        known = [each for name in names if (each := self.division.allotments.get(name))]
        stopped = [each for each in known if self.get_state(each.name) in ("stopped", "stopping")]
        likely = [*stopped, *(each for each in known if not each.level and not each.resident)]
        return next((each.model for each in likely if not each.model.options.image), None)

    async def _measure(self, held: Mapping[int, int]) -> None:
        is_after_stop, room = self._loop.time() - self._stopped_at < _RETURNING_SECONDS, {}
        with contextlib.suppress(SparkserveError, OSError):  # the start will say what is wrong
            room = await run_in_thread(lambda: memory.measure_room(self.division, held, is_after_stop=is_after_stop))
        self.send(messages.Measured(room))

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        def notice_end(task: asyncio.Task[None]) -> None:
            self._tasks.remove(task)
            if not task.cancelled() and (error := task.exception()) and not self.crashed.done():
                self.crashed.set_exception(error)

        task = self._loop.create_task(work)
        task.add_done_callback(notice_end)
        self._tasks.add(task)
