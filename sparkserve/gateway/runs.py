"""One run of a server on this machine, from its start to its end. It tells the scheduler, and decides nothing."""

import abc
import asyncio
import contextlib
import signal
from collections.abc import Callable
from dataclasses import dataclass

from sparkserve.core.background import run_in_thread
from sparkserve.core.errors import SparkserveError, explain_os_error
from sparkserve.gateway.connection import EngineConnection
from sparkserve.gateway.history import History
from sparkserve.gateway.progress import Progress
from sparkserve.gateway.scheduling import messages
from sparkserve.gateway.watchdog import Watchdog
from sparkserve.runtime.kept_process import KeptProcess
from sparkserve.sharing.allotments import Allotment
from sparkserve.startup import retry
from sparkserve.startup.start import StartOptions
from sparkserve.store import servers

DYING_SECONDS = 5

Send = Callable[[messages.SchedulerEvent], None]


@dataclass(frozen=True)
class EngineSetup:
    """What all the engines of a gateway are run with."""

    gateway_url: str
    start_options: StartOptions
    hang_seconds: float


class _Cancelled(Exception):
    """Raised in the thread of a start or a download, to end it."""


class Run(abc.ABC):
    allotment: Allotment | None = None  # of a model, as it was started
    stays_connected = False  # after a stream, which we cannot know of a program
    connection: EngineConnection  # these three are there once it has been ready
    watchdog: Watchdog
    _process: KeptProcess

    _stop_order = b"stop\n"  # for its keeper

    def __init__(self, name: str, setup: EngineSetup, history: History, send: Send) -> None:
        self.name, self.phase, self.progress = name, "", Progress()
        self._setup, self._history, self._send = setup, history, send
        self._loop = asyncio.get_running_loop()
        self._serving = contextlib.ExitStack()
        self._abandoned: asyncio.Future[object] = self._loop.create_future()
        self._ended: asyncio.Future[SparkserveError | None] = self._loop.create_future()
        self._fault: SparkserveError | None = None  # for which we stopped it
        self._is_stopping = self._has_launched = False

    @property
    def was_killed(self) -> bool:
        """True if it has ended by a kill from outside."""
        return self._process.exit_code == -signal.SIGKILL and not self._is_stopping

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
            servers.tell_keeper(record.pipe, self._stop_order)

    async def download(self) -> None:
        raise NotImplementedError("its Spec says that it is on disk")

    async def rehearse(self) -> None:
        raise NotImplementedError("it downloads nothing")

    def end_rehearsal(self) -> None:
        raise NotImplementedError("it downloads nothing")

    async def sleep(self) -> None:
        raise NotImplementedError("its Spec says that it cannot sleep")

    async def wake(self) -> None:
        raise NotImplementedError("its Spec says that it cannot sleep")

    async def explain_break(self) -> SparkserveError:
        """Return why a request broke off. An engine that no longer answers is ended first."""
        dropped = self._explain("dropped the request", "no-answer")
        if not self._is_stopping and not self._ended.done() and await self.connection.is_healthy():
            return dropped
        await self._condemn(dropped, grace_seconds=DYING_SECONDS)
        stopped = SparkserveError(f"{self.name} was stopped.", "Send the request again.", code="stopped")
        return await asyncio.shield(self._ended) or stopped

    @abc.abstractmethod
    def _start(self, granted_bytes: int) -> None:
        """Start the server, in a thread. Once it is ready, set `_process`, and `_serving`, which stops it."""

    @abc.abstractmethod
    def _connect(self) -> EngineConnection: ...

    def _can_sleep(self) -> bool:
        return False

    def _add_logged_cause(self, fault: SparkserveError) -> SparkserveError:
        return fault

    async def _answers_probe(self, seconds: float) -> bool:
        return await self.connection.is_healthy()

    def _raise_if_stopping(self) -> None:
        if self._is_stopping:
            raise _Cancelled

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

    async def _serve(self) -> SparkserveError | None:
        """Report the engine ready, wait for its end, and return the cause unless it was simply stopped."""
        has_ended = asyncio.Event()
        self._loop.add_reader(self._process.fileno(), has_ended.set)
        async with self._connect() as self.connection:
            self.watchdog, self.phase = Watchdog(self.connection, self._answers_probe), ""
            watching = asyncio.create_task(self._watch_for_hang())
            self._send(messages.Ready(self.name, can_sleep=self._can_sleep()))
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
        if not self._ended.done() and not self._is_stopping:
            fault = await run_in_thread(lambda: self._add_logged_cause(fault))
        if not self._ended.done() and not self._is_stopping:
            self._fault = fault
            self._send(messages.Broke(self.name))

    def _explain(self, what: str, code: str) -> SparkserveError:
        return SparkserveError(f"{self.name} {what}.", f"See: sparkserve logs {self.name}", code=code)
