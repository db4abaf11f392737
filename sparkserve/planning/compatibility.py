"""Whether the engine can run this model on this machine at all, memory aside."""

from collections.abc import Iterator

from sparkserve.core.checkpoint import Checkpoint
from sparkserve.core.finding import Finding
from sparkserve.core.plan import Facts
from sparkserve.core.settings import Given, Settings
from sparkserve.core.units import plural
from sparkserve.planning import draft_checks, driver, parsers, rope
from sparkserve.planning.flag_checks import is_known_draft

_FP8_BLOCK = 128


def check_compatibility(facts: Facts, given: Given, settings: Settings) -> Iterator[Finding]:
    yield from _list_assumptions(facts)
    yield from driver.check_driver(facts)
    yield from _check_model(facts, settings)
    yield from parsers.check_parsers(facts, settings)
    yield from _check_context(facts, given, settings)
    yield from rope.check_overrides(facts, given)
    yield from _check_parallelism(facts, settings)
    yield from _check_draft(facts, given, settings)


def can_split(checkpoint: Checkpoint, ways: int) -> bool:
    """Return True if tensor parallelism can divide the model this many ways."""
    shape = checkpoint.shape
    if shape.heads % ways or any(kind.kv_heads % ways and ways % kind.kv_heads for kind in shape.attention):
        return False
    has_blocks = ways > 1 and "fp8-block" in checkpoint.quantization.experts
    return not has_blocks or shape.expert_width % (_FP8_BLOCK * ways) == 0


