"""What long work tells its caller as it goes. The work itself never prints or asks."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from sparkserve.core.finding import Finding
from sparkserve.core.plan import Plan


class Event:
    pass


@dataclass(frozen=True)
class Planned(Event):
    """The plan that is about to be started, or that was refused."""

    plan: Plan
    findings: tuple[Finding, ...] = ()  # those of its own that have not been reported yet


@dataclass(frozen=True)
class Noticed(Event):
    """Findings that came up during the work."""

    findings: tuple[Finding, ...]


@dataclass(frozen=True)
class Waiting(Event):
    """The work is waiting for another start, for memory to come back, or for a tuning run."""

    on: Literal["start", "memory", "tune"]


@dataclass(frozen=True)
class Expected(Event):
    """How long a start should take, going by earlier ones."""

    sentence: str


@dataclass(frozen=True)
class Happened(Event):
    """A line for a gateway's log. It may come from any thread."""

    sentence: str


@dataclass(frozen=True)
class NodeFound(Event):
    host: str
    address: str
    interface: str | None
    free_bytes: int


@dataclass(frozen=True)
class Copying(Event):
    host: str
    files: int
    bytes: int


@dataclass(frozen=True)
class StepBegan(Event):
    name: str


@dataclass(frozen=True)
class TransferBegan(Event):
    title: str
    total_bytes: int


@dataclass(frozen=True)
class Transferred(Event):
    """More bytes of the current transfer are done. It may come from any thread."""

    bytes: int


@dataclass(frozen=True)
class Finished(Event):
    """The steps or the transfer are over, whether they worked or not."""


class Reporter:
    """Receives the events and questions of long work. This base ignores events and answers no; subclass it."""

    def report(self, event: Event) -> None:
        pass

    def confirm_install(self, engine_label: str) -> bool:
        return False


def report_findings(reporter: Reporter, findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Report the findings, if there are any, and return them for a caller that keeps them too."""
    if found := tuple(findings):
        reporter.report(Noticed(found))
    return found


@contextlib.contextmanager
def report_steps(reporter: Reporter) -> Iterator[Callable[[str], None]]:
    """Yield a function to call with the current step, as often as one likes. Only a change is reported."""
    current = ""

    def report_step(name: str) -> None:
        nonlocal current
        if name != current:
            current = name
            reporter.report(StepBegan(name))

    try:
        yield report_step
    finally:
        reporter.report(Finished())


@contextlib.contextmanager
def report_transfer(reporter: Reporter, title: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
    """Report a transfer's start and end, and yield a function to call with each count of bytes done."""
    try:
        reporter.report(TransferBegan(title, total_bytes))
        yield lambda count: reporter.report(Transferred(count))
    finally:
        reporter.report(Finished())
