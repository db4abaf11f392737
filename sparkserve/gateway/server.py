"""Opens the gateway's port, and runs it until it is told to stop."""

import asyncio
import os
import signal
import socket
import ssl
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from sparkserve.core.command import LOOPBACK, format_url
from sparkserve.core.errors import SparkserveError
from sparkserve.core.events import Reporter
from sparkserve.core.finding import Finding
from sparkserve.core.options import Options
from sparkserve.core.planned import PlanInputs
from sparkserve.core.serving import ServeSettings
from sparkserve.core.version import __version__
from sparkserve.gateway import limits, memory, roster, tls
from sparkserve.gateway.access import Gatekeeper
from sparkserve.gateway.app import App
from sparkserve.gateway.dispatcher import Dispatcher
from sparkserve.gateway.entries import PlannedEntries
from sparkserve.gateway.history import History
from sparkserve.gateway.interfaces import Interfaces
from sparkserve.gateway.keyring import Keyring
from sparkserve.gateway.listener import Listener, open_socket
from sparkserve.gateway.runs import EngineSetup
from sparkserve.gateway.scheduling.scheduler import Scheduler
from sparkserve.gateway.usage import rates
from sparkserve.gateway.usage.recorder import Recorder
from sparkserve.hardware import detect
from sparkserve.placement import keys
from sparkserve.resolve import gateway_entries
from sparkserve.runtime import api_key, ports
from sparkserve.runtime.orders import STOP_GENTLY
from sparkserve.runtime.spare import Spare
from sparkserve.startup import free_memory, origins, provide
from sparkserve.startup.start import StartOptions
from sparkserve.store import config, gateway_keys, servers
from sparkserve.store import origins as stored
from sparkserve.store.servers import ServerRecord

_STOP_SECONDS, _RESTART_SECONDS = 5, 60  # for the requests in flight


@dataclass(frozen=True)
class ServeOptions:
    """What a command says of the gateway. A limit that is None is left to the [serve] table."""

    start_options: StartOptions = field(default_factory=StartOptions)
    queue_limit: int | None = None
    hang_seconds: float | None = None
    drain_seconds: float | None = None
    is_managed: bool = False  # another program, such as systemd, waits for it
    default_port: int | None = None  # for when neither names one

    def settle(self, overrides: Options) -> ServeSettings:
        """Return the project's [serve] table, with this command's options over it."""
        table = config.load(overrides.project).serve
        return table.override(
            host=overrides.host,
            port=overrides.port or table.port or self.default_port,
            queue=self.queue_limit,
            hang_timeout=self.hang_seconds,
            drain_timeout=self.drain_seconds,
        )


@dataclass(frozen=True)
class Gateway:
    """A gateway whose models are planned and whose port is open, so that nothing is left to be refused."""

    record: ServerRecord
    entries: PlannedEntries
    findings: tuple[Finding, ...]
    _settings: ServeSettings
    _start_options: StartOptions
    _files: roster.ProjectFiles  # as they were when the entries were planned
    _socket: socket.socket
    _tls: ssl.SSLContext | None
    _pipe: int

    def run(self, reporter: Reporter) -> None:
        """Serve until a signal or `down`. If this process is killed instead, each keeper ends its engine."""
        servers.update(replace(self.record, pid=os.getpid()))
        try:
            with Spare() as spare:
                asyncio.run(self._serve(History(reporter, self.record.log), spare))
        finally:
            self.let_go()
            with servers.hold_lock():
                servers.sweep()

    def let_go(self) -> None:
        """Close this process's hold on the port and the record, as when another process runs the gateway."""
        self._socket.close()
        os.close(self._pipe)

    async def _serve(self, history: History, spare: Spare) -> None:
        limits.return_freed_memory()
        settings, most_requests = self._settings, limits.raise_file_limit()
        setup = EngineSetup(self.record.url, replace(self._start_options, spare=spare), settings.hang_timeout)
        dispatcher = Dispatcher(Scheduler(settings.queue, settings.drain_timeout), setup, history)
        models = roster.Roster(self.entries, dispatcher)
        keyring = Keyring(
            api_key.read_from_environment(), lambda error: history.note_findings("Keys", [error.finding()])
        )
        recorder = Recorder(history.note)
        gatekeeper = Gatekeeper(keyring, settings.origins)
        interfaces = Interfaces(dispatcher, gatekeeper, settings.host or LOOPBACK, self._tls)
        app = App(models, dispatcher, gatekeeper, recorder, most_requests)
        listener = Listener(app.respond, 2 * most_requests)
        stopping = self._listen_for_stop(dispatcher)
        chores = [asyncio.create_task(listener.accept_forever(self._socket, self._tls))]
        chores += map(
            asyncio.create_task, (recorder.write_forever(), rates.sample_engines(dispatcher, recorder.throughputs))
        )
        chores.append(asyncio.create_task(models.follow_config(self._files)))
        chores.append(asyncio.create_task(interfaces.follow_config()))
        ended, _ = await asyncio.wait([*chores, stopping, dispatcher.crashed], return_when=asyncio.FIRST_COMPLETED)
        if stopping in ended:
            await dispatcher.wait_until_closed()
        for chore in chores:
            chore.cancel()
        listener.pre_shutdown()
        await listener.shutdown(1)
        await recorder.flush()
        for task in ended:
            task.result()

    def _listen_for_stop(self, dispatcher: Dispatcher) -> asyncio.Future[None]:
        """Close the dispatcher at a signal or an order on the pipe, and return a future that is then done."""
        loop = asyncio.get_running_loop()
        stopping = loop.create_future()

        def stop(drain_seconds: float) -> None:
            dispatcher.close(drain_seconds)
            if not stopping.done():
                stopping.set_result(None)

        def hear() -> None:
            if b"stop" in (message := os.read(self._pipe, 4096)):
                stop(_RESTART_SECONDS if message == STOP_GENTLY else _STOP_SECONDS)

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                loop.add_signal_handler(number, stop, _STOP_SECONDS)
        loop.add_reader(self._pipe, hear)
        return stopping


