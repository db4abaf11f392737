"""Opens the gateway's port, and runs it until it is told to stop."""

import asyncio
import contextlib
import os
import signal
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import aiohttp
import uvicorn

from sparkserve.core.command import LOOPBACK, format_url
from sparkserve.core.errors import SparkserveError
from sparkserve.core.events import Reporter
from sparkserve.core.options import Options
from sparkserve.core.planned import PlanInputs
from sparkserve.core.version import __version__
from sparkserve.gateway import roster
from sparkserve.gateway.app import App
from sparkserve.gateway.engine import run_in_thread
from sparkserve.gateway.errors import Refusal
from sparkserve.gateway.history import History
from sparkserve.gateway.models import Surroundings
from sparkserve.gateway.scheduler import Scheduler
from sparkserve.hardware import detect
from sparkserve.placement import keys
from sparkserve.runtime import api_key, ports, supervisor
from sparkserve.sharing import swapping
from sparkserve.sharing.allotments import Allotment, Division
from sparkserve.startup import origins, provide
from sparkserve.startup.start import StartOptions
from sparkserve.store import origins as stored
from sparkserve.store import servers
from sparkserve.store.origins import Origin
from sparkserve.store.servers import ServerRecord

NAME = "gateway"
_FINISH_SECONDS = 5  # for the requests in flight at a stop
_STALLED_CLIENT_MS = 120_000  # a client that reads nothing for this long must not hold up a swap for ever
_KEEP_ALIVE_SECONDS = 3  # less than the engines' own 5, so that they never close a connection as we use it


@dataclass(frozen=True)
class ServeOptions:
    how: StartOptions = field(default_factory=StartOptions)
    queue_limit: int = 256
    hang_seconds: float = 300
    is_managed: bool = False  # another program, such as systemd, waits for it


class Gateway:
    """Making one plans the models and opens the port, so that whatever can be refused is refused before `run`."""

    def __init__(self, names: Sequence[str], overrides: Options, options: ServeOptions, reporter: Reporter) -> None:
        _refuse_second_gateway()
        self._names, self._options, self._key = names, options, api_key.read_from_environment()
        self._overrides = replace(overrides, host=None, port=None)
        self._conditions = PlanInputs(machine=detect.detect_machine(overrides.project.visible_gpus))
        self._config = roster.read_config(overrides.project)
        self.seating = self._plan_first(reporter)
        origin, host = _capture_origin(names, overrides, options), overrides.host or LOOPBACK
        fix = f"Set {keys.KEY_VARIABLE}, or leave out --host."
        self.findings = () if self._key else tuple(keys.check_address("The gateway", host, fix))
        with servers.hold_lock():
            _refuse_second_gateway()
            port = ports.choose_port(host, overrides.port)
            self._socket = socket.create_server(
                (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
            )
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALLED_CLIENT_MS)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.record = ServerRecord(
                name=NAME,
                served_name="",
                url=format_url(host, port),
                port=port,
                model="",
                engine="sparkserve",
                engine_version=__version__,
                state="ready",
                started=time.time(),
                is_gateway=True,
                has_key=bool(self._key),
            )
            self._pipe = servers.register(self.record)
        stored.save(self.record, origin)

    def run(self, reporter: Reporter) -> None:
        """Until a signal or `down`. If this process is killed instead, each keeper sees that and ends its engine."""
        servers.update(replace(self.record, pid=os.getpid()))
        try:
            asyncio.run(self._serve(History(reporter, self.record.log)))
        finally:
            os.close(self._pipe)
            with servers.hold_lock():
                servers.sweep()

    def let_go(self) -> None:
        """For the process that opened it, once another runs it."""
        self._socket.close()
        os.close(self._pipe)

    def _plan(self, running: Mapping[str, Allotment]) -> Division:
        return swapping.plan_division(self._names, self._overrides, self._conditions, running)

    def _plan_first(self, reporter: Reporter) -> Division:
        """A missing engine is installed now, while someone is there to be overrides."""
        seating = self._plan({})
        if seating.faults and (self._names or not seating.allotments):
            raise next(iter(seating.faults.values()))
        for seat in seating.allotments.values():
            if not seat.model.plan.facts.release.install and not seat.model.options.image:
                provide.provide_model(seat.model, reporter, install=self._options.how.install, force=False)
                return self._plan_first(reporter)
        return seating

    async def _serve(self, history: History) -> None:
        options, scheduler = self._options, Scheduler(history)
        async with _open_session() as http:
            around = Surroundings(
                self.record.url,
                http,
                options.how,
                history,
                scheduler.notice_change,
                options.queue_limit,
                options.hang_seconds,
            )
            models = roster.Roster(scheduler, around, self._overrides.project)
            models.apply(self.seating)
            server = _Server(App(models, around, self._key))
            stopping = self._listen_for_stop()
            serving = asyncio.create_task(server.serve([self._socket]))
            chores = [scheduler.run(), models.follow_config(self._plan, self._config), stopping.wait()]
            tasks = [asyncio.ensure_future(chore) for chore in chores]
            ended, _ = await asyncio.wait([serving, *tasks], return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                task.cancel()
            for model in scheduler.models.values():
                model.refuse_waiting(Refusal(503, "stopped", "The gateway is stopping."))
            server.should_exit = True
            await serving
            ours = [each for each in servers.list_running() if each.gateway == self.record.url]
            await run_in_thread(lambda: supervisor.stop_servers(ours))
            for task in ended:
                task.result()

    def _listen_for_stop(self) -> asyncio.Event:
        loop, stopping = asyncio.get_running_loop(), asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                loop.add_signal_handler(number, stopping.set)

        def hear() -> None:
            if b"stop" in os.read(self._pipe, 4096):
                stopping.set()

        loop.add_reader(self._pipe, hear)
        return stopping


class _Server(uvicorn.Server):
    def __init__(self, app: App) -> None:
        # With no access log, nothing that a client sent is ever written.
        quiet: dict[str, Any] = {
            "log_config": None,
            "access_log": False,
            "server_header": False,
            "proxy_headers": False,
        }
        super().__init__(
            uvicorn.Config(
                app,
                lifespan="off",
                ws="none",
                timeout_keep_alive=75,
                timeout_graceful_shutdown=_FINISH_SECONDS,
                **quiet,
            )
        )

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The gateway handles them, since it has engines to stop."""
        yield


def _capture_origin(names: Sequence[str], overrides: Options, options: ServeOptions) -> Origin:
    return origins.capture_origin(
        names,
        overrides,
        is_managed=options.is_managed,
        timeout=options.how.timeout,
        verify=options.how.verify,
        queue_limit=options.queue_limit,
        hang_seconds=options.hang_seconds,
    )


def _refuse_second_gateway() -> None:
    if other := servers.find_gateway():
        fix = f"It takes up changes to sparkserve.toml by itself. To stop it: sparkserve down {other.name}"
        raise SparkserveError(f"A gateway is already running at {other.url}.", fix, code="already-running")


def _open_session() -> aiohttp.ClientSession:
    """It adds and changes nothing. An engine's own certificate, if it has one, is for another name."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS, ssl=False),
        timeout=aiohttp.ClientTimeout(),
        auto_decompress=False,
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept-Encoding", "User-Agent"),
    )
