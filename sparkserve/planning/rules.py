"""Decides which rules hold, and applies them."""

import contextlib
import json
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from msgspec import Struct

from sparkserve.core import draft_config
from sparkserve.core.engine import Engine, list_names
from sparkserve.core.finding import Finding
from sparkserve.core.placeholders import fill_flags
from sparkserve.core.plan import Decision, Facts
from sparkserve.core.release import parse_version
from sparkserve.core.rules import Rule
from sparkserve.core.settings import DRAFT_SETTINGS, SETTING_NAMES, Given, Settings
from sparkserve.core.table import Table
from sparkserve.core.units import GIB
from sparkserve.planning import driver

_COMPARISON = re.compile(r"\s*(<=|>=|==|!=|<|>)\s*([\d.]+)\s*")
_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}


class Choices(Struct):
    """Settings and variables as they are being decided, with the reason for each."""

    settings: Settings
    fixed: frozenset[str] = frozenset()  # the settings that no rule may change
    env: dict[str, str] = {}
    decisions: dict[str, Decision] = {}
    expected_kernels: dict[str, tuple[str, ...]] = {}

    def choose(self, decision: Decision) -> None:
        if decision.setting not in self.fixed:
            self.settings = replace(self.settings, **{decision.setting: decision.value})
            self.decisions[decision.setting] = decision
            self.expected_kernels.pop(decision.setting, None)

    def fix(self, decision: Decision) -> None:
        self.choose(decision)
        self.fixed |= {decision.setting}


def narrow_rulebook(facts: Facts) -> Facts:
    """Drop the rules that no settings could make hold, so that trying many settings is quick."""
    subject, possible = _describe_facts(facts), []
    for rule in facts.rulebook.rules:
        of_facts = {key: wanted for key, wanted in rule.when.items() if key in subject}
        if _matches_all(of_facts, subject):
            of_settings = {key: wanted for key, wanted in rule.when.items() if key not in subject}
            possible.append(replace(rule, when=of_settings | of_facts))  # what can still fail is tested first
    return replace(facts, rulebook=replace(facts.rulebook, rules=tuple(possible)))


def list_matching(facts: Facts, given: Given, settings: Settings) -> Iterator[Rule]:
    subject = _describe_facts(facts) | _describe_choices(given, settings)
    return (rule for rule in facts.rulebook.rules if _holds(rule, subject))


def list_preferred(facts: Facts, setting: str) -> list[str]:
    """List the parsers or look-up drafts that rules would choose, a later rule's first."""
    subject = _describe_facts(facts) | _describe_choices(Given(), Settings())
    holding = (rule for rule in reversed(facts.rulebook.rules) if setting in rule.prefer and _holds(rule, subject))
    return [name for rule in holding for name in rule.prefer[setting]]


def meets_conditions(facts: Facts, conditions: Mapping[str, Any]) -> bool:
    """Return True if the facts meet the conditions, before any setting is chosen."""
    return _matches_all(conditions, _describe_facts(facts) | _describe_choices(Given(), Settings()))


def apply_rules(facts: Facts, given: Given, choices: Choices) -> None:
    """Apply the rules that hold, in order, and skip values that this release does not accept.

    Each rule sees what earlier ones set, and later ones win.
    """
    subject = _describe_facts(facts) | _describe_choices(given, choices.settings)
    table = facts.release.table
    for rule in facts.rulebook.rules:
        if not (rule.set or rule.env or rule.expect) or not _holds(rule, subject):
            continue
        for setting, value in choose_settings(facts, rule).items():
            choices.choose(_combine_options(choices, Decision(setting, value, rule.why, rule.source)))
        for name, value in rule.env.items():
            if name not in given.env and not is_dead(name, facts.engine, table):
                choices.env[name] = value
                choices.decisions[name] = Decision(name, value, rule.why, rule.source)
        for setting, pick in rule.expect.items():
            if getattr(choices.settings, setting) is None:
                kernels = choices.expected_kernels[setting] = (pick,) if isinstance(pick, str) else pick
                why = f"Left to {facts.engine.title}, which picks {' or '.join(kernels)}. {rule.why}".strip()
                choices.decisions[setting] = Decision(setting, "auto", why, rule.source)
        subject |= _describe_choices(given, choices.settings)