def open_gateway(names: Sequence[str], overrides: Options, options: ServeOptions, reporter: Reporter) -> Gateway:
    """Plan the named models, or else all of sparkserve.toml, and open the port."""
    _refuse_second_gateway()
    files, has_key = roster.read_files(overrides.project), bool(api_key.read_from_environment())
    settings = options.settle(overrides)
    secure = tls.load_context(settings, overrides.project.config.parent)
    planned = _plan_entries(names, replace(overrides, host=None, port=None), options, reporter)
    host, fix = settings.host or LOOPBACK, "Run `sparkserve key add NAME`, or leave out --host and the host in [serve]."
    findings = () if has_key or gateway_keys.is_closed() else tuple(keys.check_address("The gateway", host, fix))
    with servers.hold_lock():
        _refuse_second_gateway()
        listening = open_socket(host, port := ports.choose_port(host, settings.port))
        record = ServerRecord(
            name=servers.GATEWAY_NAME,
            served_name="",
            url=format_url(host, port).replace("http", "https" if secure else "http", 1),
            port=port,
            model="",
            engine="sparkserve",
            engine_version=__version__,
            state="ready",
            started=time.time(),
            is_gateway=True,
            has_key=has_key,
        )
        pipe = servers.register(record)
    origin = origins.capture_origin(
        names,
        overrides,
        is_managed=options.is_managed,
        timeout=options.start_options.timeout,
        verify=options.start_options.verify,
        queue_limit=options.queue_limit,
        hang_seconds=options.hang_seconds,
        drain_seconds=options.drain_seconds,
    )
    stored.save(record, origin)
    return Gateway(record, planned, findings, settings, options.start_options, files, listening, secure, pipe)


def _plan_entries(
    names: Sequence[str], overrides: Options, options: ServeOptions, reporter: Reporter
) -> PlannedEntries:
    """Plan the entries for the first time. A missing engine is installed now, while someone is there to be asked."""
    gateway_entries.choose_names(names, overrides.project)
    free_memory.end_rehearsals()  # or its memory would count as taken for good
    machine = detect.detect_machine(overrides.project.visible_gpus)
    inputs = PlanInputs(machine=memory.add_back_servers(machine, servers.list_running()))
    planned = PlannedEntries(names, overrides, inputs).update({})
    division = planned.division
    if division.faults and (names or division.is_empty):
        raise next(iter(division.faults.values()))
    for model in (each.model for each in division.allotments.values()):
        if not model.plan.facts.release.install and not model.options.image:
            provide.provide_model(model, reporter, install=options.start_options.install, force=False)
            return _plan_entries(names, overrides, options, reporter)
    return planned


def _refuse_second_gateway() -> None:
    if other := servers.find_gateway():
        fix = f"It takes up changes to sparkserve.toml by itself. To stop it: sparkserve down {other.name}"
        raise SparkserveError(f"A gateway is already running at {other.url}.", fix, code="already-running")
