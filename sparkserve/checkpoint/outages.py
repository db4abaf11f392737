"""Waits for a Hub that is busy, down or out of reach, and says that it is waiting."""

import contextlib
import contextvars
import os
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from sparkserve.core.errors import SparkserveError, warn
from sparkserve.core.finding import Finding

T = TypeVar("T")

DOWNLOAD_SECONDS = 600  # two of the Hub's rate-limit windows
_READ_SECONDS = 15  # someone is waiting for a plan
_NEVER_REACHED_SECONDS = 1.5
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 15.0

_patience = contextvars.ContextVar("patience", default=_READ_SECONDS)
_quiet_until = 0.0


class Unreachable(SparkserveError):
    """The network or the Hub failed; the same request may work later."""


class Busy(Unreachable):
    """The Hub answered, but with a rate limit or a server error."""

    def __init__(self, message: str, fix: str, *, code: str, asked_seconds: float) -> None:
        super().__init__(message, fix, code=code)
        self.asked_seconds = asked_seconds  # 0 where it did not say how long to wait


class Backoff:
    """The pauses between the tries of one request."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        with contextlib.suppress(ValueError):
            self._patience = max(0, float(os.environ.get("SPARKSERVE_HUB_PATIENCE", "")))
        self._waited, self._pause = 0.0, _FIRST_PAUSE

    def wait(self, error: Unreachable, *, was_reached: bool = True) -> None:
        """Sleep before the next retry, or raise the error once the patience is spent.

        A network that never worked is not worth a long wait.
        """
        asked = error.asked_seconds if isinstance(error, Busy) else 0
        is_worth_waiting = was_reached or isinstance(error, Busy)
        patience = self._patience if is_worth_waiting else min(self._patience, _NEVER_REACHED_SECONDS)
        left = patience - self._waited
        if left <= 0 or asked > left:
            raise error
        seconds = max(asked, min(self._pause, left))
        _announce_wait(error, seconds, left)
        time.sleep(seconds)
        self._waited, self._pause = self._waited + seconds, min(2 * self._pause, _LONGEST_PAUSE)


@contextlib.contextmanager
def wait_patiently() -> Iterator[None]:
    """Let the Hub look-ups of a block retry for as long as a download does. It is for work that runs unattended."""
    token = _patience.set(DOWNLOAD_SECONDS)
    try:
        yield
    finally:
        _patience.reset(token)


def get_patience() -> float:
    """Return the seconds for which this thread retries a look-up. Work for another thread must take it along."""
    return _patience.get()


def retry_while_busy(request: Callable[[], T], patience: float | None = None) -> T:
    backoff = Backoff(patience or get_patience())
    while True:
        try:
            return request()
        except Busy as error:
            backoff.wait(error)


def _announce_wait(error: Unreachable, seconds: float, left: float) -> None:
    """Say that we are waiting to retry, once for all the streams that meet an outage."""
    global _quiet_until
    if (now := time.monotonic()) >= _quiet_until:
        _quiet_until = now + seconds
        message = f"{error.message} Waiting {seconds:.3g} s to try again; giving up in {left:.0f} s."
        warn(Finding("note", "hub-wait", message))
