"""What has happened at the gateway, for its log and its status. No prompt or answer ever reaches this."""

import time
from collections import Counter, deque
from collections.abc import Iterable
from pathlib import Path

from sparkserve.core.errors import SparkserveError
from sparkserve.core.events import Happened, Reporter
from sparkserve.core.finding import Finding
from sparkserve.gateway.scheduling.messages import Swap
from sparkserve.runtime.keeper import log_writer

_KEPT_SWAPS = 20


class History:
    def __init__(self, reporter: Reporter, log: Path) -> None:
        log.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._log = log_writer.LogWriter(log, log_writer.begin_log(log))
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

    def note_failure(self, name: str, error: SparkserveError) -> None:
        self.failure_counts[name] += 1
        self.note_findings(name, [error.finding()])

    def note_findings(self, name: str, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self.note(f"{name}: {finding.level}: {finding.message} {finding.fix}".strip())
