"""The settings of llama.cpp that follow from the model and the machine, and what it cannot do."""

from collections.abc import Iterator
from dataclasses import replace

from sparkserve.core.finding import Finding
from sparkserve.core.plan import POLICY, Decision, Facts, Memory
from sparkserve.core.settings import Settings
from sparkserve.core.units import size
from sparkserve.engines.llamacpp import sizing, values
from sparkserve.engines.llamacpp.memory import fill_defaults, find_own_context, measure_host_caches

_SERVER = "llama.cpp b9222, tools/server"
_ONE_BATCH_CONTEXT = 8192
_USUAL_CACHE_MIB, _USUAL_CHECKPOINTS = 8192, 32
_MOST_SLOTS = 256


def derive_settings(facts: Facts, settings: Settings) -> list[Decision]:
    return [*_decide_for_machine(facts), *_decide_for_model(facts, settings)]


def find_objections(facts: Facts, settings: Settings, memory: Memory) -> list[Finding]:
    checks = _check_task, _check_settings, _check_draft
    return [*(each for check in checks for each in check(facts, settings)), *_check_caches(facts, settings, memory)]


def _decide_for_machine(facts: Facts) -> Iterator[Decision]:
    machine, flags = facts.machine, facts.release.table.flags
    yield Decision("auto_fit", "off", "llama.cpp's own fitting would move what is planned here.", POLICY)
    if machine.unified:
        mode = "dio" if flags.keys() & {"--load-mode", "--direct-io"} else "none"
        why = "Mapped weights would be in the shared memory twice, and load several times as slowly."
        yield Decision("load_strategy", mode, why, "https://github.com/ggml-org/llama.cpp/issues/18012")
    if machine.cpu_limit:
        why = "The cores that this process may use. llama.cpp would count all the host's, and its threads then stall."
        yield Decision("threads", machine.cpu_limit, why, POLICY)


def _decide_for_model(facts: Facts, settings: Settings) -> Iterator[Decision]:
    checkpoint, snapshot = facts.checkpoint, facts.checkpoint.snapshot
    context = settings.context or checkpoint.shape.context
    if (cap := find_own_context(checkpoint, settings)) < context:
        yield Decision("context", cap, "Your --override-kv holds each request to it.", _SERVER)
    if settings.kv_cache_tokens is not None:
        is_shared = settings.sequences is None if settings.shared_kv is None else settings.shared_kv
        context = fill_defaults(facts, replace(settings, context=None, shared_kv=is_shared)).context or context
        yield Decision("context", context, "What one slot gets of the pool.", _SERVER)
    if snapshot.projector and not settings.text_only:
        why = "It lies beside the model, and reads images. --text-only leaves it out."
        yield Decision("projector", str(snapshot.folder / snapshot.projector), why, "the checkpoint")
    if checkpoint.task == "rerank":
        yield Decision("runner", "rerank", "The engine is to give scores.", _SERVER)
    if sizing.reads_in_one_batch(checkpoint) and context > _ONE_BATCH_CONTEXT:
        why = f"An input is one batch, whose buffers grow fast; the model's is {checkpoint.shape.context:,}."
        yield Decision("context", _ONE_BATCH_CONTEXT, why, POLICY)


def _check_task(facts: Facts, settings: Settings) -> Iterator[Finding]:
    checkpoint, name = facts.checkpoint, facts.checkpoint.name
    if checkpoint.task in ("classify", "transcribe"):
        message = f"{facts.engine_label} is served for chat, embedding and reranking, and not to {checkpoint.task}."
        yield Finding("error", "task-unsupported", message, "Use the model's safetensors build, or another --task.")
    elif checkpoint.task == "embed" and not (checkpoint.pooling or settings.pooling_type):
        message = f"{name} does not say how its tokens' vectors become one."
        fix = "Give its card's pooling after --, such as: -- --pooling mean"
        yield Finding("error", "no-pooling", message, fix, subject=name)
    elif checkpoint.task == "rerank" and not any(each.name.startswith("cls.") for each in checkpoint.tensors):
        message = f"{name} has no head that gives scores, so its ranking would be noise."
        yield Finding(
            "error", "no-score-head", message, "Use a GGUF file that was converted as a reranker.", subject=name
        )


def _check_settings(facts: Facts, settings: Settings) -> Iterator[Finding]:
    checkpoint, context = facts.checkpoint, settings.context or 0
    if checkpoint.shape.context != (cap := find_own_context(checkpoint, settings)) < context:
        message = f"--override-kv holds each request to {cap:,} tokens, and the context is {context:,}."
        yield Finding("error", "context-too-long", message, "Give both the same number.", change={"context": cap})
    if (settings.sequences or 0) > _MOST_SLOTS:
        message = f"{facts.engine.title} has at most {_MOST_SLOTS} slots, and {settings.sequences} were asked for."
        fix = f"Use {_MOST_SLOTS} or fewer. Further requests wait for a slot."
        yield Finding("error", "bad-value", message, fix, change={"sequences": _MOST_SLOTS})
    if settings.flash_attention == "off" and settings.value_cache_dtype not in (None, "f16", "bf16", "f32"):
        message = "A quantized cache of values needs flash attention."
        yield Finding("error", "bad-value", message, "Use --flash-attn on.", change={"flash_attention": "on"})


def _check_draft(facts: Facts, settings: Settings) -> Iterator[Finding]:
    if not settings.draft_model or not (draft := facts.draft):
        return
    own, model = draft.shape.vocabulary, facts.checkpoint.shape.vocabulary
    if draft.snapshot.format != "gguf":
        message = f"{facts.engine.title} takes only a GGUF file as a draft, and {draft.name} is none."
        yield Finding("error", "draft-format", message, "Give a small GGUF model of the same family, or --draft ngram.")
    elif settings.speculation == "draft_model" and abs(own - model) > 128:
        message = f"{draft.name} has {own:,} words, and {facts.checkpoint.name} has {model:,}."
        yield Finding("error", "draft-mismatch", message, "Use a draft of the model's own family.")


def _check_caches(facts: Facts, settings: Settings, estimate: Memory) -> Iterator[Finding]:
    """Warn where caches that the estimate leaves out, since no flag limits them, could outgrow the host."""
    machine, limit = facts.machine, settings.prompt_cache_mib
    usual = settings.over(prompt_cache_mib=_USUAL_CACHE_MIB, checkpoints=_USUAL_CHECKPOINTS)
    growth = sum(measure_host_caches(facts, usual)) - sum(measure_host_caches(facts, settings))
    taken = estimate.used_bytes if machine.shares_host_memory else estimate.host_bytes
    left, is_known = machine.host_free_bytes - taken, machine.detected or machine.shares_host_memory
    if limit == values.NO_LIMIT_MIB:
        message = "With --cache-ram -1, saved conversations can fill the host's RAM."
        yield Finding("warning", "hidden-memory", message, "Give it a limit in MiB.")
    elif is_known and facts.checkpoint.task == "generate" and 0 < left < growth + machine.host_floor_bytes and growth:
        message = f"In use, its prompt cache and checkpoints can take {size(growth)} more of the {size(left)} left."
        yield Finding("warning", "hidden-memory", message, "Limit them with --cache-ram and --ctx-checkpoints.")
