"""Explains why an engine failed: by the signature that matches its error, by the error's kind, or as unknown."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO

from sparkserve.core import placeholders
from sparkserve.core.command import HIDDEN
from sparkserve.core.engine import Engine, list_names
from sparkserve.core.errors import SparkserveError
from sparkserve.core.finding import LONGEST_FIX, Finding, Level
from sparkserve.diagnosis import log_text, signatures
from sparkserve.diagnosis.clues import Clues
from sparkserve.diagnosis.search import LONGEST_EVIDENCE, UNKNOWN, Hit, Search, describe_match, has_frames
from sparkserve.diagnosis.signatures import WITHOUT_DRAFT, Retry, Signature
from sparkserve.engines import registry

_SECRET = re.compile(r"""(?i)((?:api[_-]key|hf[_-]token|-hft)['"]?[=: ]+\[?['"]?|Bearer |\bhf_(?=\w{30}))[^\s'",\]]+""")
_CONTROL = re.compile(r"--[a-z][\w-]+|\b[A-Z]+_[A-Z0-9_]+=")  # a flag or a variable
_NOT_KNOWN = Signature(
    UNKNOWN,
    match=(),
    why="The engine ended with this error. Its cause is not known to sparkserve.",
    fix="Search the engine's issue tracker for that line; a newer release may have mended it. "
    "Try without {controls|your own flags}, or start with: sparkserve up MODEL",
    source="",
)


@dataclass(frozen=True)
class Cause:
    kind: str  # its signature's
    level: Level
    code: str
    why: str
    fix: str
    evidence: str
    values: Mapping[str, str] = field(default_factory=dict)
    retry: tuple[Retry, ...] = ()
    source: str = ""

    @property
    def finding(self) -> Finding:
        return Finding(self.level, self.code, f"{self.why}\n  {self.evidence}".rstrip(), self.fix)


_WIDE_TEXT = re.compile(r"(?:[ -~]\0){20}")
_NOT_UTF8 = Cause(
    "warning",
    "warning",
    "log-not-utf8",
    why="Every other byte of this log is zero, as in UTF-16 with no byte order mark, so it could not be searched.",
    fix="Convert it: iconv -f UTF-16LE -t UTF-8 LOG | sparkserve diagnose -",
    evidence="",
)
_LONG_LINE = Cause(
    "warning",
    "warning",
    "line-too-long",
    why=f"Of a line longer than {log_text.LONGEST_LINE // 2**20} MiB, only that much and its end were searched.",
    fix="To search all of it, break it up: fold -s -w 4000 LOG | sparkserve diagnose -",
    evidence="",
)


class Failure(SparkserveError):
    """A start or a server that failed, with what its log says of it."""

    def __init__(self, headline: str, causes: list[Cause], log: Path, *, code: str) -> None:
        self.cause = cause = next((each for each in causes if each.level == "error"), None)
        where = f"The whole log is {log}"
        if cause:
            super().__init__(f"{headline}\n  {cause.evidence}\n{cause.why}\n{where}", cause.fix, code=code)
        else:
            super().__init__(headline, where, code=code)


def diagnose_file(path: Path, engine: Engine | None = None, *, died: bool = False) -> list[Cause]:
    with path.open("rb") as stream:
        return diagnose_stream(stream, engine, died=died)


def diagnose_stream(stream: BinaryIO, engine: Engine | None = None, *, died: bool = False) -> list[Cause]:
    """Return the causes that a log shows, the root first.

    `died` says that the engine is known to have failed, whatever the log shows.
    """
    known = signatures.load_signatures()
    search, has_gap = Search(known, engine), False
    for number, block in enumerate(log_text.read_blocks(stream)):
        search.read(number, block)
        has_gap |= block.follows_gap
    engine = search.guess_engine()
    known = signatures.select_signatures(known, engine)
    guesses = [each for each in known if each.kind == "guess" and search.holds(each)]
    found: dict[object, Cause] = {}
    for hit in search.rank_hits(died):
        judged = hit if hit.signature else _guess_kind(hit, guesses, engine, search.version)
        cause = _add_draft_retry(_describe_cause(judged, engine, search.version), hit, known)
        if all(cause.code != other.code for other in found.values()):
            found.setdefault(hit.place, cause)
    causes = list(found.values())
    causes += [_NOT_UTF8] if _WIDE_TEXT.search(search.end) else []
    causes += [_LONG_LINE] if has_gap else []
    if died and not any(map(_is_engines_error, causes)):
        last_lines = [line[:LONGEST_EVIDENCE] for line in search.end.splitlines() if line.strip()][-6:]
        why = "The log ends with these lines, and does not show the cause."
        evidence = "\n  ".join(map(_redact, last_lines))
        return [
            Cause(UNKNOWN, "error", UNKNOWN, why, placeholders.fill_values(_NOT_KNOWN.fix, lambda _: None), evidence),
            *causes,
        ]
    return causes


def _is_engines_error(cause: Cause) -> bool:
    """Return True for any error but the keeper's line on the exit, which says less than the engine's last lines."""
    return cause.level == "error" and not (cause.kind == "wrapper" and cause.evidence.startswith("sparkserve:"))


def _guess_kind(hit: Hit, guesses: list[Signature], engine: Engine | None, version: str | None) -> Hit:
    """Return the hit with the first `guess` signature that matches it and whose values the log all gives."""
    message = _read_message(hit)
    for guess in guesses:
        matches = (signatures.compile_pattern(pattern).search(message) for pattern in guess.match)
        if has_frames(guess, hit.incident) and (match := next(filter(None, matches), None)):
            found = describe_match(guess, message, match)
            guessed = replace(hit, signature=guess, values=found.values)
            clues = _gather_clues(guessed, engine, version)
            if all(map(clues.look_up, placeholders.list_required(guess.why + guess.fix))):
                return guessed if found.evidence[:40] in hit.evidence else replace(guessed, evidence=found.evidence)
    return hit


def _describe_cause(hit: Hit, engine: Engine | None, version: str | None) -> Cause:
    signature = hit.signature or _NOT_KNOWN
    if signature.engine and not (engine and signature.engine in list_names(engine)):
        engine = registry.load_engines().get(signature.engine, engine)
    clues = _gather_clues(hit, engine, version)
    why, fix = (signatures.fill_template(text, clues.look_up, engine) for text in (signature.why, signature.fix))
    if hit.kind in (UNKNOWN, "guess") and clues.origin:
        why = f"{why} It was raised in {clues.origin}."
    if hit.kind in ("cause", "guess"):
        fix = _add_advice(fix, clues.advice)
    level: Level = "warning" if hit.was_caught or hit.kind == "warning" else "error"
    evidence = _redact(hit.evidence[:LONGEST_EVIDENCE]) + ("..." if len(hit.evidence) > LONGEST_EVIDENCE else "")
    fix, values = _redact(fix), _redact_values(hit)
    return Cause(hit.kind, level, signature.code, why, fix, evidence, values, signature.retry, signature.source)


def _add_draft_retry(cause: Cause, hit: Hit, known: list[Signature]) -> Cause:
    """Return the cause with a retry without the draft put first, if the error was raised in a draft's code."""
    if any(each.code == "draft-failed" and has_frames(each, hit.incident) for each in known):
        return replace(cause, retry=(WITHOUT_DRAFT, *cause.retry))
    return cause


def _add_advice(fix: str, advice: str | None) -> str:
    """Return the fix with the engine's own advice added, if that names a flag or variable that the fix does not.

    The engine knows its own release better than a signature does.
    """
    is_news = any(control.rstrip("=") not in fix for control in _CONTROL.findall(advice or ""))
    longer = f"{fix} The engine says: {advice}"
    return longer if is_news and len(longer) <= LONGEST_FIX else fix


def _gather_clues(hit: Hit, engine: Engine | None, version: str | None) -> Clues:
    frames = hit.incident.chain[0].frames if hit.incident else []
    return Clues(_read_message(hit), frames, _redact_values(hit), engine, version)


def _read_message(hit: Hit) -> str:
    return "\n".join(raised.text for raised in hit.incident.chain) if hit.incident else hit.evidence


def _redact_values(hit: Hit) -> dict[str, str]:
    return {name: " ".join(_redact(value[:LONGEST_EVIDENCE]).split()) for name, value in hit.values.items()}


def _redact(text: str) -> str:
    return _SECRET.sub(rf"\1{HIDDEN}", text).strip()
