"""Knowledge as data: the entries of profiles/rules, families, formats and drafts. docs/extending.md has the keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from sparkserve.core.chat import WireFormat


@dataclass(frozen=True)
class Rule:
    """What to set, expect or refuse where a condition holds."""

    source: str
    why: str = ""
    when: Mapping[str, Any] = field(default_factory=dict)
    unless: Mapping[str, Any] = field(default_factory=dict)
    set: Mapping[str, Any] = field(default_factory=dict)
    prefer: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # parsers, or look-up drafts
    env: Mapping[str, str] = field(default_factory=dict)
    expect: Mapping[str, str | tuple[str, ...]] = field(default_factory=dict)  # the kernels that the engine may pick
    trials: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # `try` in TOML
    refuse: str | None = None  # the finding's code
    warn: str | None = None
    fix: str = ""
    overhead_gib: float = 0


@dataclass(frozen=True)
class Rename:
    """A flag, a flag with one value, or a variable, that some release no longer has."""

    engine: str
    old: str
    new: str  # `{}` stands for the old value; empty where nothing took its place


class KnownDraft(Struct, frozen=True):
    repo: str
    method: str = ""  # so that a release which lacks it is not told of the draft
    when: Mapping[str, Any] = {}  # as in a rule


class TargetShape(Struct, frozen=True):
    family: tuple[str, ...]
    layers: int
    hidden: int
    vocabulary: int
    experts: int = 0


class DraftTarget(Struct, frozen=True):
    """A model that drafts were trained for."""

    model: str
    drafts: tuple[KnownDraft, ...]  # the best first
    shape: TargetShape | None = None  # without one, only this very repo is meant
    copies: tuple[str, ...] = ()  # requantized builds whose names do not show what they are
    source: str = ""


@dataclass(frozen=True)
class Rulebook:
    """All the knowledge of the profiles in force."""

    rules: tuple[Rule, ...] = ()
    renames: tuple[Rename, ...] = ()
    draft_targets: tuple[DraftTarget, ...] = ()  # the user's first
    config_defaults: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by model_type
    formats: tuple[WireFormat, ...] = ()
