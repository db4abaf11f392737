"""Decides when the host is too short of memory. The keeper runs it, so it uses the standard library alone.

Cgroup limits do not count CUDA memory where memory is unified, so the host's own figures are all there is to go by.
"""

import os
import re
from collections import deque

from sparkserve.core.units import GIB, size

_FIGURES = re.compile(rb"^(?:MemAvailable|SwapTotal|SwapFree): +(\d+)", re.MULTILINE)
_FASTEST_FALL = 64 * GIB  # a second; a bad load has taken 128 GB in 3 s
_FAST_FALL = GIB / 2
_HURRIED_SECONDS = 0.01
_CALM_SECONDS = (0.05, 0.25)
_SWAP_WINDOW_SECONDS = 10


def measure_memory() -> tuple[int, int]:
    """Return the bytes that are available, and the bytes of swap in use."""
    descriptor = os.open("/proc/meminfo", os.O_RDONLY)
    try:
        available, swap, swap_free = map(int, _FIGURES.findall(os.read(descriptor, 1024)))
    finally:
        os.close(descriptor)
    return available * 1024, (swap - swap_free) * 1024


class Guard:
    """Watches available memory against a floor.

    Only the level stops an engine. A fast fall just shortens the pause, since a healthy KV allocation is one too.
    """

    def __init__(self, floor: int) -> None:
        self.floor = floor
        self.pause = 0.0  # until the next look
        self._swap: deque[tuple[float, int]] = deque(maxlen=_SWAP_WINDOW_SECONDS)  # one reading a second
        self._last = (0.0, 0)

    def look(self, now: float, available: int, swapped: int) -> str | None:
        """Take a reading of memory, and return the reason to stop the engine if the floor has been reached."""
        if not self._swap or now - self._swap[-1][0] >= 1:
            self._swap.append((now, swapped))
        # Swapping holds the available figure up while the host grinds to a halt, so it counts as memory gone.
        growth = max(swapped - min(used for _, used in self._swap), 0)
        room = available - growth - self.floor
        then, earlier_room = self._last
        self._last = now, room
        is_falling = earlier_room - room > _FAST_FALL * (now - then)
        shortest, longest = _CALM_SECONDS
        self.pause = _HURRIED_SECONDS if is_falling else min(max(room / _FASTEST_FALL, shortest), longest)
        if room > 0:
            return None
        swapping = f" and swap had just grown by {size(growth)}" if growth else ""
        return f"{size(available)} was available{swapping}; the floor is {size(self.floor)}"
