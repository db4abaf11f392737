"""Counts a start's time against its limit. Time in which kernels are being compiled is not counted."""

import contextlib
import time
from pathlib import Path

from sparkserve.runtime.log_reader import LogReader

_COMPILERS = {"nvcc", "cicc", "ptxas", "cudafe++", "fatbinary", "nvlink", "cc1", "cc1plus", "clang", "clang++"}
_LOOK_SECONDS = 0.5
_WORTH_SAYING_SECONDS = 1.5  # every start runs a C compiler for a moment
_PAUSE_SECONDS = 10  # between two compilers of one build; after a longer one, the build is over
LONGEST_COMPILE_SECONDS = 7200  # a compiler can loop for ever too


class StartClock:
    def __init__(self, limit: float, keeper: int, log: LogReader, *, in_container: bool) -> None:
        self.limit = limit
        self._keeper, self._log, self._in_container = keeper, log, in_container
        self._began = self._looked = self._last_compile = time.monotonic()
        self._compiled: dict[str, float] = {}  # seconds, by the phase that they fell in
        self._work: dict[int, float] = {}
        self._compile_lines = 0

    @property
    def seconds_left(self) -> float:
        spared = min(sum(self._compiled.values()), LONGEST_COMPILE_SECONDS)
        return self.limit + spared - (time.monotonic() - self._began)

    def describe_phase(self, phase: str | None = None) -> str:
        """Return what the engine is doing, and count any time spent compiling. Without a phase, the log gives it."""
        self._log.catch_up()
        is_logged = self._log.is_compiling and not phase
        phase = phase or self._log.phase
        if (passed := time.monotonic() - self._looked) >= _LOOK_SECONDS:
            self._looked += passed
            if self._has_compiled_more():
                self._compiled[phase] = self._compiled.get(phase, 0) + passed
                self._last_compile = self._looked
        is_recent = self._looked - self._last_compile < _PAUSE_SECONDS
        is_compiling = is_logged or (is_recent and self._compiled.get(phase, 0) >= _WORTH_SAYING_SECONDS)
        return f"compiling kernels, while {phase}" if is_compiling and "compiling" not in phase else phase

    def _has_compiled_more(self) -> bool:
        """Return True if a compiler has worked, or the log has told of one, since the last look.

        A busy engine is no sign, since one that waits for a lost rank spins too.
        """
        work, lines = self._work, self._compile_lines
        self._work, self._compile_lines = self._measure_compilers(), self._log.compile_lines
        return self._compile_lines > lines or any(seconds != work.get(pid) for pid, seconds in self._work.items())

    def _measure_compilers(self) -> dict[int, float]:
        """Return the processor time that each running compiler has used, by pid."""
        import psutil

        processes, found = [], {}
        with contextlib.suppress(psutil.Error):
            processes = [*psutil.process_iter()] if self._in_container else psutil.Process(self._keeper).children(True)
        for process in processes:
            with contextlib.suppress(psutil.Error, OSError):
                if process.name() in _COMPILERS and (not self._in_container or _is_in_container(process.pid)):
                    found[process.pid] = sum(process.cpu_times()[:2])
        return found


def _is_in_container(pid: int) -> bool:
    """Return True if a process is in a container, where it is the daemon's child and not the keeper's."""
    groups = Path(f"/proc/{pid}/cgroup").read_text()
    return "docker" in groups or "libpod" in groups
