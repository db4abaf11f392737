"""Prints results on standard output, as text or one JSON object, and progress on standard error."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Generic, TypeVar

import click

from sparkserve.core.errors import FindingWarning, SparkserveError
from sparkserve.core.finding import SCHEMA, Finding

_COLOURS = {"error": "red", "warning": "yellow", "note": "cyan"}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_Data = TypeVar("_Data", covariant=True)


@dataclass(frozen=True, eq=False, repr=False)  # --help defines it too, and those methods are slow to make
class Result(Generic[_Data]):
    """What a command returns. The fields of `data` are its JSON, and `lines` is its text.

    `findings` follow both. Findings that `lines` or `aside` show in the text belong in a `findings` field of `data`.
    """

    data: _Data
    lines: Iterable[str] = ()
    findings: Sequence[Finding] = ()
    exit_code: int = 0
    aside: Sequence[Finding] = ()  # for standard error, where the text is meant to be run or saved
    raw: bytes | None = None  # a file's content, printed in place of `lines` whatever the locale


class _Run:
    def __init__(self, as_json: bool = False) -> None:
        self.as_json = as_json
        self.answered = False
        self.warnings: list[Finding] = []


_run = _Run()


def begin(as_json: bool) -> None:
    global _run
    _run = _Run(as_json)


def wants_json() -> bool:
    return _run.as_json


def choose_exit_code(findings: Iterable[Finding]) -> int:
    return int(any(finding.level == "error" for finding in findings))


def render(result: Result[object]) -> int:
    """Print a result as text or JSON, and return its exit code. A run prints only its first JSON object."""
    if not _run.as_json:
        print_progress(*format_findings(result.aside))
        if result.raw is not None:
            click.echo(result.raw, nl=False)
        else:
            click.echo("\n".join([*result.lines, *format_findings(result.findings)]))
    elif not _run.answered:
        click.echo(format_json(result.data, [*result.findings, *_run.warnings]))
    _run.answered = True
    return result.exit_code


def print_preview(lines: Iterable[str], findings: Sequence[Finding]) -> Sequence[Finding]:
    """Print the start of a text result ahead of a question. Return the findings that are still to be shown."""
    if _run.as_json:
        return findings
    render(Result(None, lines, findings))
    return ()


def format_json(data: object, findings: Iterable[Finding]) -> str:
    import json

    fields = _list_fields(data)
    found = [*fields.get("findings", ()), *findings]
    return json.dumps({"schema": SCHEMA, **fields, "findings": found}, indent=2, default=_encode_value)


def _encode_value(value: object) -> object:
    return str(value) if isinstance(value, os.PathLike) else _list_fields(value)


def _list_fields(record: Any) -> dict[str, Any]:
    """Return a record's JSON fields: what its `as_json` gives, or else its own.

    In a Struct, a field that `embeds` names is replaced by the fields of its value, and an UNSET one is left out.
    """
    from msgspec import UNSET, Struct, structs

    if record is None:
        return {}
    if hasattr(record, "as_json"):
        record = record.as_json()
    if not isinstance(record, Struct):
        return record if isinstance(record, dict) else asdict(record)
    fields: dict[str, Any] = {}
    for name, value in zip(record.__struct_encode_fields__, structs.astuple(record), strict=True):
        if value is not UNSET:
            fields |= _list_fields(value) if name in getattr(record, "embeds", ()) else {name: value}
    return fields


def print_progress(*lines: str) -> None:
    for line in lines:
        click.echo(line, err=True)


def print_failure(error: SparkserveError) -> int:
    finding = error.finding()
    print_progress(*format_findings([finding]))
    if _run.as_json:
        with contextlib.suppress(OSError):  # the failure may be that standard output cannot be written
            render(Result(None, findings=[finding]))
    return error.exit_code


def show_warning(message: Warning | str, *_: object, **__: object) -> None:
    """Print a warning of ours once, and keep it for the JSON result. A note is only progress, and is not kept."""
    if isinstance(message, FindingWarning) and message.finding not in _run.warnings:
        print_progress(*format_findings([message.finding]))
        if message.finding.level != "note":
            _run.warnings.append(message.finding)


def can_ask() -> bool:
    """Return True if a person is there to answer a question. A script must never be kept waiting."""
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
    """Lay out `text` beside a label. It wraps only on a terminal, so that a log keeps each message on one line."""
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
    """Replace control characters, since names and logs come from strangers and must not drive the terminal."""
    return _CONTROL.sub("?", text)


def measure_width() -> int:
    return min(shutil.get_terminal_size((120, 24)).columns, 140)
