"""All printing. Results go to standard output, as text or one JSON object; progress goes to standard error."""

from __future__ import annotations

import contextlib
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import click

from sparkserve.core.errors import FindingWarning, SparkserveError
from sparkserve.core.finding import SCHEMA, Finding

_COLOURS = {"error": "red", "warning": "yellow", "note": "cyan"}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


@dataclass
class _Run:
    as_json: bool = False
    answered: bool = False
    warnings: list[Finding] = field(default_factory=list)


_run = _Run()


def begin(as_json: bool) -> None:
    global _run
    _run = _Run(as_json)


def wants_json() -> bool:
    return _run.as_json


def print_result(fields: dict[str, Any], lines: Iterable[str], findings: Iterable[Finding] = ()) -> None:
    """Print a command's one result. `fields` may bring findings of its own, which `lines` then shows."""
    if not _run.as_json:
        click.echo("\n".join([*lines, *format_findings(findings)]))
    elif not _run.answered:
        import json

        found = [*fields.get("findings", ()), *(finding.as_json() for finding in (*findings, *_run.warnings))]
        click.echo(json.dumps({"schema": SCHEMA, **fields, "findings": found}, indent=2))
    _run.answered = True


def print_progress(*lines: str) -> None:
    for line in lines:
        click.echo(line, err=True)


def print_failure(error: SparkserveError) -> int:
    finding = error.finding()
    print_progress(*format_findings([finding]))
    if _run.as_json:
        with contextlib.suppress(OSError):  # the failure may be that standard output cannot be written
            print_result({}, [], [finding])
    return error.exit_code


def show_warning(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
    finding = message.finding if isinstance(message, FindingWarning) else Finding("warning", "plugin", str(message))
    if category.__module__.startswith("sparkserve") and finding not in _run.warnings:
        _run.warnings.append(finding)
        print_progress(*format_findings([finding]))


def can_ask() -> bool:
    """Whether a person is there to see a question and answer it. A script must never be kept waiting."""
    return not _run.as_json and all(each is not None and each.isatty() for each in (sys.stdin, sys.stdout, sys.stderr))


def confirm(question: str) -> bool:
    return click.confirm(sanitize(question), err=True)


def format_findings(findings: Iterable[Finding]) -> list[str]:
    lines = []
    for finding in findings:
        label = f"{finding.level}: "
        lines += hang_text(click.style(label, fg=_COLOURS[finding.level], bold=True), finding.message)
        lines += hang_text(click.style("fix: ".rjust(len(label)), dim=True), finding.fix)
    return lines


def hang_text(label: str, text: str) -> list[str]:
    """Text beside a label. It wraps only on a terminal, so that a log keeps each message on one line."""
    indent = len(click.unstyle(label))
    on_terminal = sys.stdout.isatty()
    room = max(measure_width() - indent, 30) if on_terminal else 10**6
    parts = sanitize(text).splitlines()
    lines = [
        line for part in parts for line in textwrap.wrap(part, room, break_long_words=False, break_on_hyphens=False)
    ]
    return [(" " * indent if number else label) + line for number, line in enumerate(lines)]


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [list(header), *([sanitize(str(cell)).replace("\n", " ") for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(cell.ljust(room) for cell, room in zip(row, widths, strict=True)).rstrip() for row in cells]
    return [click.style(lines[0], bold=True), *lines[1:]]


def sanitize(text: str) -> str:
    """Names and logs come from strangers, and must not drive the terminal."""
    return _CONTROL.sub("?", text)


def measure_width() -> int:
    return min(shutil.get_terminal_size((120, 24)).columns, 140)
