"""Shows events as they come: live on a terminal, and a line for each step elsewhere."""

import contextlib
import sys
import threading
import time
from typing import TYPE_CHECKING

import click

from sparkserve.cli import output
from sparkserve.cli.views.plan import summarize_plan
from sparkserve.core import events
from sparkserve.core.units import plural, size

if TYPE_CHECKING:
    from rich.progress import Progress, ProgressColumn

_QUIET_SECONDS = 2  # between the lines of a transfer, where there is no terminal
_WAITS = {"start": "another server's start", "memory": "a stopped engine's memory", "tune": "another tune"}


class TerminalReporter(events.Reporter):
    def __init__(self) -> None:
        self._activity: _Steps | _Transfer | None = None
        self._display = contextlib.ExitStack()

    def report(self, event: events.Event) -> None:
        match event:
            case events.Planned(plan, findings):
                output.print_progress(*summarize_plan(plan), *output.format_findings(findings))
            case events.Noticed(findings):
                output.print_progress(*output.format_findings(findings))
            case events.Waiting(on):
                output.print_progress(f"Waiting for {_WAITS[on]}.")
            case events.Expected(sentence) | events.Happened(sentence):
                output.print_progress(output.sanitize(sentence))
            case events.NodeFound(host, address, interface, free_bytes):
                link = f"{address} on {interface}" if interface else address
                output.print_progress(output.sanitize(f"{host}: {link}, {size(free_bytes)} free"))
            case events.Copying(host, files, count):
                output.print_progress(f"Copying {plural(files, 'file')} ({size(count)}) to {host}.")
            case events.StepBegan(name):
                if not isinstance(self._activity, _Steps):
                    self._activity = _Steps(self._display)
                self._activity.begin(output.sanitize(name))
            case events.TransferBegan(title, total):
                self._activity = _Transfer(self._display, output.sanitize(title), total)
            case events.Transferred(count) if isinstance(transfer := self._activity, _Transfer):
                transfer.advance(count)
            case events.Finished():
                self._activity = None
                self._display.close()

    def confirm_install(self, engine_label: str) -> bool:
        return output.can_ask() and click.confirm(f"Install {engine_label} now (several GB)?", True, err=True)


class _Steps:
    def __init__(self, display: contextlib.ExitStack) -> None:
        self._began = time.monotonic()
        self._spinner: Progress | None = None
        if sys.stderr.isatty():
            from rich.progress import SpinnerColumn, TimeElapsedColumn

            self._spinner = display.enter_context(_make_display([SpinnerColumn()], [TimeElapsedColumn()], True))
            self._task = self._spinner.add_task("")

    def begin(self, name: str) -> None:
        line = f"{time.monotonic() - self._began:5.0f} s  {name}"
        if self._spinner:
            self._spinner.console.print(line, style="dim", markup=False, highlight=False)
            self._spinner.update(self._task, description=name)
        else:
            output.print_progress(line)


class _Transfer:
    def __init__(self, display: contextlib.ExitStack, title: str, total: int) -> None:
        self._total, self._done, self._told = total, 0, time.monotonic()
        self._lock = threading.Lock()
        self._bar: Progress | None = None
        if sys.stderr.isatty():
            from rich.progress import BarColumn, DownloadColumn, TimeRemainingColumn, TransferSpeedColumn

            columns = [BarColumn(), DownloadColumn(binary_units=True), TransferSpeedColumn(), TimeRemainingColumn()]
            self._bar = display.enter_context(_make_display([], columns, False))
            self._task = self._bar.add_task(title, total=total)
        else:
            output.print_progress(f"{title} ({size(total)})")

    def advance(self, count: int) -> None:
        if self._bar:
            self._bar.advance(self._task, count)
            return
        with self._lock:
            before, done, total = self._done, self._done + count, self._total
            self._done = done
            is_next_tenth = 0 < done <= total and 10 * done // total > 10 * before // total
            if is_next_tenth and (done == total or time.monotonic() - self._told > _QUIET_SECONDS):
                self._told = time.monotonic()
                output.print_progress(f"  {done / total:4.0%}  {size(done)}")


def _make_display(left: "list[ProgressColumn]", right: "list[ProgressColumn]", transient: bool) -> "Progress":
    from rich.console import Console
    from rich.progress import Progress, TextColumn

    text = TextColumn("{task.description}", markup=False)
    return Progress(*left, text, *right, console=Console(stderr=True), transient=transient)
