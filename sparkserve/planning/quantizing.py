"""Turns --quantize into settings, refuses what cannot be had, and says where quantizing would pay."""

from collections.abc import Iterator
from dataclasses import replace

from sparkserve.core.finding import Finding
from sparkserve.core.plan import Decision, Facts, Plan, Request
from sparkserve.core.quantizing import Format, Offer
from sparkserve.planning.candidate import YOU
from sparkserve.planning.speed import estimate_speed

_HEAD = "head"
_WORTH_SAYING = 4 / 3


def find_offer(facts: Facts, value: str) -> Offer:
    """`value` is a format, `head`, or both joined by a plus."""
    quantizer, words = facts.engine.traits.quantizer, {word.strip() for word in value.split("+")}
    if not quantizer or not facts.machine.gpus:
        return Offer(obstacle="it takes vLLM or SGLang on a GPU")
    named = [each for each in quantizer.list_formats(facts) if {each.name, each.method} & words]
    if len(named) > 1 or len(named) != len(words - {_HEAD}):
        return Offer(obstacle=f"{facts.engine_label} has no such format")
    if named and (obstacle := _find_obstacle(facts, named[0])):
        return Offer(obstacle=obstacle)
    return quantizer.offer(facts, named[0] if named else None, _HEAD in words)


def decide_settings(facts: Facts, request: Request) -> list[Decision]:
    if not request.quantize or request.quantize == "off" or _is_typed(request):
        return []
    why = f"You asked for {request.quantize}. It changes answers a little."
    return [Decision(name, value, why, YOU) for name, value in find_offer(facts, request.quantize).settings.items()]


def list_findings(request: Request, plan: Plan) -> Iterator[Finding]:
    if is_open(request):
        yield from _suggest_speedup(plan)
    elif not request.quantize or request.quantize == "off":
        return
    elif _is_typed(request):
        message = f"--quantize {request.quantize} is left out, since your flags after -- say how to quantize."
        yield Finding("warning", "quantize-unused", message, "Give only one of the two.")
    elif obstacle := find_offer(plan.facts, request.quantize).obstacle:
        possible = ", ".join(_list_possible_values(plan.facts))
        fix = f"Here it takes: {possible}." if possible else "Nothing can be quantized here. Leave --quantize out."
        yield Finding("error", "bad-quantize", f"--quantize {request.quantize} cannot be used: {obstacle}.", fix)


def is_open(request: Request) -> bool:
    """Whether the user has said nothing about quantizing."""
    return not request.quantize and not _is_typed(request)


def _is_typed(request: Request) -> bool:
    return bool(request.given.settings.quantization or request.given.settings.quantization_options)


def _find_obstacle(facts: Facts, layers: Format) -> str:
    shape, sm = facts.checkpoint.shape, facts.machine.sm or 0
    if not layers.lowest_sm <= sm <= (layers.highest_sm or sm):
        upper = f"to sm_{layers.highest_sm}" if layers.highest_sm else "or later"
        return f"it takes a GPU of sm_{layers.lowest_sm} {upper}, and this {facts.machine.name} is sm_{sm}"
    if not layers.dense and not shape.experts:
        return "the model has no experts"
    if shape.hidden % layers.group or (shape.expert_width or shape.mlp_width) % layers.group:
        return f"the model's widths are not multiples of {layers.group}"
    return ""


def _list_possible_values(facts: Facts) -> list[str]:
    quantizer = facts.engine.traits.quantizer
    names = [each.name for each in quantizer.list_formats(facts)] if quantizer else []
    return [value for value in (*names, _HEAD, f"fp8+{_HEAD}") if not find_offer(facts, value).obstacle]


def _suggest_speedup(plan: Plan) -> Iterator[Finding]:
    if plan.verdict == "no" or not (before := estimate_speed(plan)):
        return
    for value in ("fp8", f"fp8+{_HEAD}"):
        settings = replace(plan.settings, **find_offer(plan.facts, value).settings)
        after = estimate_speed(replace(plan, settings=settings))
        if after and after.tok_s >= _WORTH_SAYING * before.tok_s > 0:
            gain = f"about {after.tok_s / before.tok_s:.1f} times as fast"
            yield Finding("note", "could-quantize", f"--quantize {value} would be {gain}, and change answers a little.")
            return
