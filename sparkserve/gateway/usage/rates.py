"""A model's tokens a second: by its engine's counter while it writes, and otherwise by the requests that have ended."""

import asyncio
import contextlib
import math
import time
from collections import deque
from collections.abc import Mapping

import aiohttp

from sparkserve.engines import routes, token_counts
from sparkserve.gateway.connection import EngineConnection
from sparkserve.gateway.dispatcher import Dispatcher

_SAMPLE_SECONDS = 2
_WINDOW_SECONDS = 5
_SHOWN_SECONDS = 10  # after the last request has ended
_WATCHED_SECONDS = 90  # an engine is asked only for so long after someone has asked for its rate


class Throughput:
    def __init__(self) -> None:
        self.asked_at = -math.inf
        self._ended: deque[tuple[float, float, int]] = deque(maxlen=256)  # each request's start, end and tokens
        self._samples: deque[tuple[float, float]] = deque(maxlen=2)  # of the engine's counter, with their times

    def add(self, tokens: int, seconds: float) -> None:
        now = time.monotonic()
        self._ended.append((now - seconds, now, tokens))

    def add_sample(self, count: float | None) -> None:
        """Take a reading of the engine's counter, or None where it is idle or has none."""
        if count is None:
            self._samples.clear()
        else:
            self._samples.append((time.monotonic(), count))

    def measure(self, is_busy: bool) -> float:
        self.asked_at = time.monotonic()
        if is_busy and len(self._samples) == 2:
            (then, before), (now, count) = self._samples
            if count > before:
                return (count - before) / (now - then)
        return self._measure_ended() if self._ended and self.asked_at - self._ended[-1][1] < _SHOWN_SECONDS else 0

    def _measure_ended(self) -> float:
        """Return the rate at the end of the last busy stretch, with each request's tokens spread over its time."""
        start, last_end, _ = self._ended[-1]
        stretch = []
        for began, ended, tokens in reversed(self._ended):
            if ended < start:
                break
            start = max(min(start, began), last_end - _WINDOW_SECONDS)
            stretch.append((began, ended, tokens))
        shares = (tokens * (ended - max(began, start)) / (ended - began) for began, ended, tokens in stretch)
        return sum(shares) / (last_end - start)


async def sample_engines(dispatcher: Dispatcher, throughputs: Mapping[str, Throughput]) -> None:
    """Keep reading the counter of each busy engine whose rate someone watches."""
    while True:
        await asyncio.sleep(_SAMPLE_SECONDS)
        for name, throughput in list(throughputs.items()):
            model, engine = dispatcher.scheduler.models.get(name), dispatcher.engines.get(name)
            is_watched = time.monotonic() - throughput.asked_at < _WATCHED_SECONDS
            if is_watched and model and model.in_flight and engine and engine.allotment:
                throughput.add_sample(await _read_counter(engine.connection))
            else:
                throughput.add_sample(None)


async def _read_counter(connection: EngineConnection) -> float | None:
    with contextlib.suppress(aiohttp.ClientError, TimeoutError):
        async with asyncio.timeout(_SAMPLE_SECONDS), connection.request("GET", routes.METRICS) as reply:
            return token_counts.read_generated(await reply.text(errors="replace"))
    return None
