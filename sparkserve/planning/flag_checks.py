"""Checks the flags and variables that a user typed against the release's table, and corrects what it can."""

import shlex
from collections.abc import Iterator
from dataclasses import replace

from msgspec import Struct

from sparkserve.core.engine import list_names
from sparkserve.core.errors import closest, suggest
from sparkserve.core.finding import Finding, Level
from sparkserve.core.plan import Facts
from sparkserve.core.release import parse_version
from sparkserve.core.settings import Argument, Given, Settings
from sparkserve.core.table import Table, plain
from sparkserve.planning import json_flags
from sparkserve.planning.rules import is_dead


class Fault(Struct, frozen=True):
    finding: Finding
    old: Argument | str | None = None  # an argument or a variable
    new: tuple[str, ...] = ()  # the words to put in its place
    is_doubtful: bool = False  # the release is older than its table, so it may still have the old one


def find_faults(facts: Facts, given: Given, unknown: Level) -> Iterator[Fault]:
    """Find the faults in typed flags and variables. `unknown` is the level for a flag that no known release has."""
    for wrong in given.misspelt:
        name, value = wrong.argument.flag, wrong.argument.value[:60]
        fix = f"Write {shlex.join(wrong.instead.words)}." if wrong.instead else "Correct its value."
        finding = Finding("error", "bad-value", f"{name} needs {wrong.needs} (it has {value!r}).", fix)
        yield Fault(finding, *((wrong.argument, wrong.instead.words) if wrong.instead else ()))
    if facts.release.table.flags:
        faults = [_check_flag(facts, given, a, unknown) for a in given.arguments if a.flag]
        faults += _check_json(facts, given)
        yield from (_doubt_fault(facts, fault) for fault in faults if fault)
        yield from map(Fault, _check_draft(facts, given.settings))
    yield from (_doubt_fault(facts, fault) for fault in _check_variables(facts, given))


def is_known_draft(facts: Facts, method: str) -> bool:
    """Return True if the release has a method of speculation, under whatever name it uses."""
    table = facts.release.table
    spelled = facts.engine.spell(Settings(speculation=method), table)
    names = {plain(name) for name in table.speculative_methods}
    return bool(spelled) and (not names or method in names or plain(spelled[0].value) in names)


def _check_variables(facts: Facts, given: Given) -> Iterator[Fault]:
    """Find the variables that do nothing. No flag is advised twice, nor one that the command has."""
    table, taken = facts.release.table, {argument.flag for argument in given.arguments}
    for name, value in given.env.items():
        if not is_dead(name, facts.engine, table):
            continue
        successor = _find_successor(facts, name, plain(value)) if value not in ("", "0") else None
        arguments = [each for each in facts.engine.read(successor or (), {}, table).arguments if each.flag not in taken]
        # A variable's value may have gone with it, and a correction must not break a command that starts.
        if not all(table.accepts(each.flag, word) for each in arguments for word in each.values):
            arguments = []
        taken |= {each.flag for each in arguments}
        new = tuple(word for each in arguments for word in each.words)
        fix = f"Use {shlex.join(new)} instead." if new else "Remove it."
        yield Fault(
            Finding("warning", "dead-variable", f"{name} does nothing in {_name_table(facts)}.", fix), name, new
        )


def _name_table(facts: Facts) -> str:
    """Name the release that the table was made from, since what the table lacks is known only of that one."""
    return facts.engine_label if facts.release.exact else f"{facts.engine.title} {facts.release.table.release}"


def _doubt_fault(facts: Facts, fault: Fault) -> Fault:
    release = facts.release
    if release.exact or release.base >= parse_version(release.table.release):
        return fault
    fix = (
        f"{facts.engine_label} is older, and may take it as it is. If it does not, or you upgrade: {fault.finding.fix}"
    )
    return Fault(replace(fault.finding, fix=fix), fault.old, fault.new, is_doubtful=True)


