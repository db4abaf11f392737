"""Measures the engines' memory for the status, off the loop: a GPU's driver can take seconds to answer."""

import asyncio
import contextlib
import time
from collections.abc import Mapping

from sparkserve.core.background import run_in_thread
from sparkserve.core.errors import SparkserveError
from sparkserve.runtime import memory_use
from sparkserve.store import servers

_WAIT_SECONDS = 0.2
_REST_SECONDS = 1  # between measurements, however often the status is asked for
_STALE_SECONDS = 30


class MemoryMeter:
    def __init__(self) -> None:
        self._held: Mapping[str, int] = {}
        self._measuring: asyncio.Task[None] | None = None
        self._measured_at = float("-inf")

    async def read(self) -> Mapping[str, int]:
        """Return the bytes that each engine holds. If a new measurement is slow, return the last, if it is recent."""
        if not self._measuring and time.monotonic() - self._measured_at >= _REST_SECONDS:
            self._measuring = asyncio.create_task(self._measure())
            await asyncio.wait([self._measuring], timeout=_WAIT_SECONDS)
        return self._held if time.monotonic() - self._measured_at < _STALE_SECONDS else {}

    async def _measure(self) -> None:
        held = {}
        try:
            with contextlib.suppress(SparkserveError, OSError):  # as when the gateway is out of open files
                held = await run_in_thread(_measure_engines)
        finally:
            self._held, self._measuring, self._measured_at = held, None, time.monotonic()


def _measure_engines() -> dict[str, int]:
    return memory_use.measure_servers([server for server in servers.list_running() if server.gateway])
