"""Turns --quantize into settings, refuses what cannot be had, and says where quantizing would pay."""

import re
from collections.abc import Iterator
from dataclasses import replace

from sparkserve.core import conversion
from sparkserve.core.checkpoint import Weights
from sparkserve.core.finding import Finding
from sparkserve.core.plan import Decision, Facts, Plan, Request
from sparkserve.core.quantizing import Format, Offer
from sparkserve.core.settings import Settings
from sparkserve.core.units import size
from sparkserve.planning.candidate import YOU
from sparkserve.planning.speed import estimate_speed

_BUILD_BITS = 4.5  # of an NVFP4 weight, with its share of a scale
_RECURRENT = re.compile(r"\.(in|out)_proj")  # linear attention, which a build leaves at 16 bits
_HEAD = "head"
_WORTH_SAYING = 4 / 3
_LEAST_SAVING = 1 / 4  # of the 16-bit layers; a format that reaches them all saves about half or more


def find_offer(facts: Facts, value: str) -> Offer:
    """Return what the release offers for a value of --quantize: a format, `head`, or both joined by a plus."""
    quantizer, words = facts.engine.traits.quantizer, {word.strip() for word in value.split("+")}
    if not quantizer or not facts.machine.gpus:
        return Offer(obstacle="it takes vLLM or SGLang on a GPU")
    named = [each for each in quantizer.list_formats(facts) if {each.name, each.method} & words]
    if len(named) > 1 or len(named) != len(words - {_HEAD}):
        return Offer(obstacle=f"{facts.engine_label} has no such format")
    if named and (obstacle := _find_obstacle(facts, named[0])):
        return Offer(obstacle=obstacle)
    offer = quantizer.offer(facts, named[0] if named else None, _HEAD in words)
    if named and offer.settings and (obstacle := _find_shortfall(facts, offer)):
        return Offer(obstacle=obstacle)
    return offer


def decide_settings(facts: Facts, request: Request) -> list[Decision]:
    if not request.quantize or request.quantize == "off" or _is_typed(request):
        return []
    offer = find_offer(facts, request.quantize)
    why = f"You asked for {request.quantize}. It {_describe_effect(facts, offer)}, and changes answers a little."
    return [Decision(name, value, why, YOU) for name, value in offer.settings.items()]


def list_findings(request: Request, plan: Plan) -> Iterator[Finding]:
    if is_open(request):
        yield from _suggest_speedup(plan)
    elif not request.quantize or request.quantize == "off":
        return
    elif _is_typed(request):
        message = f"--quantize {request.quantize} is left out, since your flags after -- say how to quantize."
        yield Finding("warning", "quantize-unused", message, "Give only one of the two.")
    elif obstacle := find_offer(plan.facts, request.quantize).obstacle:
        message = f"--quantize {request.quantize} cannot be used: {obstacle}."
        yield Finding("error", "bad-quantize", message, _advise_formats(plan.facts))


def is_open(request: Request) -> bool:
    """Return True if the user has said nothing about quantizing."""
    return not request.quantize and not _is_typed(request)


def assume_build(facts: Facts) -> Facts | None:
    """Return the facts with weights about as small as `sparkserve quantize` makes them, or None if it makes none."""
    checkpoint, weights = facts.checkpoint, facts.checkpoint.weights
    is_quantized = checkpoint.quantization.schemes or checkpoint.quantization.method
    if is_quantized or checkpoint.snapshot.format != "safetensors" or checkpoint.is_encoder or not facts.machine.gpus:
        return None
    left = {"dense": weights.dense, "experts": weights.experts}
    for module in conversion.list_unquantized_modules(checkpoint):
        if module.part in left and not _RECURRENT.search(module.name):
            left[module.part] -= int(module.bytes * (1 - _BUILD_BITS / 16))
    return replace(facts, checkpoint=replace(checkpoint, weights=replace(weights, **left)))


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


def _find_shortfall(facts: Facts, offer: Offer) -> str:
    """Return why an offer leaves the bulk of the 16-bit layers as it is, or nothing if it converts them."""
    checkpoint = facts.checkpoint
    before, after = checkpoint.weights, _convert_weights(facts, offer)
    wide = before.dense + before.experts
    if checkpoint.quantization.schemes:
        wide = sum(module.bytes for module in conversion.list_unquantized_modules(checkpoint) if module.part != _HEAD)
    if before.dense + before.experts - after.dense - after.experts >= _LEAST_SAVING * wide:
        return ""
    left = "the experts" if before.experts and after.experts == before.experts else "most layers"
    return f"it leaves {left} at 16 bits, and so {_describe_effect(facts, offer)}"


def _convert_weights(facts: Facts, offer: Offer) -> Weights:
    return conversion.convert_weights(facts.checkpoint, Settings(**offer.settings))


def _describe_effect(facts: Facts, offer: Offer) -> str:
    before, after = facts.checkpoint.weights, _convert_weights(facts, offer)
    return f"takes the language model from {size(before.language)} to {size(after.language)}"


def _advise_formats(facts: Facts) -> str:
    quantizer = facts.engine.traits.quantizer
    names = [each.name for each in quantizer.list_formats(facts)] if quantizer else []
    offers = {value: find_offer(facts, value) for value in (*names, _HEAD, f"fp8+{_HEAD}")}
    sizes = {value: _convert_weights(facts, offer).language for value, offer in offers.items() if not offer.obstacle}
    if not sizes:
        return "Nothing can be quantized here. Leave --quantize out."
    smallest = min(sizes, key=sizes.__getitem__)
    return f"Here it takes: {', '.join(sizes)}. The smallest is --quantize {smallest}, at {size(sizes[smallest])}."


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
