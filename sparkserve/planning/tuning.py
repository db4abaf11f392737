"""Puts the settings that `tune` chose into a request, and cites them in the plan."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from sparkserve.core.lesson import Lesson
from sparkserve.core.options import DRAFT_METHODS
from sparkserve.core.plan import Decision, Request
from sparkserve.core.settings import DRAFT_SETTINGS, SETTING_NAMES

_SOURCE = "measured here"
_QUANTIZING = ("quantization", "quantization_options")  # the settings that the option `quantize` turns into


def add_tuning(request: Request, changes: Mapping[str, Any], why: str, lesson: Lesson) -> Request:
    """Return the request with the tuned settings that neither the user nor a lesson overrules."""
    # The policy sizes other settings by the draft, so a tuned draft goes into the request, as the user's would.
    # That would let it outrank the user's choice or a lesson, so it is dropped here where there is one.
    draft = changes.get("speculation")
    if draft and (draft not in DRAFT_METHODS or _is_draft_settled(request, lesson)):
        draft, changes = None, {name: value for name, value in changes.items() if name not in DRAFT_SETTINGS}
    # So does quantizing, which each release spells in its own way.
    quantize = None if request.quantize or request.given.settings.quantization else changes.get("quantize")
    settings = [Decision(n, v, why, _SOURCE) for n, v in changes.items() if n in SETTING_NAMES and n != "speculation"]
    options = [Decision(n, v, why, _SOURCE) for n, v in (("speculation", draft), ("quantize", quantize)) if v]
    learned = (replace(each, value=None) if each.value == "auto" else each for each in settings)
    return replace(
        request,
        draft=draft or request.draft,
        quantize=quantize or request.quantize,
        learned=(*request.learned, *learned),
        tuned=(*settings, *options),
    )


def cite_tuning(decisions: Sequence[Decision], request: Request) -> tuple[list[Decision], frozenset[str]]:
    """Return the decisions with `tune` as the source of those that it made, and the names of those."""
    tuned = {each.setting: each for each in request.tuned}
    cited, names = [], set()
    for each in decisions:
        name = "quantize" if each.setting in _QUANTIZING and "quantize" in tuned else each.setting
        ours = tuned.get(name)
        if ours and name in ("speculation", "quantize"):
            cited.append(replace(each, why=ours.why, source=ours.source))
        elif ours and (each == ours or (ours.value == "auto" and each.value in (None, "auto"))):
            cited.append(ours)
        else:
            cited.append(each)
            continue
        names.add(name)
    return cited, frozenset(names)


def _is_draft_settled(request: Request, lesson: Lesson) -> bool:
    is_learned = any(change.setting in DRAFT_SETTINGS for change in lesson.changes)
    return bool(request.draft or request.given.settings.speculation or is_learned)
