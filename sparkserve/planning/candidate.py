"""Turns one set of the policy's choices into a judged Plan."""

from dataclasses import replace

from msgspec import Struct

from sparkserve.core.plan import Decision, Facts, Plan, Request
from sparkserve.core.settings import DRAFT_SETTINGS, Given
from sparkserve.core.sleep import SleepMethod
from sparkserve.planning import budget, efforts, kept_kv, rules
from sparkserve.planning.judge import judge_settings
from sparkserve.planning.rules import Choices

YOU = "you"
_AUTO_SETTINGS = ("kv_cache_dtype", "attention_backend", "gemm_backend", "moe_backend", "gdn_backend", "state_dtype")


class Candidate(Struct, frozen=True):
    asked: tuple[Decision, ...]  # through options; only flags after -- outrank them
    policy: tuple[Decision, ...]  # rules outrank these
    digits: int = 2  # of the memory fraction


def build_plan(facts: Facts, request: Request, candidate: Candidate) -> Plan:
    """Return the candidate's plan. It has a loader that takes memory only where the pool loses nothing it needs."""
    plan = _build_plan(facts, request, candidate)
    memory = plan.memory
    if not budget.measure_loader_bytes(plan):
        return plan
    if memory.kv_bytes - memory.error_bytes >= budget.size_wanted_pool(facts, request, plan.effective, memory):
        return plan
    return _build_plan(facts, request, candidate, left_unset=frozenset({"load_format"}))


def _build_plan(facts: Facts, request: Request, candidate: Candidate, left_unset: frozenset[str] = frozenset()) -> Plan:
    given, engine, table = request.given, facts.engine, facts.release.table
    choices = Choices(given.settings, left_unset | frozenset(given.settings.chosen()))
    for setting, value in given.settings.chosen().items():
        if value != {}:
            choices.decisions[setting] = Decision(setting, value, "You gave it to the engine directly.", YOU)
    # A flag that says `auto` is the user's choice too.
    typed = {argument.flag for argument in given.arguments}
    choices.fixed |= {name for name in _AUTO_SETTINGS if engine.flag_for(name, table) in typed}
    choices.fixed |= set(DRAFT_SETTINGS if given.settings.speculation else ())
    for decision in (*candidate.asked, *reversed(request.learned)):
        choices.fix(decision)
    for decision in candidate.policy:
        choices.choose(decision)
    _choose_dspark_tokens(facts, choices)
    rules.apply_rules(facts, given, choices)
    for decision in (*engine.derive(facts, choices.settings), *efforts.choose_effort_map(facts, choices.settings)):
        choices.choose(decision)
    _drop_settings_without_flags(facts, request, choices)

    probe = judge_settings(facts, given, choices.settings, {}, planned=True)
    if keeping := kept_kv.decide_settings(request, probe):
        for decision in keeping:
            choices.choose(decision)
        probe = judge_settings(facts, given, choices.settings, {}, planned=True)
    grant = budget.grant_memory(facts, request, probe.effective, probe.memory, candidate.digits)
    for claim in engine.claim(facts, request, choices.settings, grant) if grant else ():
        choices.choose(claim)
        _apply_rules_on(claim.setting, facts, request, choices)
    if (
        facts.machine.unified
        and engine.traits.abilities.builds_kernels
        and "MAX_JOBS" not in {*given.env, *choices.env}
    ):
        jobs = choices.decisions["MAX_JOBS"] = budget.limit_compilers(facts, probe.memory)
        choices.env["MAX_JOBS"] = jobs.value
    find_sleep = engine.traits.find_sleep_method
    if sleep := find_sleep(probe, request.sleep_level) if find_sleep and request.sleep_level else None:
        given = _add_sleep_flags(facts, given, sleep)
    env = choices.env | dict(given.env)
    plan = judge_settings(facts, given, choices.settings, env, planned=True)
    if cut := budget.cut_to_grant(request, plan, grant):
        plan = judge_settings(facts, given, choices.settings, env, planned=True, memory=cut)
    if request.share and (cap := budget.cap_pool(plan)):
        # The cap is only a ceiling, so the pool may still fall short of it by the estimate's error.
        choices.choose(cap)
        plan = judge_settings(facts, given, choices.settings, env, planned=True, memory=plan.memory)
    decisions = tuple(choices.decisions.values())
    return replace(plan, decisions=decisions, expected_kernels=choices.expected_kernels, sleep=sleep)


def _add_sleep_flags(facts: Facts, given: Given, sleep: SleepMethod) -> Given:
    """Add the flags and variables of a sleep method, which reach the engine as they are, like the user's."""
    arguments = facts.engine.read(sleep.flags, {}, facts.release.table).arguments
    return replace(given, arguments=(*given.arguments, *arguments), env={**given.env, **sleep.env})


def _apply_rules_on(setting: str, facts: Facts, request: Request, choices: Choices) -> None:
    """Apply the rules that depend on a setting which was decided after the other rules ran."""
    if waiting := tuple(rule for rule in facts.rulebook.rules if setting in rule.when):
        rules.apply_rules(replace(facts, rulebook=replace(facts.rulebook, rules=waiting)), request.given, choices)


def _choose_dspark_tokens(facts: Facts, choices: Choices) -> None:
    drafter = facts.draft if choices.settings.draft_model else facts.checkpoint
    if choices.settings.speculation == "dspark" and drafter and (tokens := drafter.shape.dspark_tokens):
        choices.choose(Decision("draft_tokens", tokens, "The block that DSpark was trained on.", "the checkpoint"))


def _drop_settings_without_flags(facts: Facts, request: Request, choices: Choices) -> None:
    """Drop the settings that this release has no flag for, so that the estimate does not count on them."""
    refused = () if facts.engine.traits.abilities.cluster else ("nodes",)  # kept, for the placement to refuse
    for setting in choices.settings.chosen().keys() - {*request.given.settings.chosen(), *refused}:
        if not facts.engine.flag_for(setting, facts.release.table):
            choices.settings = replace(choices.settings, **{setting: None})
            choices.decisions.pop(setting, None)
