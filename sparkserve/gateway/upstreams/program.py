"""An entry with `command`: any server, which takes its turn in memory as a model does."""

import asyncio
import contextlib
from collections.abc import Mapping

import psutil
from msgspec import structs

from sparkserve.core.background import run_in_thread
from sparkserve.core.errors import SparkserveError
from sparkserve.core.machine import Machine
from sparkserve.engines import routes
from sparkserve.gateway.bodies import Body
from sparkserve.gateway.connection import EngineConnection
from sparkserve.gateway.dispatcher import Dispatcher
from sparkserve.gateway.history import History
from sparkserve.gateway.proxy import Exchange
from sparkserve.gateway.runs import EngineSetup, Run, Send
from sparkserve.gateway.scheduling.messages import Spec
from sparkserve.gateway.upstreams.base import EntryStatus
from sparkserve.gateway.upstreams.local import LocalUpstream
from sparkserve.hardware import detect
from sparkserve.runtime import programs
from sparkserve.sharing import room
from sparkserve.sharing.allotments import Division, ProgramShare
from sparkserve.store import program_memory

_START_SECONDS = 1800
_SAMPLE_SECONDS = 0.5


class ProgramUpstream(LocalUpstream):
    kind = "command"

    def __init__(self, share: ProgramShare, division: Division, dispatcher: Dispatcher) -> None:
        spec = Spec(
            name=share.name,
            gpus=share.gpus,
            awake_bytes=share.awake_bytes,
            least_bytes=share.least_bytes,
            resident=share.resident,
            runs_alone=share.basis == "alone",
            ttl=share.ttl,
            launch=share.entry.launch,
        )
        super().__init__(spec, dispatcher)
        self._share, self._division = share, division

    def create_run(self, setup: EngineSetup, history: History, send: Send) -> "ProgramRun":
        return ProgramRun(self._share, self._division, setup, history, send)

    def list_names(self) -> Mapping[str, str | None]:
        return dict.fromkeys(self._share.entry.names)

    def require_route(self, route: str, body: Body) -> None:
        """Accept every route, since only the program knows which it has."""

    async def deliver(self, exchange: Exchange, *, may_repeat: bool = True) -> None:
        await super().deliver(exchange, may_repeat=may_repeat)
        if exchange.answer.response.status < 400 and isinstance(run := self._dispatcher.engines[self.name], ProgramRun):
            run.has_worked = True

    def describe_status(self) -> EntryStatus:
        return structs.replace(super().describe_status(), interface_port=self._share.entry.interface_port)


class ProgramRun(Run):
    def __init__(
        self, share: ProgramShare, division: Division, setup: EngineSetup, history: History, send: Send
    ) -> None:
        super().__init__(share.name, setup, history, send)
        self.has_worked = False  # many programs load their weights only for a request
        self._share, self._entry, self._division = share, share.entry, division
        self._meter: _Meter | None = None

    async def _serve(self) -> SparkserveError | None:
        """Serve, and meanwhile measure a program whose memory is not known. A resident is measured as it starts."""
        if not (meter := self._meter):
            return await super()._serve()
        if self._share.resident:
            await run_in_thread(lambda: self._record(meter))
            return await super()._serve()
        sampling = asyncio.create_task(meter.sample_forever())
        error = await super()._serve()
        sampling.cancel()
        if self.has_worked and not error:
            await run_in_thread(lambda: self._record(meter))
        return error

    def _start(self, granted_bytes: int) -> None:
        entry, machine = self._entry, self._division.machine
        assert machine
        meter = self._meter = _Meter(self._share, machine) if self._share.is_to_be_measured else None
        key_variables = {each.key_variable or "" for each in self._division.peers.values()}
        self._has_launched = True
        self._raise_if_stopping()
        with contextlib.ExitStack() as stack:
            process = stack.enter_context(programs.run_program(entry, machine, self._setup.gateway_url, key_variables))
            self.phase = "waiting for it to answer"
            process.wait_until_healthy(self._setup.start_options.timeout or _START_SECONDS, self._raise_if_stopping)
            process.mark_ready()
            process.amend_record(memory_bytes=granted_bytes)
            if meter:
                meter.pid = process.server.pid
                meter.sample()
            self._process, self._serving = process, stack.pop_all()

    def _connect(self) -> EngineConnection:
        health = self._entry.health or routes.HEALTH
        return EngineConnection(self._process.server, health=health, accepts=self._entry.is_healthy)

    def _record(self, meter: "_Meter") -> None:
        with contextlib.suppress(SparkserveError, OSError):  # it is then measured again
            program_memory.record_peak(self._entry, meter.peak_bytes)


class _Meter:
    """Finds a program's peak from the fall in free memory, which also shows what a container or a driver takes."""

    def __init__(self, share: ProgramShare, machine: Machine) -> None:
        self.pid: int | None = None
        self.peak_bytes = 0
        self._share, self._machine = share, machine
        self._before = self._read_free()

    async def sample_forever(self) -> None:
        while True:
            await run_in_thread(self.sample)
            await asyncio.sleep(_SAMPLE_SECONDS)

    def sample(self) -> None:
        with contextlib.suppress(SparkserveError, OSError, psutil.Error):
            falls = [self._before.get(gpu, 0) - free for gpu, free in self._read_free().items()]
            self.peak_bytes = max([self.peak_bytes, *falls])
            if self._machine.shares_host_memory and self.pid:  # mapped weights leave the free memory as it was
                family = [psutil.Process(self.pid), *psutil.Process(self.pid).children(recursive=True)]
                self.peak_bytes = max(self.peak_bytes, sum(each.memory_info().rss for each in family))

    def _read_free(self) -> dict[int, int]:
        visible = self._share.entry.options.project.visible_gpus
        now = detect.detect_machine(visible) if self._machine.gpus else detect.detect_host()
        return {gpu: free for gpu, free in room.list_free_bytes(now).items() if gpu in self._share.gpus}
