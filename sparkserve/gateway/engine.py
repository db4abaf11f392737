"""One run of an engine, from its start to its end. It tells the scheduler what happens, and decides nothing."""

import asyncio
import contextlib
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from sparkserve.core import events
from sparkserve.core.background import run_in_thread
from sparkserve.core.errors import SparkserveError, explain_os_error
from sparkserve.core.sleep import SleepCall
from sparkserve.gateway import entries
from sparkserve.gateway.connection import EngineConnection, choose_private_address
from sparkserve.gateway.history import History
from sparkserve.gateway.scheduling import messages
from sparkserve.gateway.watchdog import Watchdog
from sparkserve.resolve import plans
from sparkserve.runtime import exits
from sparkserve.runtime.supervisor import EngineProcess
from sparkserve.sharing import allotting, swap_costs
from sparkserve.sharing.allotments import Allotment
from sparkserve.startup import origins, provide, retry, wake_check
from sparkserve.startup.start import StartOptions, start
from sparkserve.store import servers

_DYING_SECONDS = 5


@dataclass(frozen=True)
class EngineSetup:
    """What all the engines of a gateway are run with."""

    gateway_url: str
    start_options: StartOptions
    hang_seconds: float


class _Cancelled(Exception):
    """Raised in the thread of a start or a download, to end it."""


