"""One running engine: its start, its sleep, and the signs that it still works. The slow calls run in threads."""

import asyncio
import contextlib
import ipaddress
import secrets
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal, TypeVar

import aiohttp

from sparkserve.core import background
from sparkserve.core.errors import SparkserveError
from sparkserve.core.events import Reporter
from sparkserve.core.sleep import SleepCall
from sparkserve.engines import routes
from sparkserve.resolve import plans
from sparkserve.runtime import api_key, exits, ports
from sparkserve.sharing import swap_costs
from sparkserve.sharing.allotments import Allotment
from sparkserve.startup import origins, wake_check
from sparkserve.startup.start import StartOptions, start
from sparkserve.store import servers

T = TypeVar("T")

_DYING_SECONDS = 5


async def run_in_thread(work: Callable[[], T]) -> T:
    """Unlike asyncio's own threads, this one does not keep the process alive, so a long start cannot delay an exit."""
    return await asyncio.wrap_future(background.start_call(work))


class RunningEngine:
    def __init__(
        self, seat: Allotment, how: StartOptions, reporter: Reporter, gateway_url: str, hang_seconds: float
    ) -> None:
        """Blocks until the engine is ready."""
        model = replace(seat.model, inputs=replace(seat.model.inputs, machine=None))
        host = _choose_hidden_address() if seat.level else "127.0.0.1"
        model = plans.replan(model, options=replace(model.options, host=host, port=ports.choose_private_port(host)))
        self._running = contextlib.ExitStack()
        self._closing = threading.Lock()
        with contextlib.ExitStack() as stack:
            (ready,) = stack.enter_context(start([model], replace(how, gateway=gateway_url), reporter))
            self._process = ready.process
            ready.process.amend_record(options=origins.digest_options(seat.alone, behind_gateway=True))
            self._method = ready.model.plan.sleep
            self._verifies = how.verify
            self._sample = wake_check.take_sample(ready.process) if self._method and how.verify else None
            self._running = stack.pop_all()
        launch = ready.process.launch
        self.seat = replace(seat, level=seat.level if self._method else 0)
        self.url, self.served_name, self.key = launch.url, launch.site.served_name, launch.key
        self.headers = api_key.build_headers(launch.key)
        self._admin_headers = api_key.build_headers(launch.admin_key or launch.key)
        self.ended: asyncio.Future[None]
        self.failure: SparkserveError | None = None  # why it ended, unless it was simply stopped
        # A first sleep takes about twenty times as long as later ones, and a reload may have to read the disk.
        cost = swap_costs.estimate_cost(seat)
        self._patience = hang_seconds + 30 * (cost.leave_seconds + cost.return_seconds)

    def watch(self) -> None:
        """Makes `ended`, which is done once all its processes are gone and any failure is diagnosed."""
        loop, descriptor = asyncio.get_running_loop(), self._process.fileno()
        self.ended = loop.create_future()
        news = asyncio.Event()

        def hear() -> None:
            loop.remove_reader(descriptor)
            news.set()

        async def explain() -> None:
            await news.wait()
            try:
                died = await run_in_thread(self._close)
                self.failure = self.failure or died
            finally:
                self.ended.set_result(None)

        loop.add_reader(descriptor, hear)
        self._watcher = loop.create_task(explain())

    async def wait_for_death(self) -> None:
        """Gives an engine that has failed a call a moment to end by itself, since its log then has the cause."""
        await asyncio.wait([self.ended], timeout=_DYING_SECONDS)

    async def stop(self) -> None:
        """Returns once all its processes are gone."""
        if not self.ended.done():
            with self._closing, contextlib.suppress(ValueError):  # its pipe is closed if it has just ended
                self._process.tell(b"stop\n")
        await asyncio.shield(self.ended)

    async def sleep(self, http: aiohttp.ClientSession) -> None:
        assert self._method
        await self._call(http, self._method.sleep)
        self._record_state("asleep")

    async def wake(self, http: aiohttp.ClientSession) -> None:
        """Raises if it does not wake, or answers wrongly once it has."""
        assert self._method
        await self._call(http, self._method.wake)
        if self._verifies:
            await self._probe(lambda: wake_check.require_same_answer(self._process, self._sample, self._patience))
        self._record_state("ready")

    async def is_healthy(self, http: aiohttp.ClientSession) -> bool:
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(25), http.get(self.url + routes.HEALTH) as reply:
                return reply.ok
        return False

    async def read_work(self, http: aiohttp.ClientSession, seconds: float) -> list[str]:
        """Figures that change while it gets work done. Empty where it has none."""
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(seconds), http.get(self.url + routes.METRICS, headers=self.headers) as reply:
                return routes.list_work_metrics(await reply.text(errors="replace"))
        return []

    async def answers(self, seconds: float) -> bool:
        with contextlib.suppress(SparkserveError):
            await self._probe(lambda: wake_check.take_sample(self._process, seconds))
            return True
        return False

    async def add_logged_cause(self, error: SparkserveError) -> SparkserveError:
        engine = self._process.launch.plan.facts.engine
        return await run_in_thread(lambda: exits.add_logged_cause(error, self._process.server, engine))

    async def _probe(self, check: Callable[[], object]) -> None:
        """If the engine dies meanwhile, its client and its pipes are closed under the check."""
        try:
            await run_in_thread(check)
        except (OSError, RuntimeError, ValueError) as error:
            fix = f"See: sparkserve logs {self.seat.name}"
            raise SparkserveError(f"{self.seat.name} could not be checked: {error}.", fix, code="no-answer") from None

    async def _call(self, http: aiohttp.ClientSession, calls: Sequence[SleepCall]) -> None:
        fix = f"Read its log with: sparkserve logs {self.seat.name}. To stop it instead, set sleep_level = 0."
        for call in calls:
            try:
                async with (
                    asyncio.timeout(self._patience),
                    http.post(self.url + call.route, json=call.body, headers=self._admin_headers) as reply,
                ):
                    reply.raise_for_status()
                    await reply.read()
            except (aiohttp.ClientError, TimeoutError) as error:
                status = getattr(error, "status", type(error).__name__)
                raise SparkserveError(
                    f"{self.seat.name} failed on {call.route} ({status}).", fix, code="sleep-failed"
                ) from None

    def _record_state(self, state: Literal["ready", "asleep"]) -> None:
        awake = self._process.server
        held = self.seat.asleep_bytes if state == "asleep" else awake.memory_bytes
        with contextlib.suppress(OSError):  # only `ps` reads it
            servers.update(replace(awake, state=state, memory_bytes=held))

    def _close(self) -> SparkserveError | None:
        try:
            self._process.is_over()
        except SparkserveError as error:
            return error
        finally:
            with self._closing:
                self._running.close()
        return None


def _choose_hidden_address() -> str:
    """An engine that can sleep takes orders without a key. At a random loopback address, no web page can find it."""
    return str(ipaddress.ip_address("127.1.0.1") + secrets.randbelow(253 << 16))
