"""The one judgement of a set of settings, whether a person typed them or the planner chose them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from sparkserve.core.finding import Finding, sort_findings
from sparkserve.core.plan import Facts, Memory, Plan
from sparkserve.core.settings import Given, Settings
from sparkserve.core.units import GIB
from sparkserve.planning import compatibility, draft_length, fit, flag_checks, rules, tasks

NOISE_BYTES = GIB // 2  # between the KV pools of two starts of one command


def judge_settings(
    facts: Facts,
    given: Given,
    settings: Settings,
    env: Mapping[str, str],
    *,
    planned: bool,
    memory: Memory | None = None,
) -> Plan:
    """Estimate the memory of the settings, unless `memory` gives it, and find all that is wrong with them.

    A plan is held to a stricter standard than a typed command: an estimate that does not fit is refused.
    """
    engine = facts.engine
    impossible = list(_find_impossible_values(facts, settings))
    effective = engine.complete(facts, replace(settings, **impossible[0].change) if impossible else settings)
    # Rules see what the engine will really use. Only the backends stay `auto`.
    holding = list(rules.list_matching(facts, given, effective))
    memory = memory or _estimate_memory(facts, effective, rules.sum_overhead(holding))
    findings = [
        *impossible,
        *rules.list_findings(facts, holding, env),
        *(fault.finding for fault in flag_checks.find_faults(facts, given, unknown="warning" if planned else "error")),
        *compatibility.check_compatibility(facts, given, settings),
        *draft_length.check_draft_length(facts, effective, {**given.env, **env}),
        *engine.objections(facts, effective, memory),
        *fit.check_fit(facts, given, effective, memory, planned),
    ]
    return Plan(facts, given, settings, env, effective, memory, sort_findings(findings))


def _estimate_memory(facts: Facts, effective: Settings, overhead_bytes: int) -> Memory:
    memory = tasks.estimate_memory(facts, effective, overhead_bytes + facts.overhead_correction)
    if kept := effective.kv_ram_bytes if facts.machine.unified else None:
        memory = replace(memory, overhead_bytes=memory.overhead_bytes + kept, outside_bytes=memory.outside_bytes + kept)
    # Overhead that an earlier start measured is now certain, so it comes off the error band. The same context then
    # still fits, and the engine finds its compiled model in the cache.
    error = max(memory.error_bytes - facts.overhead_correction, min(memory.error_bytes, NOISE_BYTES))
    return replace(memory, error_bytes=error)


def _find_impossible_values(facts: Facts, settings: Settings) -> Iterator[Finding]:
    fraction = settings.memory_fraction
    if fraction is not None and not 0 < fraction <= 1:
        flag = facts.engine.flag_for("memory_fraction", facts.release.table)
        meant = round(fraction / 100, 4) if 1 < fraction <= 100 else 0.85
        message = f"{flag} is a fraction above 0 and up to 1, not {fraction:g}."
        yield Finding("error", "bad-value", message, f"Use {flag} {meant}.", change={"memory_fraction": meant})
