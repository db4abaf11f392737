"""Something that the user should know, with what to do about it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Level = Literal["error", "warning", "note"]
LONGEST_FIX = 400
SCHEMA = 1  # of every JSON result


@dataclass(frozen=True)
class Finding:
    """An error, warning or note, with the step that mends it."""

    level: Level
    code: str
    message: str
    fix: str = ""
    tight: bool = False  # a warning that lowers the verdict
    change: Mapping[str, Any] = field(default_factory=dict)  # the settings that would cure it; None unsets one
    env: Mapping[str, str] = field(default_factory=dict)  # the variables that would cure it
    subject: str = ""  # the model that the message names already

    def as_json(self) -> dict[str, str]:
        fix = self.fix if len(self.fix) <= LONGEST_FIX else self.fix[: LONGEST_FIX - 3] + "..."
        return {"level": self.level, "code": self.code, "message": self.message, "fix": fix}


def sort_findings(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Sort findings with the gravest first, and drop repeats of a message."""
    unique = {finding.message: finding for finding in findings}
    return tuple(sorted(unique.values(), key=lambda f: (("error", "warning", "note").index(f.level), not f.tight)))