def _combine_options(choices: Choices, decision: Decision) -> Decision:
    """Merge a rule's options with those that earlier rules gave, since several may have one for the draft."""
    earlier = choices.decisions.get(decision.setting)
    if decision.setting != "draft_options" or not earlier or not earlier.value or not decision.value:
        return decision
    return replace(decision, value={**earlier.value, **decision.value}, why=f"{earlier.why} {decision.why}")


def choose_settings(facts: Facts, rule: Rule) -> dict[str, Any]:
    """Return what a rule sets. From a list, it takes the first value that this release accepts."""
    chosen = {}
    for setting, wanted in rule.set.items():
        for value in wanted if isinstance(wanted, list) else [wanted]:
            if value == "auto" or accepts(facts, setting, value):
                chosen[setting] = None if value == "auto" else value
                break
    return chosen


def accepts(facts: Facts, setting: str, value: Any) -> bool:
    table = facts.release.table
    if setting == "draft_options" and table.speculative_keys and not set(value) <= set(table.speculative_keys):
        return False
    if setting in DRAFT_SETTINGS:
        return facts.engine.flag_for(setting, table) is not None
    spelled = facts.engine.spell(Settings(**{setting: value}), table)
    if not spelled:  # a switch that is off needs no flag
        return value is False
    return not table.flags or all(table.accepts(argument.flag, argument.value) for argument in spelled)


def is_dead(variable: str, engine: Engine, table: Table) -> bool:
    """Return True if a variable looks like the engine's, and this release is known not to read it."""
    names = engine.traits.variables
    is_listed = names.all_declared and bool(table.variables)
    return is_listed and variable.startswith(names.prefix) and variable not in table.variables


def sum_overhead(rules: list[Rule]) -> int:
    return int(sum(rule.overhead_gib for rule in rules) * GIB)


def list_findings(facts: Facts, rules: list[Rule], env: Mapping[str, str]) -> Iterator[Finding]:
    """Yield the rules' refusals and warnings, but for those that the variables in `env` already cure."""

    def name_flag(setting: str) -> str:
        return facts.engine.flag_for(setting, facts.release.table) or setting

    for rule in rules:
        if (code := rule.refuse or rule.warn) and not (rule.env and rule.env.items() <= env.items()):
            change = choose_settings(facts, rule)
            spelled = " ".join(" ".join(a.words) for a in facts.engine.spell(Settings(**change), facts.release.table))
            # A build with no version number may be newer than the rule knows, so it only gets a warning.
            refused = rule.refuse and not (facts.release.guessed and "version" in rule.when)
            fix = fill_flags(rule.fix, name_flag) or (f"Use {spelled}." if spelled else "")
            why = fill_flags(rule.why, name_flag)
            if "cannot_run" in rule.when:
                why, mend = driver.explain_refusal(facts, why)
                fix = f"{mend} With this build: {fix}" if fix else mend
            yield Finding("error" if refused else "warning", code, why, fix, change=change, env=rule.env)


