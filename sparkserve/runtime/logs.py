"""Reads an engine's log: as it grows, for the phase and the figures, and after a failure for the cause."""

import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from sparkserve.core.engine import Engine

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_PREFIX = re.compile(r"^(\([\w:-]+ pid=\d+\) ?|\[rank\d+\]: ?|(ERROR|WARNING|INFO) [\d-]+ [\d:]+ \[[^\]]*\] ?)+")
_EXCEPTION = re.compile(r"(^|\s)[\w.]*(Error|Exception)\b(:|$)|\berror:|Fatal Python error|^Killed|Segmentation fault")
_WRAPPER = re.compile(r"Engine core init|EngineDeadError|Scheduler hit an exception|Received sigquit|^WARNING|Warning:")
_LONGEST_LINE = 2**16


class Reader:
    """Follows a log from its start."""

    def __init__(self, path: Path, engine: Engine) -> None:
        self.path = path
        self.phase = "starting Python"
        self.figures: dict[str, str] = {}
        self._phases = [(re.compile(pattern), phase) for pattern, phase in engine.phases]
        self._figures = {name: re.compile(pattern) for name, pattern in engine.figures.items()}
        self._position = 0
        self._unfinished = ""

    def catch_up(self) -> None:
        with self.path.open("rb") as file:
            file.seek(self._position)
            text = self._unfinished + file.read().decode(errors="replace")
            self._position = file.tell()
        self._unfinished = text.rpartition("\n")[2][-_LONGEST_LINE:]
        for line in _COLOUR.sub("", text).splitlines():
            for position, (pattern, phase) in enumerate(self._phases):
                if pattern.search(line):
                    self.phase, self._phases = phase, self._phases[position + 1 :]  # phases only go forward
                    break
            for name, pattern in self._figures.items():
                if match := pattern.search(line):
                    self.figures[name] = next(filter(None, match.groups()))


def lines(path: Path) -> Iterator[str]:
    with path.open(errors="replace") as file:
        while line := file.readline(_LONGEST_LINE):
            yield _COLOUR.sub("", line).rstrip()


def root_cause(path: Path) -> list[str]:
    """The first error that is not a wrapper around another; failing that, the log's end."""
    cause: list[str] = []
    last: deque[str] = deque(maxlen=6)
    for raw in lines(path):
        line = _PREFIX.sub("", raw)
        if cause and line.startswith(" ") and len(cause) < 4:  # such as the detail of a validation error
            cause.append(line)
        elif cause:
            break
        elif (
            _EXCEPTION.search(line) and not line.startswith(" ") and not _WRAPPER.search(raw) and " WARNING " not in raw
        ):
            cause = [line]
        elif line.strip():
            last.append(line)
    return [line[:600] for line in cause or last]
