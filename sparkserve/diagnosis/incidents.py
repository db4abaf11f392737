"""Puts a log's tracebacks together: each process's apart from the others', and a chain of exceptions as one."""

import re
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from sparkserve.diagnosis.log_text import HARMLESS_LEVELS, Block, LogLine
from sparkserve.engines import log_lines

# With these words a program says that it goes on.
EXCUSE = re.compile(
    r"(?i:\bignor(?:e|ed|ing)\b|\bfall(?:ing|s)? ?back\b|\bskipping\b|\bdisabl(?:ing|ed:)|\bretrying\b)"
    r"|but failed to import|Failed to load plugin|Exception in (?:thread|callback)|\w+Warning: |^\[?W\d{4} "
)
_HEADER = "Traceback (most recent call last)"
_FRAME = re.compile(r'[\s|]*File ["“](?P<path>[^"”]{1,500})["”], line \d+(?:, in (?P<function>\S+))?')
_CHAIN = re.compile(r"\s*(?:During handling of the above|The above exception was the direct cause)")
_ERROR = re.compile(
    r"[\s|]{0,8}(?:sparkserve: )?(?:[\w.]{0,200}(?:Error|Exception)(?::|$)|[\w .-]{0,40}\berror:|Fatal Python error"
    r"|what\(\):|Value error, |(?:ptxas|nvcc) (?:fatal|\S+, line \d+; error))"
)
_ANY_EXCEPTION = re.compile(r"[\s|]{0,8}[\w.]{0,200}[A-Z]\w+(?::|$)")  # only a traceback shows that it is one
_CLEAN_UP = re.compile(r"[\w.]*(?:KeyboardInterrupt|CancelledError|SystemExit|GeneratorExit)\b")
_PACKAGE = re.compile(r"(?:site|dist)-packages/(\w+)|.*/(vllm|sglang|flashinfer|transformers_modules)/")
_SIGNS = ("rror", "Exception", "Traceback", "what()", " fatal", "failed")
_LONGEST_MESSAGE = 400  # records; a failed build quotes all that its compiler said


class Frame(NamedTuple):
    path: str
    function: str
    source: str

    @property
    def package(self) -> str | None:
        return find_package(self.path)

    @property
    def is_entry(self) -> bool:
        """Return True if a process begins at this frame, so that nothing was left to catch the exception."""
        is_script = self.function == "<module>" and not self.package
        return is_script or self.function in ("_run_module_as_main", "_bootstrap")


@dataclass
class Raised:
    """One exception, or one line of error from a program that has no tracebacks."""

    record: int
    lines: list[str]
    frames: list[Frame]

    @property
    def text(self) -> str:
        return "\n".join(self.lines)


@dataclass
class Incident:
    """One traceback, or a chain of them, from one process."""

    records: list[int]
    is_fatal: bool = False  # it is known to have ended its process
    is_excused: bool = False  # it was logged as something that the engine lives with
    chain: list[Raised] = field(default_factory=list)  # the innermost first

    @property
    def frames(self) -> list[Frame]:
        return [frame for raised in reversed(self.chain) for frame in raised.frames]


def find_package(path: str) -> str | None:
    found = _PACKAGE.search(path) if "-packages/" in path else _PACKAGE.match(path)
    return found and (found[1] or found[2])


def find_incidents(block: Block) -> list[Incident]:
    if not any(sign in block.spaced for sign in _SIGNS):
        return []
    readers: dict[str, _ProcessReader] = {}
    for number, (record, text) in enumerate(zip(block.records, block.spaced.split("\n"), strict=True)):
        if record.process not in readers:
            readers[record.process] = _ProcessReader()
        readers[record.process].read(number, record, text)
    return [incident for reader in readers.values() for incident in reader.incidents if incident.chain]


class _ProcessReader:
    """Collects the incidents of one process, a record at a time."""

    def __init__(self) -> None:
        self.incidents: list[Incident] = []
        self._state: Literal["outside", "frames", "message", "chained"] = "outside"
        self._frames: list[Frame] = []
        self._level = ""  # of the open incident
        self._before = ("", "")  # the level and text of the last record outside an incident

    def read(self, number: int, record: LogLine, text: str) -> None:
        if not text.strip():
            return
        frame = _FRAME.match(text)
        if _HEADER in text or (frame and self._state != "frames"):
            if self._state != "chained":
                self._begin(record, text)
            self._state, self._frames = "frames", []
        elif _CHAIN.match(text) and self.incidents:
            self._state = "chained"
        elif not frame and not self._read_message(number, record, text):
            self._before = record.level, text
            return
        if frame:
            self._add_frame(Frame(frame["path"], frame["function"] or "", record.source))
        self.incidents[-1].records.append(number)

    def _begin(self, record: LogLine, text: str) -> None:
        """Start an incident, and judge from the line that introduces it whether it was fatal or caught."""
        level, before = self._before
        introduction = f"{before}\n{text}" if level == record.level and not record.is_dated else text
        is_fatal = bool(log_lines.FATAL.search(introduction))
        is_excused = record.level in HARMLESS_LEVELS or (not is_fatal and bool(EXCUSE.search(introduction)))
        self.incidents.append(Incident([], is_fatal, is_excused))
        self._level, self._before = record.level, ("", "")

    def _add_frame(self, frame: Frame) -> None:
        is_outermost = not self._frames and self._level not in HARMLESS_LEVELS
        if is_outermost and (frame.is_entry or log_lines.FATAL.search(f"in {frame.function}")):
            self.incidents[-1].is_fatal, self.incidents[-1].is_excused = True, False
        self._frames.append(frame)

    def _read_message(self, number: int, record: LogLine, text: str) -> bool:
        """Add a record to an incident's message, or start an incident with it. Return False if it belongs to none."""
        is_other_entry = record.is_dated or (record.level in HARMLESS_LEVELS and record.level != self._level)
        if self._state == "frames" and not is_other_entry:
            if self._frames and not (_ANY_EXCEPTION.match(text) or _ERROR.match(text)):
                return False
            self._add_raised(number, text, self._frames)
        elif self._state in ("message", "chained") and not is_other_entry and self._is_open(record, text):
            if _ERROR.match(text):  # one that the message quotes
                self._add_raised(number, text, self._frames)
            else:
                self.incidents[-1].chain[-1].lines.append(text)
        elif record.level == log_lines.FAILURE_LEVEL or (_ERROR.match(text) and record.level not in HARMLESS_LEVELS):
            self.incidents.append(Incident([]))
            self._level, self._frames = record.level, []
            self._add_raised(number, text, [])
        else:
            self._state = "frames" if self._state == "frames" else "outside"
            return False
        return True

    def _is_open(self, record: LogLine, text: str) -> bool:
        """Return True if the open incident's message may go on with this record.

        An exception that was caught must not swallow a later error.
        """
        incident = self.incidents[-1]
        if not incident.chain or len(incident.chain[-1].lines) > _LONGEST_MESSAGE or record.level != self._level:
            return False
        is_new = text.startswith("sparkserve:") or log_lines.FATAL.search(text) or EXCUSE.search(text[:80])
        return not is_new and not (incident.is_excused and not self._level)

    def _add_raised(self, number: int, text: str, frames: list[Frame]) -> None:
        text = text.lstrip(" |")
        if not _CLEAN_UP.match(text):
            self.incidents[-1].chain.append(Raised(number, [text], frames))
        self._state = "message"