def _list_reordered(name: str, table: Table) -> list[str]:
    """List the spellings that have all the words of a long flag, and at most one more, as --model-draft has."""
    words = set(name.split("-"))
    spellings = (each for own, flag in table.flags.items() for each in (own, *flag.aliases))
    fitting = (each for each in spellings if words <= set(each.split("-")) and each.count("-") <= name.count("-") + 1)
    return sorted(fitting, key=len)[:1] if table.whole_flags and name.count("-") > 2 else []


def _check_flag(facts: Facts, given: Given, argument: Argument, unknown: Level) -> Fault | None:
    table, name = facts.release.table, argument.flag
    flag = table.flags.get(name)
    if flag is None:
        new = _find_successor(facts, name, argument.value)
        message = f"{_name_table(facts)} has no flag {name}."
        if new is not None:
            fix = f"It is now {shlex.join(new)}." if new else "It was removed: leave it out."
            return Fault(Finding(facts.release.refusal_level, "renamed-flag", message, fix), argument, new)
        meant = (
            table.matches(name)[:4] or _list_reordered(name, table) or list(filter(None, [closest(name, table.flags)]))
        )
        fix = (
            f"Did you mean {' or '.join(meant)}?" if meant else "Leave it out, unless a plug-in of the engine adds it."
        )
        return Fault(Finding(unknown if facts.release.exact else "warning", "unknown-flag", message, fix))
    if flag.takes in ("one", "many") and not argument.values:
        return Fault(Finding(facts.release.refusal_level, "bad-value", f"{name} needs a value.", "Give it one."))
    wrong = [value for value in argument.values if not argument.key and not table.accepts(name, value)]
    plugin_flag = facts.engine.traits.flags.plugins.get(name)
    if not wrong or (plugin_flag and given.value(plugin_flag) is not None):
        return None
    new = _find_successor(facts, f"{name} {wrong[0]}", "")
    message = f"{_name_table(facts)} does not accept {name} {wrong[0][:60]}."
    fix = f"Use {shlex.join(new)}." if new else suggest(wrong[0], flag.choices)
    if plugin_flag and not new:
        fix += f" If a plug-in adds it, name its file with {plugin_flag}: installed plug-ins are not seen here."
    return Fault(Finding(facts.release.refusal_level, "bad-value", message, fix), *((argument, new) if new else ()))


def _check_json(facts: Facts, given: Given) -> Iterator[Fault]:
    reported = [wrong.argument for wrong in given.misspelt]
    for argument in given.arguments:
        flag = facts.release.table.flags.get(argument.flag)
        if not flag or not flag.json or argument in reported:
            continue
        for mistake, fix in json_flags.find_mistakes(argument, flag.json):
            finding = Finding(facts.release.refusal_level, "bad-value", f"{_name_table(facts)} {mistake}", fix)
            if new := json_flags.respell_pairs(argument):
                yield Fault(replace(finding, fix=f"Write {shlex.join(new.words)}."), argument, new.words)
            else:
                yield Fault(finding)


def _check_draft(facts: Facts, settings: Settings) -> Iterator[Finding]:
    table = facts.release.table
    if settings.speculation and not is_known_draft(facts, settings.speculation):
        message = f"{facts.engine_label} has no {settings.speculation} speculation."
        yield Finding(
            facts.release.refusal_level, "bad-value", message, suggest(settings.speculation, table.speculative_methods)
        )


def _find_successor(facts: Facts, old: str, value: str) -> tuple[str, ...] | None:
    """Return what replaces an old flag or variable.

    That is None where no successor is known or this release lacks it, and empty where there is known to be none.
    """
    for rename in reversed(facts.rulebook.renames):
        if rename.old == old and rename.engine in list_names(facts.engine):
            words = tuple(word.replace("{}", value) for word in rename.new.split())
            if all(word in facts.release.table.flags for word in words if word.startswith("--")):
                return words
    return None