def _describe_facts(facts: Facts) -> dict[str, Any]:
    checkpoint, machine, quantization = facts.checkpoint, facts.machine, facts.checkpoint.quantization
    return {
        "engine": list_names(facts.engine),
        "version": facts.release.base,
        "has": facts.release.packages,
        "cannot_run": driver.list_unrunnable(facts),
        "device": "cuda" if machine.gpus else "cpu",
        "sm": machine.sm,
        "unified": machine.unified,
        "architecture": checkpoint.architecture,
        "model_type": checkpoint.model_type,
        "family": checkpoint.families,
        "format": facts.engine.weight_format,
        "task": checkpoint.task,
        "pooling": checkpoint.pooling or "none",
        "modules": frozenset(checkpoint.modules),
        "layers": frozenset(checkpoint.layer_kinds),
        "lacks_vision": checkpoint.lacks_vision,
        "quant": frozenset(quantization.schemes or ["none"]),
        "dense_quant": frozenset(quantization.dense or ["none"]),
        "moe_quant": frozenset(quantization.experts or (["none"] if checkpoint.shape.experts else [])),
        "quant_method": quantization.method,
        "template": _Template(checkpoint.chat_template),
        "from_hub": checkpoint.snapshot.repo is not None,
        "borrows_code": "--" in str(checkpoint.config.get("auto_map")),  # as in org/repo--module.Class
        "workload": facts.workload or "none",
    } | _describe_draft(facts)


def _describe_draft(facts: Facts) -> dict[str, Any]:
    draft = facts.draft
    return {
        "short_draft": draft is not None and draft.shape.longest_context < facts.checkpoint.shape.longest_context,
        "mixed_draft": draft is not None and {"sliding-window", "full-attention"} <= set(draft.layer_kinds),
        "draft_format": draft_config.name_format(draft) if draft else "none",
        "draft_architecture": draft.architecture if draft else "none",
    }


def _describe_choices(given: Given, settings: Settings) -> dict[str, Any]:
    values = {name: "auto" if (value := getattr(settings, name)) is None else value for name in SETTING_NAMES}
    variables = frozenset({*given.env, *(f"{name}={value}" for name, value in given.env.items())})
    return values | {"flag": frozenset(_spell_flags(given)), "variable": variables}


def _spell_flags(given: Given) -> Iterator[str]:
    """Yield each flag, and also `--flag.key=value` for each entry of one that takes JSON."""
    for argument in given.arguments:
        yield argument.flag
        if argument.key:
            yield f"{argument.flag}.{argument.key.replace('-', '_')}={argument.value}"
        elif argument.value.startswith("{"):
            with contextlib.suppress(ValueError, RecursionError):
                yield from (f"{argument.flag}.{key}={value}" for key, value in json.loads(argument.value).items())


class _Template(Struct, frozen=True):
    text: str | None

    def __contains__(self, wanted: str | bool) -> bool:
        """Return True if the chat template has this piece. `false` matches a checkpoint with no tokenizer."""
        return self.text is None if wanted is False else str(wanted) in (self.text or "")


def _holds(rule: Rule, subject: Mapping[str, Any]) -> bool:
    return _matches_all(rule.when, subject) and not any(
        _matches(want, subject[key]) for key, want in rule.unless.items()
    )


def _matches_all(conditions: Mapping[str, Any], subject: Mapping[str, Any]) -> bool:
    return all(_matches(wanted, subject[key]) for key, wanted in conditions.items())


def _matches(wanted: Any, actual: Any) -> bool:
    if isinstance(wanted, list):
        return any(_matches(each, actual) for each in wanted)
    if isinstance(actual, frozenset) and len(together := str(wanted).split()) > 1:
        return all(_matches(each, actual) for each in together)
    if isinstance(actual, frozenset) and str(wanted).endswith("*"):
        return any(_matches(wanted, each) for each in actual)
    if isinstance(actual, frozenset | _Template):
        return wanted in actual
    if not isinstance(wanted, str):
        return bool(wanted == actual)
    if isinstance(actual, str):
        return actual.startswith(wanted[:-1]) if wanted.endswith("*") else wanted == actual
    tests = [_COMPARISON.fullmatch(part) for part in wanted.split(",")]
    parse: Callable[[str], Any] = parse_version if isinstance(actual, tuple) else float
    comparable = isinstance(actual, tuple | int | float)
    return comparable and all(test and _OPERATORS[test[1]](actual, parse(test[2])) for test in tests)