class EngineRun(events.Reporter):
    connection: EngineConnection  # these three are there once it has been ready
    watchdog: Watchdog
    _process: EngineProcess

    def __init__(
        self,
        allotment: Allotment,
        setup: EngineSetup,
        history: History,
        send: Callable[[messages.SchedulerEvent], None],
    ) -> None:
        self.allotment, self.name, self.phase = allotment, allotment.name, ""
        self._setup, self._history, self._send = setup, history, send
        self._loop = asyncio.get_running_loop()
        self._serving = contextlib.ExitStack()
        self._abandoned: asyncio.Future[object] = self._loop.create_future()
        self._ended: asyncio.Future[SparkserveError | None] = self._loop.create_future()
        self._fault: SparkserveError | None = None  # for which we stopped it
        self._is_stopping = self._has_launched = self._is_profiling = False

    @property
    def was_killed(self) -> bool:
        """True if it has ended by a kill from outside."""
        return self._process.exit_code == -signal.SIGKILL and not self._is_stopping

    async def download(self) -> None:
        outcome = await self._work_in_thread(self._download)
        self._send(
            messages.Ended(self.name, outcome) if outcome or self._is_stopping else messages.Downloaded(self.name)
        )

    async def run(self, granted_bytes: int) -> None:
        """Start the engine, and return once all its processes are gone."""
        error = await self._work_in_thread(lambda: self._start(granted_bytes))
        if not error and hasattr(self, "_process"):
            error = await self._serve()
        self.phase = ""
        self._ended.set_result(error)
        self._send(messages.Ended(self.name, error, bool(error and retry.is_out_of_memory(error))))

    def stop(self) -> None:
        """End the download, the start or the engine. `download` or `run` then reports that."""
        self._is_stopping = True
        if not self._has_launched:  # its thread ends at its next report, and launches nothing before that
            self._abandoned.set_result(None)
        elif (record := servers.find_running(self.name)) and record.gateway == self._setup.gateway_url:
            servers.tell_keeper(record.pipe, b"stop\n")

    async def sleep(self) -> None:
        assert self.allotment.model.plan.sleep
        async with self.watchdog.pause():
            if await self._try_calls(self.allotment.model.plan.sleep.sleep, "asleep"):
                self._send(messages.Asleep(self.name))

    async def wake(self) -> None:
        assert self.allotment.model.plan.sleep
        if await self._try_calls(self.allotment.model.plan.sleep.wake, "ready"):
            self._send(messages.Ready(self.name))

    async def explain_break(self) -> SparkserveError:
        """Return why a request broke off. An engine that no longer answers is ended first."""
        dropped = self._explain("dropped the request", "no-answer")
        if not self._is_stopping and not self._ended.done() and await self.connection.is_healthy():
            return dropped
        await self._condemn(dropped, grace_seconds=_DYING_SECONDS)
        stopped = SparkserveError(f"{self.name} was stopped.", "Send the request again.", code="stopped")
        return await asyncio.shield(self._ended) or stopped

    def report(self, event: events.Event) -> None:
        """Follow a start or a download, from its thread. Raises there once it is to be stopped."""
        self._has_launched |= isinstance(event, events.Planned)
        if self._is_stopping and not isinstance(event, events.Finished):
            raise _Cancelled
        match event:
            case events.StepBegan(name) | events.TransferBegan(name):
                self.phase = name
                if self._has_launched and self._is_profiling != self._profiles_during(name):
                    self._is_profiling = not self._is_profiling
                    self._loop.call_soon_threadsafe(self._send, messages.Profiling(self.name, self._is_profiling))
            case events.Noticed(findings) | events.Planned(findings=findings):
                self._history.note_findings(self.name, findings)

    def _profiles_during(self, step: str) -> bool:
        """Return True if, in this step of its start, the engine takes any change in the free memory for its own."""
        plan = self.allotment.model.plan
        phases = plan.facts.engine.traits.log.profiling_phases
        is_measuring = phases is None or step.endswith(phases)
        return is_measuring and bool(plan.facts.machine.gpus) and not plan.settings.kv_cache_bytes

    async def _work_in_thread(self, work: Callable[[], object]) -> SparkserveError | None:
        """Do the work, and return its failure. Being stopped is none."""
        working = asyncio.ensure_future(run_in_thread(work))
        working.add_done_callback(lambda done: done.cancelled() or done.exception())  # an abandoned one's is not news
        await asyncio.wait([working, self._abandoned], return_when=asyncio.FIRST_COMPLETED)
        match None if self._is_stopping else working.exception():
            case None | SparkserveError(code="stopped"):
                return None
            case SparkserveError() as error:
                return error
            case OSError() as error:
                return explain_os_error(error)
            case error:
                return SparkserveError(f"{self.name} could not be started: {error!r}.", "See: sparkserve logs gateway")

    def _download(self) -> None:
        provide.provide_model(entries.keep_lock_readable(self.allotment).model, self, install=False, force=False)

    def _start(self, granted_bytes: int) -> None:
        allotment = allotting.shrink_allotment(entries.keep_lock_readable(self.allotment), granted_bytes)
        model, start_options = allotment.model, replace(self._setup.start_options, gateway=self._setup.gateway_url)
        model = plans.replan(model, options=choose_private_address(model), inputs=replace(model.inputs, machine=None))
        with contextlib.ExitStack() as stack:
            (ready,) = stack.enter_context(start([model], start_options, self))
            ready.process.amend_record(options=origins.digest_options(allotment.alone, behind_gateway=True))
            checks_wakes = ready.model.plan.sleep and start_options.verify
            self._sample = wake_check.take_sample(ready.process) if checks_wakes else None
            self.allotment = replace(allotment, model=ready.model)
            self._process, self._serving = ready.process, stack.pop_all()

    async def _serve(self) -> SparkserveError | None:
        """Report the engine ready, wait for its end, and return the cause unless it was simply stopped."""
        has_ended = asyncio.Event()
        self._loop.add_reader(self._process.fileno(), has_ended.set)
        async with EngineConnection(self._process.launch) as self.connection:
            self.watchdog, self.phase = Watchdog(self.connection, self._answers_probe), ""
            watching = asyncio.create_task(self._watch_for_hang())
            self._send(messages.Ready(self.name, can_sleep=bool(self.allotment.model.plan.sleep)))
            await has_ended.wait()
            self._loop.remove_reader(self._process.fileno())
            died = await run_in_thread(self._close)
            watching.cancel()
        return self._fault or died

    def _close(self) -> SparkserveError | None:
        try:
            with self._serving:
                self._process.is_over()
        except SparkserveError as error:
            return error
        except OSError as error:
            return explain_os_error(error)
        return None

    async def _watch_for_hang(self) -> None:
        await self.watchdog.wait_for_hang(seconds := self._setup.hang_seconds)
        await self._condemn(self._explain(f"hung: it made no token for {seconds:.0f} s", "engine-hung"))

    async def _condemn(self, fault: SparkserveError, grace_seconds: float = 0) -> None:
        """Have a useless engine stopped. One that ends by itself within the grace has the true cause in its log."""
        await asyncio.wait([self._ended], timeout=grace_seconds)
        engine = self.allotment.model.plan.facts.engine
        if not self._ended.done() and not self._is_stopping:
            fault = await run_in_thread(lambda: exits.add_logged_cause(fault, self._process.server, engine))
        if not self._ended.done() and not self._is_stopping:
            self._fault = fault
            self._send(messages.Broke(self.name))

    async def _try_calls(self, calls: Sequence[SleepCall], state: Literal["ready", "asleep"]) -> bool:
        """Put the engine to sleep or wake it, and return True if that worked. A failure goes to the scheduler."""
        # A first sleep takes about twenty times as long as later ones, and a reload may have to read the disk.
        cost = swap_costs.estimate_cost(self.allotment)
        seconds = self._setup.hang_seconds + 30 * (cost.leave_seconds + cost.return_seconds)
        try:
            for call in calls:
                await self.connection.call(call, seconds)
            if state == "ready" and self._setup.start_options.verify:
                await self._probe(lambda: wake_check.require_same_answer(self._process, self._sample, seconds))
        except SparkserveError as error:
            if await self.connection.is_healthy() and not self._ended.done():
                self._send(messages.SleepFailed(self.name, error))
            else:
                await self._condemn(error, grace_seconds=_DYING_SECONDS)
            return False
        record = self._process.server
        held = self.allotment.asleep_bytes if state == "asleep" else record.memory_bytes
        with contextlib.suppress(OSError):  # only `ps` reads it
            servers.update(replace(record, state=state, memory_bytes=held))
        return not self._ended.done()

    async def _answers_probe(self, seconds: float) -> bool:
        with contextlib.suppress(SparkserveError):
            await self._probe(lambda: wake_check.take_sample(self._process, seconds))
            return True
        return False

    async def _probe(self, check: Callable[[], object]) -> None:
        try:
            await run_in_thread(check)
        except (OSError, RuntimeError, ValueError) as error:  # if it dies, its client is closed under the check
            raise self._explain(f"could not be checked: {error}", "no-answer") from None

    def _explain(self, what: str, code: str) -> SparkserveError:
        return SparkserveError(f"{self.name} {what}.", f"See: sparkserve logs {self.name}", code=code)
