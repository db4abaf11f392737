"""Follows an engine's log as it grows, for the phase and for the figures that it reports."""

import re
from pathlib import Path

from sparkserve.core.engine import Engine
from sparkserve.runtime.records import COLOUR

_LONGEST_LINE = 2**16


class Reader:
    """Follows a log from its start."""

    def __init__(self, path: Path, engine: Engine) -> None:
        self.path = path
        self.phase = "starting Python"
        self.figures: dict[str, str] = {}  # the latest of each
        self.seen: dict[str, set[str]] = {}  # all of each: layers of one model may get different kernels
        self._phases = [(re.compile(pattern), phase) for pattern, phase in engine.phases]
        self._figures = {name: re.compile(pattern) for name, pattern in engine.figures.items()}
        self._position = 0
        self._unfinished = ""

    def catch_up(self) -> None:
        try:
            with self.path.open("rb") as file:
                file.seek(self._position if file.seek(0, 2) >= self._position else 0)  # a full log starts afresh
                text = self._unfinished + file.read().decode(errors="replace")
                self._position = file.tell()
        except FileNotFoundError:
            return
        text, _, rest = text.rpartition("\n")
        self._unfinished = rest[-_LONGEST_LINE:]
        for line in COLOUR.sub("", text).splitlines():
            self._note_phase(line)
            for name, pattern in self._figures.items():
                if match := pattern.search(line):
                    self.figures[name] = next(filter(None, match.groups()))
                    self.seen.setdefault(name, set()).add(self.figures[name])
        self._note_phase(self._unfinished)  # a progress bar ends its line only when it is done

    def number(self, name: str) -> float | None:
        try:
            return float(self.figures[name].replace(",", ""))
        except (KeyError, ValueError):
            return None

    def _note_phase(self, line: str) -> None:
        for position, (pattern, phase) in enumerate(self._phases):
            if pattern.search(line):
                self.phase, self._phases = phase, self._phases[position + 1 :]  # phases only go forward
                return
