"""Loads the known failures of profiles/failures. docs/extending.md explains each key."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import msgspec

from sparkserve.catalog import documents, folders, profiles
from sparkserve.core import placeholders
from sparkserve.core.engine import Engine, list_names
from sparkserve.core.errors import InputError
from sparkserve.engines import registry

_SPACES = re.compile(r"(\\.|\[(?:\\.|[^\]])+\])| +")


@dataclass(frozen=True)
class Retry:
    """One mechanical fix."""

    when: Mapping[str, Any] = field(default_factory=dict)  # as in a rule
    set: Mapping[str, Any] = field(default_factory=dict)
    to: Mapping[str, str] = field(default_factory=dict)  # a number from the log
    scale: Mapping[str, float] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    cost: str = ""


WITHOUT_DRAFT = Retry(set={"speculation": "auto"}, cost="There is no draft.")
WITHOUT_KEPT_KV = Retry(set={"kv_ram_bytes": "auto"}, cost="Conversations are computed again after a sleep.")


@dataclass(frozen=True, eq=False)
class Signature:
    """One known failure: the patterns that match it, why it happens, and its fix."""

    code: str
    match: tuple[str, ...]
    why: str
    fix: str
    source: str
    kind: Literal["cause", "guess", "symptom", "wrapper", "warning"] = "cause"
    engine: str | None = None  # the one whose wording it is
    any_engine: bool = False  # it holds even for an engine that has failures of its own, as the user's all do
    needs: str | None = None  # a pattern that must occur somewhere in the log too
    unless: str | None = None  # one that must occur nowhere in it
    frames: str | None = None  # one that a frame of the exception's traceback must match
    details: tuple[str, ...] = ()  # patterns for more numbers, near the match
    retry: tuple[Retry, ...] = ()


def load_signatures() -> list[Signature]:
    """Return all signatures, the user's first. Of two that match one line, the earlier is reported."""
    return profiles.cache_shipped(["failures"], list[Signature], _read_signatures)


def _read_signatures() -> list[Signature]:
    found, shipped = [], folders.locate_shipped("profiles")
    for path, document in sorted(profiles.load("failures"), key=lambda file: file[0].is_relative_to(shipped)):
        for signature in msgspec.convert(document.get("failure", []), list[Signature]):
            if not path.is_relative_to(shipped):  # the tests validate those
                validate(signature, path)
                signature = replace(signature, any_engine=not signature.engine)
            found.append(signature)
    return found


def select_signatures(known: list[Signature], engine: Engine | None) -> list[Signature]:
    """Return the signatures that hold for an engine's log. The engines built on torch share theirs."""
    if engine and engine.log_signs:
        return [each for each in known if each.any_engine or each.engine in list_names(engine)]
    apart = {name for name, other in registry.load_engines().items() if other.log_signs}
    return [each for each in known if each.engine not in apart]


def validate(signature: Signature, path: Path) -> None:
    """Raise InputError if a signature's retries or patterns are invalid, which the schema cannot check."""
    as_rules = [
        {"source": signature.source, "why": signature.why, "when": retry.when, "set": retry.set}
        for retry in signature.retry
    ]
    documents.validate({"rule": as_rules}, documents.load_schema("rules"), path)
    try:
        for text in (*signature.match, *signature.details, signature.needs, signature.unless, signature.frames):
            compile_pattern(text or "")
    except re.error as error:
        message = f"{path}: {signature.code} has a bad pattern: {error}."
        raise InputError(message, "Correct it; patterns are Python's regular expressions.") from None


@functools.cache
def compile_pattern(text: str) -> re.Pattern[str]:
    """Compile a signature's pattern so that a space matches a few or none, since wrapping adds and drops them."""
    return re.compile(_SPACES.sub(lambda found: found[1] or "(?: {0,12})", text))


def fill_template(template: str, look_up: Callable[[str], str | None], engine: Engine | None) -> str:
    """Fill in a signature's text.

    `{name|otherwise}` is a value from the log, and `{@setting}` the engine's flag for a setting.
    """
    flagged = placeholders.fill_flags(template, lambda setting: registry.name_flag(setting, engine))
    return placeholders.fill_values(flagged, look_up)
