"""The limit on each thing that clients can use up. docs/gateway.md states them."""

import contextlib
import ctypes
import gc
import resource
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from sparkserve.core.units import MIB

BODY_BYTES = 64 * MIB
ALL_BODIES_BYTES = 256 * MIB
BODY_FIELDS = 1000
BODY_SECONDS = 300
LAG_BYTES = 32 * MIB  # of an answer that its client has not read yet
ALL_LAG_BYTES = 128 * MIB
CATCH_UP_SECONDS = 10  # for a client that lags by more
STALL_SECONDS = 120  # for a client that reads nothing at all
_MOST_REQUESTS = 8192
_OWN_FILES = 256  # kept back for logs, starts and probes


@dataclass
class Quota:
    """An amount that all requests draw on."""

    limit: int
    used: int = 0
    by_key: Counter[str] = field(default_factory=Counter)

    @contextlib.contextmanager
    def lease(self, key: str | None = None) -> Iterator[Callable[[int], bool]]:
        """Yield a function that sets how much this request holds, or returns False if that much is not left.

        A key may hold no more than it leaves free, so that none can shut the others out.
        """
        held = 0

        def resize(amount: int) -> bool:
            nonlocal held
            # The last eighth is kept for small amounts, so that a few large ones cannot shut everyone out.
            limit = self.limit if amount <= MIB else self.limit * 7 // 8
            more = amount - held
            if more > 0 and self.used + more > (
                limit if key is None else min(limit, self.limit - self.by_key[key] - more)
            ):
                return False
            self.used, held = self.used + more, amount
            if more and key is not None:
                self.by_key[key] += more
            return True

        try:
            yield resize
        finally:
            resize(0)


def return_freed_memory() -> None:
    """Have this long-lived process give back to the system what it frees. On a Spark that is the GPU's memory."""
    gc.freeze()
    gc.set_threshold(2000)  # a short command hardly collects at all
    trim_threshold, mmap_threshold = -1, -3  # from malloc.h
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(mmap_threshold, MIB // 2)
        mallopt(trim_threshold, 2 * MIB)


def raise_file_limit() -> int:
    """Allow this process all the open files that it may have, and return how many requests those allow at once.

    A request takes one file for its client and one for its engine. A third is for connections that are being refused.
    """
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = min(hard, 3 * _MOST_REQUESTS + _OWN_FILES)
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    return max((files - _OWN_FILES) // 3, 8)
