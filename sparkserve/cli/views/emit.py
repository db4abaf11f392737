"""Shows what `emit` made, or where it put it."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import Struct

from sparkserve.cli import output
from sparkserve.cli.output import Result
from sparkserve.cli.views.lineup import NamedPlan, fold_draft_notes, name_plans
from sparkserve.core.finding import Finding
from sparkserve.core.plan import Verdict
from sparkserve.emit import writing
from sparkserve.emit.emission import Emission
from sparkserve.emit.uninstalling import Uninstalled
from sparkserve.resolve.lineup import judge_lineup


class _File(Struct):
    name: str
    text: str
    path: Path | None = None
    backup: Path | None = None


class EmitReport(Struct):
    verdict: Verdict
    models: list[NamedPlan]
    findings: Sequence[Finding]
    target: str
    files: list[_File]
    next: Sequence[str]


class _Removed(Struct):
    path: Path
    backup: Path


class UninstallReport(Struct):
    removed: list[_Removed]
    next: Sequence[str]


def describe_emission(made: Emission) -> Result[EmitReport]:
    files = [
        _report_file(name, made.texts[name], each) for name, each in itertools.zip_longest(made.texts, made.written)
    ]
    verdict = judge_lineup(made.models)
    report = EmitReport(verdict, name_plans(made.models), made.findings, made.target, files, made.next_steps)
    raw = None if made.written else "\n".join(made.texts.values()).encode()
    aside = fold_draft_notes(made.findings, made.models)
    return Result(report, map(output.sanitize, _format_written(made)), (), made.exit_code, aside, raw)


def describe_uninstalled(done: Uninstalled) -> Result[UninstallReport]:
    removed = [_Removed(path, backup) for path, backup in done.backups.items()]
    lines = [f"Removed {each.path}; a copy is {each.backup}" for each in removed]
    lines += ["Now run:", *(f"  {step}" for step in done.next_steps)]
    return Result(UninstallReport(removed, done.next_steps), map(output.sanitize, lines))


def _format_written(made: Emission) -> Iterator[str]:
    for each in made.written:
        yield f"Wrote {each.path}; the old one is {each.backup}" if each.backup else f"Wrote {each.path}"
    if made.next_steps:
        yield from ["Now run:", *(f"  {step}" for step in made.next_steps)]


def _report_file(name: str, text: str, written: writing.Written | None) -> _File:
    if not written:
        return _File(name, text)
    return _File(name, written.text, written.path.absolute(), written.backup and written.backup.absolute())
