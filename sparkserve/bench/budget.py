"""The time that a search may take."""

import contextlib
import signal
import time
from collections.abc import Iterator


class BudgetSpent(BaseException):
    """Raised when a search's time is up.

    Like Ctrl-C, it passes every handler of errors, and whatever was started is stopped on its way.
    """


class Budget:
    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    @property
    def seconds_left(self) -> float:
        return self._end - time.monotonic()

    @contextlib.contextmanager
    def enforce(self) -> Iterator[None]:
        """Raise BudgetSpent in the block when the time is up. It takes a signal to break into a start or a request."""

        def interrupt(*_: object) -> None:
            raise BudgetSpent

        if (left := self.seconds_left) <= 0:
            raise BudgetSpent
        before = signal.signal(signal.SIGALRM, interrupt)
        try:
            signal.setitimer(signal.ITIMER_REAL, left)
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before)
