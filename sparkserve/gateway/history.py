"""What has happened at the gateway, for its log and its status. No prompt or answer ever reaches this."""

import contextlib
import time
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from sparkserve.core.errors import SparkserveError
from sparkserve.core.events import Happened, Reporter
from sparkserve.core.finding import Finding
from sparkserve.gateway.scheduling.messages import Swap
from sparkserve.runtime.keeper import log_writer
from sparkserve.store import servers

_KEPT_SWAPS = 20


@dataclass
class FailedRun:
    at: float
    log: BinaryIO | None = None  # held open, since later runs rename the file and then delete it
    is_mended: bool = False  # the entry has been ready since


class History:
    def __init__(self, reporter: Reporter, log: Path) -> None:
        log.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._log = log_writer.LogWriter(log, log_writer.begin_log(log))
        self.log_path = log
        self.failures: dict[str, FailedRun] = {}  # each entry's last
        self.swaps: deque[tuple[float, Swap]] = deque(maxlen=_KEPT_SWAPS)
        self.swap_counts: Counter[str] = Counter()
        self.failure_counts: Counter[str] = Counter()
        self.request_counts: Counter[str] = Counter()
        self._reporter = reporter

    def note(self, sentence: str) -> None:
        line = f"{time.strftime('%F %T')} {sentence}"
        self._log.say(line)
        self._reporter.report(Happened(line))

    def note_swap(self, swap: Swap) -> None:
        self.swaps.append((time.time(), swap))
        self.swap_counts[swap.model] += 1
        if failure := self.failures.get(swap.model):
            failure.is_mended = True

    def note_failed_run(self, name: str, began: float) -> None:
        """Note that a run has failed, and keep its log if it got as far as writing one."""
        if (last := self.failures.get(name)) and last.log:
            last.log.close()
        self.failures[name] = failure = FailedRun(time.time())
        with contextlib.suppress(OSError):
            if (path := servers.locate_log(name)).stat().st_mtime >= began:
                failure.log = path.open("rb")

    def note_failure(self, name: str, error: SparkserveError) -> None:
        self.failure_counts[name] += 1
        self.note_findings(name, [error.finding()])

    def note_findings(self, name: str, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self.note(f"{name}: {finding.level}: {finding.message} {finding.fix}".strip())
