"""Times the phases of a start, and says from earlier ones what to expect."""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace

from sparkserve import disk
from sparkserve.core.plan import Plan
from sparkserve.store import history
from sparkserve.store.history import Start

_RECENT = 3


class Stopwatch:
    """Times the phases of a start. Call it with the current phase at any time, and it passes the call on."""

    def __init__(self, on_phase: Callable[[str], None]) -> None:
        self._on_phase = on_phase
        self._seconds: dict[str, float] = {}  # a phase may come round again, as after a compile
        self._phase: str | None = None
        self._since = time.monotonic()

    def __call__(self, phase: str) -> None:
        self._count_time()
        self._phase = phase
        self._on_phase(phase)

    def read_phases(self) -> dict[str, float]:
        self._count_time()
        return {phase: round(seconds, 2) for phase, seconds in self._seconds.items()}

    def _count_time(self) -> None:
        before, self._since = self._since, time.monotonic()
        if self._phase:
            self._seconds[self._phase] = self._seconds.get(self._phase, 0) + self._since - before


def record_start(plan: Plan, phases: dict[str, float]) -> None:
    history.add_start(plan.facts, Start(_digest_settings(plan), phases))


def describe_expectation(plan: Plan) -> str | None:
    earlier, settings = history.read_starts(plan.facts), _digest_settings(plan)
    same = [start for start in earlier if start.settings == settings]
    if not earlier:
        return None
    if not same:
        return f"With other settings, a start took up to {max(start.seconds for start in earlier):.0f} s."
    # The first start with these settings filled the compile caches, so it says least about the next.
    warm = same[1:][-_RECENT:]
    phase, seconds = max(same[-1].phases.items(), key=lambda each: each[1], default=("", 0))
    about = f"about {statistics.median(each.seconds for each in warm):.0f}" if warm else f"up to {same[0].seconds:.0f}"
    return f"Expect {about} s; last time, {seconds:.0f} s went on {phase}."


def _digest_settings(plan: Plan) -> str:
    return disk.digest_key(replace(plan.settings, memory_fraction=None, kv_cache_bytes=None).chosen())[:12]
