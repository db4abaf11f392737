"""Makes a Plan: picks the GPUs, applies the policy, and says what would fit where the request does not."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from sparkserve.core.finding import Finding, sort_findings
from sparkserve.core.machine import VISIBLE
from sparkserve.core.plan import POLICY, Decision, Facts, Plan, Request
from sparkserve.core.settings import EXACT_SETTINGS, LOOKUP_METHODS
from sparkserve.core.units import GIB, plural, size
from sparkserve.planning import adapters, budget, compatibility, fit, kept_kv, policy, quantizing, tasks, tuning
from sparkserve.planning.budget import TYPICAL_CONTEXT
from sparkserve.planning.candidate import YOU


def make_plan(facts: Facts, request: Request) -> Plan:
    """Return the finished plan, with all its findings and decisions, and with advice if it does not fit."""
    made = plan_without_advice(facts, request)
    served_name = request.given.value(made.flags.served_name) or request.name or facts.checkpoint.name
    findings = sort_findings(
        [
            *_check_fit_and_options(facts, request, made),
            *tasks.check_task(made),
            *kept_kv.list_findings(request, made),
            *adapters.check_adapters(made, served_name),
            *request.findings,
        ]
    )
    if request.refusal_advice and findings and (first := findings[0]).level == "error":
        findings = (replace(first, fix=f"{request.refusal_advice}\n{first.fix}".strip()), *findings[1:])
    decisions, tuned = tuning.cite_tuning(made.decisions, request)
    return replace(made, findings=findings, decisions=(*request.decisions, *decisions), tuned=tuned)


def _check_fit_and_options(facts: Facts, request: Request, made: Plan) -> list[Finding]:
    findings = [*made.findings, *_find_shortcomings(request, made), *quantizing.list_findings(request, made)]
    if policy.fits(made):
        return findings
    if request.share and request.share.refusal and policy.judge_memory(made) == "no":
        return [request.share.refusal, *(finding for finding in findings if finding.code not in fit.CODES)]
    fix = _advise_what_would_fit(facts, request, made)
    return [replace(finding, fix=fix) if finding.code in fit.CODES else finding for finding in findings]


def plan_without_advice(facts: Facts, request: Request) -> Plan:
    """Make the same choices as `make_plan`, without the search for what else would fit."""
    tried = []
    for count in _list_gpu_counts(facts, request):
        made = _plan_on_gpus(count, facts, request)
        useful = min(facts.checkpoint.shape.context, request.context or TYPICAL_CONTEXT)
        if policy.fits(made) and (made.effective.context or 0) >= useful and not made.memory.offloaded_bytes:
            return made
        tried.append(made)
    return min(tried, key=_rank_attempt)


def _rank_attempt(plan: Plan) -> tuple[int, ...]:
    return policy.rank_memory(plan), plan.memory.offloaded_bytes, -(plan.effective.context or 0), -plan.settings.tp


def _list_gpu_counts(facts: Facts, request: Request) -> list[int]:
    """List the numbers of GPUs per node to try, the fewest first."""
    machine, given = facts.machine, request.given.settings
    if request.share and request.share.gpus and not request.gpus:
        return [len(request.share.gpus)]
    if request.gpus or not machine.gpus or machine.unified:
        return [request.gpus or 1]
    if given.gpus > 1 or given.tensor_parallel:
        return [max(given.gpus // (given.nodes or request.node_count), 1)]
    if not machine.detected:
        return [1]
    return [count for count in (1, 2, 4, 8, 16) if count < len(machine.gpus)] + [len(machine.gpus)]


def _plan_on_gpus(count: int, facts: Facts, request: Request) -> Plan:
    machine = facts.machine.using(count)
    settled = (
        *_choose_parallelism(facts, request, count),
        *tasks.decide_settings(facts),
        *adapters.decide_settings(facts),
        *quantizing.decide_settings(facts, request),
    )
    made = policy.choose_plan(replace(facts, machine=machine), request, settled)
    if len(machine.gpus) == len(facts.machine.gpus) or not machine.detected or VISIBLE in made.env:
        return made
    indices = ",".join(str(gpu.index) for gpu in machine.gpus)
    decision = Decision(VISIBLE, indices, "The GPUs with the most free memory.", POLICY)
    env = {**made.env, "CUDA_DEVICE_ORDER": "PCI_BUS_ID", VISIBLE: indices}
    return replace(made, env=env, decisions=(*made.decisions, decision))


def _choose_parallelism(facts: Facts, request: Request, count: int) -> Iterator[Decision]:
    given = request.given.settings
    if request.node_count > 1:
        yield Decision("nodes", request.node_count, "You asked for them.", YOU)
    total = max(count * (given.nodes or request.node_count) // given.gpus, 1)
    if total == 1:
        return
    if facts.engine.traits.abilities.exact_sizes:
        yield Decision("pipeline_parallel", total, f"Each of the {total} GPUs holds some of the layers.", POLICY)
        return
    ways = 1 if given.tensor_parallel else max(n for n in range(1, total + 1) if _divides(facts, total, n))
    if ways > 1:
        yield Decision("tensor_parallel", ways, f"Each layer is split over {ways} GPUs.", POLICY)
    if ways < total:
        why = f"The model's heads or experts do not divide {total} ways, so its layers are split too."
        yield Decision("pipeline_parallel", total // ways, why, POLICY)


def _divides(facts: Facts, total: int, ways: int) -> bool:
    return total % ways == 0 and compatibility.can_split(facts.checkpoint, ways)


def _find_shortcomings(request: Request, made: Plan) -> Iterator[Finding]:
    yield from budget.check_asked_memory(request, made)
    if request.context and not made.settings.context:
        message = f"{made.facts.engine_label} has no flag for the context, so it takes the model's own."
        yield Finding("warning", "context-unused", message, "Use a newer release, or leave --context out.")
    users, held = request.users, min(made.memory.max_concurrency, made.effective.sequences or 2**31)
    if users and made.verdict != "no" and held < users:
        message = f"Of {users} users, {held:.1f} fit at once with all {made.effective.context:,} tokens in use."
        each = int(held * (made.effective.context or 0) / users)
        beyond = "some wait their turn" if made.facts.engine.traits.abilities.waits_for_pool else "requests fail"
        message += f" They share one pool, with room for about {each:,} tokens each; beyond that, {beyond}."
        fix = "If that is too little, lower --users or raise --memory."
        if made.settings.speculation not in (None, *LOOKUP_METHODS) and not made.given.settings.speculation:
            fix += " Or add --draft off, which gives the draft's room to the pool, and slows each answer."
        yield Finding("warning", "fewer-users", message, fix)
    if request.trust_remote_code and made.facts.engine.weight_format == "gguf":
        yield Finding("note", "no-remote-code", "--trust-remote-code does nothing, since a GGUF file holds no code.")
    if request.text_only and made.facts.checkpoint.weights.vision and not made.settings.text_only:
        message = f"{made.facts.engine_label} cannot leave out the vision tower, so it is counted."
        yield Finding("warning", "text-only", message)


def _advise_what_would_fit(facts: Facts, request: Request, made: Plan) -> str:
    ways: list[str] = []
    for advice, other in _list_alternatives(facts, request, made):
        way = _try_alternative(facts, other, advice)
        if way and way.partition(",")[0] not in ways:  # a smaller KV type may allow no longer a context
            ways.append(way)
    needs_smaller_weights = not ways
    ways += _suggest_quantizing(facts, request)
    ways += _suggest_build(facts, request) if needs_smaller_weights else []
    ways += _suggest_more_gpus(facts, request, made)
    others = [process for gpu in made.facts.machine.gpus for process in gpu.processes if process.used_bytes > GIB]
    ways += [f"freeing the {size(p.used_bytes)} that {p.name} (pid {p.pid}) holds" for p in others[:2]]
    return f"What would fit: {'; '.join(ways)}." if ways else "Use a smaller or more quantized build of the model."


def _try_alternative(facts: Facts, request: Request, advice: str) -> str | None:
    other = plan_without_advice(facts, request)
    return advice.format(context=other.effective.context) if policy.fits(other) else None


def _list_alternatives(facts: Facts, request: Request, made: Plan) -> Iterator[tuple[str, Request]]:
    given, context, small = request.given, made.effective.context, facts.engine.traits.small_kv.title

    def with_settings(**changes: Any) -> Request:
        return replace(request, given=replace(given, settings=replace(given.settings, **changes)))

    if request.context or given.settings.context:
        yield "--context {context}", replace(with_settings(context=None), context=None)
        if made.settings.kv_cache_dtype and not (given.settings.kv_cache_dtype or facts.checkpoint.quantization.kv):
            smaller = with_settings(context=None, kv_cache_dtype=made.settings.kv_cache_dtype)
            yield f"--context {{context}}, which turns {small} KV on", replace(smaller, context=None)
    if not made.effective.kv_cache_dtype:
        yield f"{small} KV, which --context {context} turns on", replace(request, context=context)
    if made.settings.speculation:
        undrafted = with_settings(speculation=None, draft_model=None, draft_tokens=None)
        yield "--draft off", replace(undrafted, draft="off", context=context)
    if facts.checkpoint.weights.vision and not made.settings.text_only:
        yield "--text-only", replace(request, text_only=True, context=context)
    if request.memory or given.settings.memory_fraction or given.settings.kv_cache_bytes:
        free_choice = replace(with_settings(memory_fraction=None, kv_cache_bytes=None), memory=None)
        asked = "--memory" if request.memory else "the flag that sets the engine's memory"
        yield f"the same without {asked}", free_choice
    if facts.engine.traits.abilities.exact_sizes and any(name in given.settings.chosen() for name in EXACT_SETTINGS):
        yield (
            "{context} tokens, without your flags for sizes and layers",
            with_settings(**dict.fromkeys(EXACT_SETTINGS)),
        )


def _suggest_quantizing(facts: Facts, request: Request) -> list[str]:
    for value in ("fp8", "mxfp4") if quantizing.is_open(request) else ():
        advice, other = f"--quantize {value}, which changes answers", replace(request, quantize=value)
        if quantizing.find_offer(facts, value).settings and _try_alternative(facts, other, advice):
            return [advice]
    return []


def _suggest_build(facts: Facts, request: Request) -> list[str]:
    smaller = quantizing.assume_build(facts)
    if not smaller or not policy.fits(plan_without_advice(smaller, replace(request, quantize=None))):
        return []
    command = shlex.join(["sparkserve", "quantize", facts.checkpoint.snapshot.source, "--format", "nvfp4a16"])
    return [f"a 4-bit build, which changes answers ({command})"]


def _suggest_more_gpus(facts: Facts, request: Request, made: Plan) -> list[str]:
    if not facts.machine.gpus or request.given.settings.gpus > 1:
        return []
    roomy = replace(facts, machine=replace(made.facts.machine, detected=False))
    for count in (count for count in (2, 4, 8, 16) if count > made.settings.gpus):
        if facts.machine.unified and not facts.engine.traits.abilities.cluster:
            break
        if facts.machine.unified:
            advice, other = f"{plural(count, 'machine')} (--nodes {count})", replace(request, nodes=count)
        else:
            each = max(count // request.node_count, 1)
            advice, other = f"{count} GPUs (--gpus {each})", replace(request, gpus=each)
        if _try_alternative(roomy, other, advice):
            return [advice]
    return []
