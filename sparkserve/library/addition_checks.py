"""Looks over what `add` is about to write, without the network.

A near miss of a known word is a typo, and an error. A word that is merely unknown may be right on another machine or
with a plug-in, so it is a warning.
"""

import contextlib
import difflib
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from sparkserve.checkpoint import cache
from sparkserve.checkpoint.reference import split_name
from sparkserve.core.engine import Engine
from sparkserve.core.errors import SparkserveError, closest
from sparkserve.core.finding import Finding, sort_findings
from sparkserve.core.options import DRAFT_METHODS, Options
from sparkserve.core.settings import Argument, Given
from sparkserve.core.table import Table
from sparkserve.engines.installed import releases
from sparkserve.hardware import named
from sparkserve.library.additions import Addition
from sparkserve.resolve import engines, entries, machines
from sparkserve.store.config import ConfigFile

_TYPO_LIKENESS = 0.85  # flags that only begin alike, as many do, stay below it


def check_addition(addition: Addition) -> tuple[Finding, ...]:
    """Return the faults in what `add` changes. Old faults are ignored, so that they do not block an edit."""
    copied = addition.before.models.get(addition.source or "", {})
    typed = {key: new for key, (_, new) in addition.changes.items() if new not in (None, copied.get(key))}
    old_words = {*addition.old_table.get("args", ()), *copied.get("args", ())}
    flags = _check_flags(addition) if {*typed.get("args", ())} - old_words else {}
    return sort_findings(
        [
            *_check_names(typed, addition.before),
            *(fault for word, fault in flags.items() if word not in old_words),
            *_check_clashes(addition),
        ]
    )


def _check_names(typed: dict[str, Any], found: ConfigFile) -> Iterator[Finding]:
    paths = {key: entries.anchor_path(typed[key], found.path.parent) for key in entries.PATHS if key in typed}
    for key, text in paths.items():
        if text.startswith("/") and os.path.lexists(text):
            continue
        if text.startswith("/") or key == "engine_path":
            yield _doubt_word(text, "does not exist")
        elif key == "hardware" and text.lower() not in (profiles := named.load_profiles()):
            yield _doubt_word(text, "is neither a hardware profile nor a file", profiles)
        elif key == "draft" and text not in DRAFT_METHODS and _is_unknown_word(text):
            yield _doubt_word(text, "is neither a way to speculate, a folder nor org/name", DRAFT_METHODS)
        elif key == "model" and _is_unknown_word(text):
            names = (name for entry in found.models for name in (entry, *found.list_names(entry)))
            yield _doubt_word(text, "is neither an entry, a folder nor org/name", names)


def _is_unknown_word(text: str) -> bool:
    """Return True for a bare word that is no cached repo. A few old repos have no organisation."""
    return "/" not in text and not cache.list_commits(split_name(text).id)


def _doubt_word(word: str, fault: str, known: Iterable[str] = ()) -> Finding:
    meant = closest(word, known)
    if meant and difflib.SequenceMatcher(None, word, meant).ratio() >= _TYPO_LIKENESS:
        return Finding("error", "typo", f"{word} {fault}.", f"Did you mean {meant}? If not, add --force.")
    fix = f"Did you mean {meant}?" if meant else "Check it before the first start."
    return Finding("warning", "unknown-name", f"{word} {fault}.", fix)


def _check_flags(addition: Addition) -> dict[str, Finding]:
    """Return the faults in an entry's engine flags, by the word that is at fault."""
    table = {**addition.before.defaults, **addition.table}
    options, words = entries.read_table(table, addition.project), [*map(str, table["args"])]
    shipped = [
        (engine, releases.load_table(engine, version))
        for engine, _ in entries.list_flag_readers(options.engine)
        for version in reversed(releases.list_versions(engine))
    ]
    # The engine that is installed may be newer than any table, but it is slow to ask.
    return _find_common_faults(shipped, words) and _find_common_faults([*shipped, *_list_installed(options)], words)


def _list_installed(options: Options) -> list[tuple[Engine, Table]]:
    with contextlib.suppress(SparkserveError):
        choices = [] if options.image else engines.list_choices(options, machines.describe_machine(options))
        return [(engine, release.table) for engine, release in choices]
    return []


def _find_common_faults(readers: list[tuple[Engine, Table]], words: list[str]) -> dict[str, Finding]:
    """Return the faults of the flags that none of these releases would accept."""
    faults: dict[str, Finding] = {}
    readings = [(engine.read(words, {}, table), table) for engine, table in readers if table.flags]
    for word in words:
        found = [(a, given, table) for given, table in readings for a in given.arguments if a.words[:1] == (word,)]
        if not word.startswith("-") or not found:
            continue
        spelling = re.split("[=.]", word)[0]
        if known := [each for each in found if each[0].flag in each[2].flags]:
            wrong = [_check_value(*each) for each in known]
            if all(wrong):
                faults |= dict(filter(None, wrong[:1]))
        else:
            flags = {flag for _, table in readings for flag in table.flags}
            faults[word] = _doubt_word(spelling, "is not a flag of the engine", flags)
    return faults


def _check_value(argument: Argument, given: Given, table: Table) -> tuple[str, Finding] | None:
    name, word = argument.flag, argument.words[-1]
    if needs := next((wrong.needs for wrong in given.misspelt if wrong.argument == argument), None):
        return word, Finding("error", "bad-value", f"{name} needs {needs}.", "Correct its value, or add --force.")
    if argument.key or all(table.accepts(name, value) for value in argument.values):
        return None
    return word, _doubt_word(argument.value, f"is not a value of {name}", table.flags[name].choices)


def _check_clashes(addition: Addition) -> Iterator[Finding]:
    name, before, after = addition.name, addition.before, addition.after
    if name is None:
        return
    had = before.list_names(name) if name in before.models else []
    for word in (word for word in after.list_names(name) if word not in had):
        if (other := before.find_entry(word)) not in (None, name):
            message = f"{other} answers to {word} already, so {name} and {other} cannot be served side by side."
            yield Finding("warning", "name-taken", message, entries.advise_on_clash(word, addition.project))
    lost = [key for key, (old, _) in addition.changes.items() if old is not None]
    if addition.source and lost and not addition.replaced_model:  # a replacement has its own question
        message = f"{name} exists, and the copy of {addition.source} changes its {', '.join(lost)}."
        yield Finding("warning", "overwrites", message, "To keep both, give the copy a --name that no entry has.")
