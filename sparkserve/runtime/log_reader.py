"""Follows an engine's log as it grows, for the phase and for the figures that it reports."""

import os
import re
from pathlib import Path

from sparkserve.core.engine import Engine
from sparkserve.diagnosis.log_text import COLOUR
from sparkserve.engines import log_lines

KERNELS = {"attention_backend": "attention", "gemm_backend": "linear layers", "moe_backend": "experts"}
_LONGEST_LINE = 2**16


class LogReader:
    """Follows a log from its start."""

    def __init__(self, path: Path, engine: Engine) -> None:
        self.path = path
        self.phase = "starting the engine" if engine.packaging else "starting Python"
        self.is_compiling = False  # it has said so in this phase
        self.compile_lines = 0  # how often; a progress bar counts each time that it is drawn
        self.figures: dict[str, str] = {}  # the latest of each
        self.kernels: dict[str, list[str]] = {}  # in order: mixed precision and a draft bring several of a kind
        self._phases = [(re.compile(pattern), phase) for pattern, phase in engine.phases]
        self._figures = {name: re.compile(pattern) for name, pattern in engine.figures.items()}
        self._position = 0
        self._unfinished = ""

    def catch_up(self) -> None:
        """Read what has been added to the log, and update the phase, the figures and the kernels."""
        try:
            with self.path.open("rb") as file:
                is_replaced = file.seek(0, os.SEEK_END) < self._position  # as happens to a log that is full
                file.seek(0 if is_replaced else self._position)
                news = file.read().decode(errors="replace")
                self._position = file.tell()
        except FileNotFoundError:
            return
        self.compile_lines += len(log_lines.COMPILING.findall(news))
        text, _, rest = (self._unfinished + news).rpartition("\n")
        self._unfinished = rest[-_LONGEST_LINE:]
        for line in COLOUR.sub("", text).splitlines():
            self._note_phase(line)
            for name, pattern in self._figures.items():
                if match := pattern.search(line):
                    self._note_figure(name, next(filter(None, match.groups())))
        self._note_phase(self._unfinished)  # a progress bar ends its line only when it is done

    def number(self, name: str) -> float | None:
        """Return the latest logged value of a figure, or None if there is none."""
        try:
            return float(self.figures[name].replace(",", ""))
        except (KeyError, ValueError):
            return None

    def _note_figure(self, name: str, text: str) -> None:
        if name not in KERNELS:
            self.figures[name] = text
        elif text not in self.kernels.setdefault(name, []):
            self.kernels[name].append(text)

    def _note_phase(self, line: str) -> None:
        for position, (pattern, phase) in enumerate(self._phases):
            if pattern.search(line):
                self.phase, self._phases = phase, self._phases[position + 1 :]  # phases only go forward
                self.is_compiling = False
                break
        self.is_compiling = self.is_compiling or bool(log_lines.COMPILING.search(line))
