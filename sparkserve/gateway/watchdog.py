"""Finds an engine that hangs: it has been sent a request, and has shown no sign of work since."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

from sparkserve.gateway.connection import EngineConnection


class Watchdog:
    def __init__(self, connection: EngineConnection, answers_probe: Callable[[float], Awaitable[bool]]) -> None:
        self._connection, self._answers_probe = connection, answers_probe
        self._open_requests = 0
        self._silent_since: float | None = None  # a client that gives up does not clear it
        self._probing = asyncio.Lock()

    @contextlib.contextmanager
    def watch_request(self) -> Iterator[None]:
        self._open_requests += 1
        self._silent_since = self._silent_since or time.monotonic()
        try:
            yield
        finally:
            self._open_requests -= 1
        self.note_progress()

    def note_progress(self) -> None:
        self._silent_since = time.monotonic() if self._open_requests else None

    @contextlib.asynccontextmanager
    async def pause(self) -> AsyncIterator[None]:
        """Keep probes away from an engine that is going to sleep. None is sent until its next request."""
        async with self._probing:
            self._silent_since = None
            yield

    async def wait_for_hang(self, limit: float) -> None:
        """Return once the engine has hung for `limit` seconds.

        An answer that is not streamed is silent for long, so a silent engine is asked for other signs of work.
        """
        pause = limit / 5
        work: list[str] = []
        while self._measure_silence() <= limit:
            await asyncio.sleep(pause)
            async with self._probing:
                if self._measure_silence() > pause:
                    before, work = work, await self._connection.read_work(pause)
                    if (work and before and work != before) or await self._answers_probe(pause):
                        self.note_progress()

    def _measure_silence(self) -> float:
        return time.monotonic() - self._silent_since if self._silent_since else 0
