"""Judges a command as it was typed, and corrects it."""

import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from sparkserve.core.plan import Facts, Plan, Request
from sparkserve.core.settings import PLACEMENT_SETTINGS, Argument, Given, Settings
from sparkserve.planning import fit, flag_checks, planner, policy
from sparkserve.planning.judge import judge_settings
from sparkserve.planning.unknown_settings import Unknown

_ROUNDS = 4
_ALL_KNOWN = Unknown()
# The settings that the planner may choose afresh. Each group is tried in turn, until the command fits.
_RELEASED = (
    ("memory_fraction", "kv_cache_bytes", "kv_cache_tokens", "state_slots", "state_ratio"),
    ("sequences", "batched_tokens"),
    ("context",),
    ("prompt_cache_mib", "checkpoints", *PLACEMENT_SETTINGS),
)
_SIZING = (*(name for names in _RELEASED for name in names), "kv_cache_dtype")


@dataclass(frozen=True)
class Review:
    typed: Plan
    corrected: Plan


def review_command(facts: Facts, given: Given, unknown: Unknown = _ALL_KNOWN) -> Review:
    typed = current = unknown.soften(_judge_command(facts, given))
    for _ in range(_ROUNDS):
        better = _respell_flags(facts, current.given, doubtful=False)
        if better == current.given:
            changes = {key: value for finding in reversed(current.findings) for key, value in finding.change.items()}
            env = {**better.env, **{name: value for finding in current.findings for name, value in finding.env.items()}}
            better = reread_arguments(facts, facts.engine.rewrite(better, changes, facts.release.table), env)
        if better == current.given:
            break
        current = unknown.soften(_judge_command(facts, better))
    return Review(typed, current)


def choose_sizes(facts: Facts, given: Given, names: Collection[str]) -> dict[str, Any]:
    """Return the planner's value for each of the named settings that sizes the memory."""
    if not (sizes := [name for name in _SIZING if name in names]):
        return {}
    plan = _plan_afresh(facts, judge_settings(facts, given, given.settings, given.env, planned=False), sizes)
    return {name: getattr(plan.effective, name) for name in sizes}


def _judge_command(facts: Facts, given: Given) -> Plan:
    # A flag that an old release may still have counts as its successor does.
    settings = _respell_flags(facts, given, doubtful=True).settings
    plan = judge_settings(facts, given, settings, given.env, planned=False)
    if policy.fits(plan):
        return plan
    change = _resize_memory(facts, plan)
    flags = facts.engine.spell(Settings(**change), facts.release.table)
    fix = f"Use {shlex.join(word for flag in flags for word in flag.words)}."
    if not flags:
        fraction = facts.engine.flag_for("memory_fraction", facts.release.table) or "memory setting"
        fix = f"No {fraction} or context fits with room to spare. Use a smaller build, no draft, or more GPUs."
    findings = (replace(f, fix=fix, change=change) if f.code in fit.CODES else f for f in plan.findings)
    return replace(plan, findings=tuple(findings))


def _resize_memory(facts: Facts, typed: Plan) -> dict[str, Any]:
    """Find the fewest kinds of memory setting to change so that the command fits."""
    released: list[str] = []
    for names in _RELEASED:
        released += names
        plan = _plan_afresh(facts, typed, released)
        if policy.fits(plan):
            chosen = {name: getattr(plan.settings, name) for name in _SIZING}
            return {name: value for name, value in chosen.items() if value != getattr(typed.effective, name)}
    return {}


def _plan_afresh(facts: Facts, typed: Plan, names: Collection[str]) -> Plan:
    """Return the plan that keeps all that the command runs with, but for the settings of these names."""
    given = replace(typed.given, settings=replace(typed.effective, **dict[str, Any].fromkeys(names)), misspelt=())
    draft = None if typed.settings.speculation else "off"
    return planner.plan_without_advice(facts, Request(given=given, draft=draft, gpus=len(facts.machine.gpus)))


def _respell_flags(facts: Facts, given: Given, *, doubtful: bool) -> Given:
    arguments, env = list(given.arguments), dict(given.env)
    for fault in flag_checks.find_faults(facts, given, unknown="error"):
        if fault.is_doubtful != doubtful:
            continue
        new = facts.engine.read(fault.new, {}, facts.release.table).arguments
        if isinstance(fault.old, str):
            del env[fault.old]
            arguments += [each for each in new if all(each.flag != other.flag for other in arguments)]
        elif fault.old in arguments:
            position = arguments.index(fault.old)
            arguments[position : position + 1] = new
    if (tuple(arguments), env) == (given.arguments, given.env):
        return given
    return reread_arguments(facts, arguments, env)


def reread_arguments(facts: Facts, arguments: list[Argument], env: Mapping[str, str]) -> Given:
    words = [word for argument in arguments for word in argument.words]
    filed = [word for a in arguments if not a.words for word in Argument.of(a.flag, *a.values).words]
    return facts.engine.read(words, env, facts.release.table, filed)
