"""The errors that a user sees. Each names a cause and a next step; the command line catches them once."""

import warnings
from collections.abc import Iterable

from sparkserve.core.finding import Finding, Level


class SparkserveError(Exception):
    exit_code = 1

    def __init__(self, message: str, fix: str, *, code: str = "failed") -> None:
        super().__init__(message)
        self.message = message
        self.fix = fix
        self.code = code

    def finding(self, preface: str = "", level: Level = "error") -> Finding:
        return Finding(level, self.code, preface + self.message, self.fix)


class InputError(SparkserveError):
    """Something that the user gave cannot be used."""

    exit_code = 2

    def __init__(self, message: str, fix: str, *, code: str = "bad-input") -> None:
        super().__init__(message, fix, code=code)


class FindingWarning(UserWarning):
    """Carries a finding as a Python warning, from code that has no result to put it in."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(f"{finding.message} {finding.fix}".rstrip())
        self.finding = finding


def warn(finding: Finding) -> None:
    """Issue a finding as a Python warning, from code that has neither a result nor a reporter to put it in."""
    warnings.warn(FindingWarning(finding), stacklevel=2)


def explain_os_error(error: OSError) -> SparkserveError:
    place = f": {error.filename}" if error.filename else ""
    fix = "Check the path, its permissions and the disk."
    return SparkserveError(f"{error.strerror or error}{place}.", fix, code="system")


def explain_unreadable(path: object, error: OSError) -> InputError:
    return InputError(f"Cannot read {path}: {error.strerror}.", "Check the path and its permissions.")


def closest(word: str, known: Iterable[str]) -> str | None:
    """Return the known word that is most like a misspelt one, or None if none is close."""
    import difflib

    return next(iter(difflib.get_close_matches(word, list(known), n=1, cutoff=0.7)), None)


def suggest(word: str, known: Iterable[str]) -> str:
    """Return the fix for an unknown name: "Did you mean ...?", or else a list of the known ones."""
    names = sorted(known)
    if match := closest(word, names):
        return f"Did you mean {match}?"
    return f"Use one of: {', '.join(names[:24])}{', ...' if len(names) > 24 else '.'}"
