"""The settings that serve LoRA adapters, and whether each adapter suits the model."""

import re
from collections.abc import Iterator

from sparkserve.core.checkpoint import Adapter, Checkpoint
from sparkserve.core.finding import Finding
from sparkserve.core.plan import Decision, Facts, Plan
from sparkserve.planning import rules
from sparkserve.planning.candidate import YOU

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # vLLM takes no others
_SOURCE = "adapter_config.json"
_IN_LAYER = re.compile(r"(?:^|\.)(?:layers?|blocks|h)\.(\d{1,9})\.(.+)")
_IN_TOWER = re.compile(r"vis(ion|ual)|audio|(^|\.)(encoder|mtp)\.layers")
_READS_HIDDEN = re.compile(r"self_attn\.[qkv]_proj$|mlp\.(gate|up)_proj$")
_BUILD_SUFFIX = re.compile(
    r"([-_.](unsloth|bnb|\dbit|(nv|mx)?fp\d+|bf16|int\d|awq|gptq|w\d+a\d+|dynamic|quantized|hf))+$"
)


def decide_settings(facts: Facts) -> Iterator[Decision]:
    if not facts.adapters:
        return
    folders = {adapter.name: str(adapter.snapshot.folder) for adapter in facts.adapters}
    yield Decision("lora", True, "You named adapters.", YOU)
    yield Decision("adapters", folders, "You named adapters.", YOU)
    widest = max(facts.adapters, key=lambda adapter: adapter.rank)
    ranks = (rank for rank in (*_RANKS, widest.rank) if rank >= widest.rank)
    if rank := next((rank for rank in ranks if rules.accepts(facts, "lora_rank", rank)), None):
        yield Decision("lora_rank", rank, f"It holds {widest.name}, whose rank is {widest.rank}.", _SOURCE)
    if facts.engine.traits.adapters.base_takes_slot:
        yield Decision("lora_slots", len(folders) + 1, "One for each adapter, and one for the model alone.", _SOURCE)
    else:
        yield Decision("lora_slots", len(folders), "One for each adapter, so that none waits for another.", _SOURCE)


def check_adapters(plan: Plan, served_name: str) -> Iterator[Finding]:
    facts = plan.facts
    if facts.adapters and not plan.settings.adapters:
        yield Finding("error", "no-lora", f"{facts.engine_label} cannot serve adapters.", "Use vLLM or SGLang.")
        return
    for adapter in facts.adapters:
        yield from _check_base(adapter, facts.checkpoint)
        yield from _check_engine(adapter, plan)
        if adapter.name == served_name:
            message = f"The adapter {adapter.name} has the model's own name, so requests cannot tell them apart."
            yield Finding("error", "name-taken", message, "Give the adapter another name.")


def _check_engine(adapter: Adapter, plan: Plan) -> Iterator[Finding]:
    facts, merge = plan.facts, "Merge it into the model with PEFT's merge_and_unload, and serve that."
    if adapter.extras:
        message = f"The adapter {adapter.name} sets {' and '.join(adapter.extras)}, and the engines serve plain LoRA."
        yield Finding("error", "adapter-unsupported", message, merge)
    if adapter.rank > (plan.settings.lora_rank or 0):
        flag, typed = facts.engine.flag_for("lora_rank", facts.release.table), plan.given.settings.lora_rank
        limit = f"{flag} is {typed}" if typed else f"{facts.engine_label} takes none so high"
        fix = f"Leave out {flag}, and it is set to suit." if typed else merge
        yield Finding("error", "adapter-rank", f"The adapter {adapter.name} has rank {adapter.rank}; {limit}.", fix)


def _check_base(adapter: Adapter, checkpoint: Checkpoint) -> Iterator[Finding]:
    """Check that an adapter was trained for this model.

    Its shapes can prove that it was not. A name only suggests it, since copies and builds have their own.
    """
    fix = f"Serve it on {adapter.base or 'the model that it was trained on'}."
    names = {_simplify_name(checkpoint.name), _simplify_name(str(checkpoint.config.get("_name_or_path")))}
    if misfit := next(_list_misfits(adapter, checkpoint), None):
        message = f"The adapter {adapter.name} was not made for {checkpoint.name}: {misfit}."
        yield Finding("error", "adapter-mismatch", message, fix)
    elif adapter.base and _simplify_name(adapter.base) not in names:
        message = f"The adapter {adapter.name} was trained on {adapter.base}. It loads here, but may answer poorly."
        yield Finding("warning", "adapter-base", message, f"Make sure that {checkpoint.name} is that model.")


def _list_misfits(adapter: Adapter, checkpoint: Checkpoint) -> Iterator[str]:
    shape = checkpoint.shape
    unpacked = (each for each in checkpoint.tensors if each.is_unpacked and len(each.shape) == 2)
    own = {_locate_in_layer(each.name.removesuffix(".weight")): each.shape for each in unpacked}
    for module, (rows, columns) in adapter.matrices.items():
        if not (place := _locate_in_layer(module)):
            continue
        if place[0] >= shape.layers:
            yield f"it changes {module}, and the model has {shape.layers} layers"
        elif place in own and sorted(own[place]) != sorted((rows, columns)):  # GPT-2 keeps its matrices transposed
            yield f"its {module} is {rows} by {columns}, and the model's is {own[place][0]} by {own[place][1]}"
        elif place not in own and _READS_HIDDEN.search(module) and columns != shape.hidden:  # in a quantized build
            yield f"its hidden size is {columns}, and the model's is {shape.hidden}"


def _locate_in_layer(name: str) -> tuple[int, str] | None:
    """Return a tensor's layer and the module in it, without the prefix, which varies with the class that saved it."""
    match = None if _IN_TOWER.search(name) else _IN_LAYER.search(name)
    return (int(match[1]), match[2]) if match else None


def _simplify_name(model: str) -> str:
    """Return a model's name without its publisher, its folder and its quantization."""
    last = model.rstrip("/").partition("/snapshots/")[0].rpartition("/")[2].rpartition("--")[2]
    return _BUILD_SUFFIX.sub("", last.lower()).removeprefix("meta-")
