"""The result of a command that works on several models, where one that fails does not hide the others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sparkserve.cli import output
from sparkserve.core.errors import SparkserveError
from sparkserve.core.finding import Finding, sort_findings


@dataclass(frozen=True)
class Section:
    """One model's part of the output."""

    fields: dict[str, Any]
    lines: Sequence[str] = ()
    findings: Sequence[Finding] = ()
    exit_code: int = 0


_NOTHING = Section({})


def describe_error(name: str, error: SparkserveError, fields: dict[str, Any]) -> Section:
    return Section(fields, [], [error.finding(f"{name}: ")], error.exit_code)


def show_sections(models: Mapping[str, Section], whole: Section = _NOTHING) -> int:
    """`whole` has what is about no one model. Returns the exit code."""
    sections = [*models.values(), whole]
    output.print_result(
        {"models": [{"name": name, **section.fields} for name, section in models.items()], **whole.fields},
        [line for section in sections for line in section.lines],
        sort_findings(finding for section in sections for finding in section.findings),
    )
    return min((section.exit_code for section in sections if section.exit_code), default=0)