def list_caveats(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Warn of each fact that could not be read from the checkpoint, and was assumed."""
    for assumption in checkpoint.shape.assumptions:
        yield Finding("warning", "assumed", assumption, "Give --context or --memory if the estimate proves wrong.")
    fix = "The estimate errs on the high side. Run `sparkserve up`, which compares it with what the engine reports."
    if not checkpoint.is_encoder:  # an encoder caches nothing
        yield from (Finding("warning", "unknown-cache", doubt, fix, tight=True) for doubt in checkpoint.shape.doubts)


def _list_assumptions(facts: Facts) -> Iterator[Finding]:
    release, machine = facts.release, facts.machine
    yield from list_caveats(facts.checkpoint)
    if release.assumed and facts.image:
        message = f"The image {facts.image} is not here, so it is taken to hold {facts.engine_label}."
        yield Finding("warning", "assumed-release", message, "Pull it first, or give --engine-version.")
    elif not release.exact:
        prefix = facts.engine.release_prefix
        guess = f"{prefix}{release.base[0]}" if prefix else ".".join(map(str, release.base))
        like = guess if release.guessed else release.table.release
        message = f"{facts.engine_label} is not a release that sparkserve knows; it is taken to be like {like}."
        yield Finding("warning", "unknown-release", f"{message} Doubts about its flags are warnings, not refusals.")
    if not facts.gpu_is_known:
        message = f"{machine.name} (sm_{machine.sm}) is unfamiliar, so kernels are left to the engine."
        yield Finding("warning", "unknown-gpu", message, "To choose them yourself, give the engine's flags after --.")
    if not facts.engine.traits.abilities.production:
        message = f"With no NVIDIA GPU this uses {facts.engine.title}, a slow demo engine."
        fix = "To plan for a GPU, pass --hardware dgx-spark or another profile."
        yield Finding("note", "demo-engine", message, fix)


def _check_model(facts: Facts, settings: Settings) -> Iterator[Finding]:
    checkpoint, table = facts.checkpoint, facts.release.table
    native = not table.architectures or checkpoint.architecture in table.architectures
    config_known = checkpoint.model_type in (*table.model_types, *facts.library_model_types)
    needs_code = (
        "tokenizer" in checkpoint.own_code
        or ("AutoConfig" in checkpoint.own_code and not config_known)
        or (bool(checkpoint.own_code) and not native and not config_known)
    )
    level = facts.release.refusal_level
    if needs_code and not settings.trust_remote_code:
        message = f"{checkpoint.name} needs remote code: {facts.engine_label} cannot load it without the model's own."
        fix = "Read its .py files. If you trust them to run on this machine, add --trust-remote-code."
        yield Finding(level, "remote-code", message, fix)
    if native:
        return
    what = f"{facts.engine_label} does not list the architecture {checkpoint.architecture or '(none is named)'}"
    if facts.first_release and not facts.release.guessed:
        move = f"sparkserve engine upgrade {facts.engine.name}=={facts.first_release}"
        alone = f"For this model alone, give --engine-version {facts.first_release}."
        fix = f"{facts.engine.title} {facts.first_release} has it: `{move}`. {alone}"
        yield Finding("error" if facts.is_too_old else level, "engine-too-old", f"{what}.", fix)
    else:
        message = f"{what}, so the plan assumes a plain transformer that its generic backend can run."
        yield Finding("warning", "unknown-architecture", message, "If it does not start, try a newer release.")


def _check_context(facts: Facts, given: Given, settings: Settings) -> Iterator[Finding]:
    shape = facts.checkpoint.shape
    if (settings.context or 0) <= shape.longest_context:
        return
    message = f"A context of {settings.context:,} tokens is beyond the model's own {shape.longest_context:,}."
    is_stretched = any(word in str(settings.config_overrides) for word in ("rope", "position", "length", "_len"))
    if is_stretched or facts.engine.traits.variables.longer_context in given.env:
        yield Finding("warning", "context-too-long", message, "Make sure that RoPE scaling covers it.")
    else:
        how = facts.engine.traits.stretching.format(
            architecture=facts.checkpoint.architecture, context=settings.context
        )
        fix = f"Use {shape.longest_context}, or add the RoPE scaling from the model's card {how}."
        yield Finding("error", "context-too-long", message, fix, change={"context": shape.longest_context})


def _check_parallelism(facts: Facts, settings: Settings) -> Iterator[Finding]:
    machine, nodes = facts.machine, settings.nodes or 1
    if settings.gpus % nodes:
        message = f"{plural(settings.gpus, 'GPU')} cannot be spread evenly over {nodes} nodes."
        yield Finding("error", "bad-parallel", message, "Make the parallel sizes multiply to a multiple of the nodes.")
    elif machine.gpus and settings.gpus > len(machine.gpus) * nodes:
        message = f"These settings need {settings.gpus} GPUs, and there are {len(machine.gpus) * nodes}."
        more = "--nodes" if machine.unified else "--gpus"
        yield Finding("error", "too-few-gpus", message, f"Lower the parallel size, or plan for more with {more}.")
    if not can_split(facts.checkpoint, settings.tp):
        divisors = (n for n in range(1, min(settings.tp, 128)) if settings.tp % n == 0)
        ways = max(n for n in divisors if can_split(facts.checkpoint, n))
        message = f"The model's heads or experts do not divide among {settings.tp} GPUs."
        change = {"tensor_parallel": ways, "pipeline_parallel": settings.pp * settings.tp // ways}
        fix = f"Use a tensor parallel size of {ways} and a pipeline parallel size of {change['pipeline_parallel']}."
        # Expert parallelism keeps each expert whole.
        whole = facts.checkpoint.shape.heads % settings.tp == 0 and facts.checkpoint.shape.experts
        yield Finding("warning" if whole else "error", "bad-parallel", message, fix, change={} if whole else change)


def _check_draft(facts: Facts, given: Given, settings: Settings) -> Iterator[Finding]:
    method, checkpoint = settings.speculation, facts.checkpoint
    off = {"speculation": None}
    if method == "mtp" and not settings.draft_model and not checkpoint.weights.mtp:
        promise = ", though its config promises them" if checkpoint.shape.mtp_layers else ""
        message = f"{checkpoint.name} holds no MTP tensors{promise}."
        yield Finding(
            "error",
            "no-mtp",
            message,
            "Turn speculation off, or use a build that kept them.",
            change=off,
            subject=checkpoint.name,
        )
    if method == "mtp" and not settings.draft_model and checkpoint.own_draft_method == "dspark":
        message = f"The mtp tensors of {checkpoint.name} are a DSpark draft, which MTP cannot load."
        change = {"speculation": "dspark", "draft_tokens": checkpoint.shape.dspark_tokens}
        fix = "Use the method dspark, which a plan chooses where it fits, or turn speculation off."
        yield Finding("error", "draft-method", message, fix, change=change)
    if method and not given.settings.speculation and not is_known_draft(facts, method):
        level = facts.release.refusal_level
        yield Finding(level, "no-such-draft", f"{facts.engine_label} has no {method} speculation.", "Use --draft off.")
    if method == "draft_model" and not settings.draft_model:
        yield Finding("error", "bad-value", "The speculative config names no method and no model.", "Add a method.")
    yield from draft_checks.check_separate_draft(facts, settings)
