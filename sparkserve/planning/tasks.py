"""How a task changes a plan, where a rule cannot say it. profiles/rules/15-tasks.toml has each task's flags."""

import shlex
from collections.abc import Iterator
from dataclasses import replace

from sparkserve.core.finding import Finding
from sparkserve.core.plan import Decision, Facts, Memory, Plan
from sparkserve.core.settings import Settings

_FEWEST_ENCODER_TOKENS = 8192


def keeps_no_pool(facts: Facts) -> bool:
    return facts.checkpoint.is_encoder and not facts.engine.traits.abilities.pools_encoders


def decide_settings(facts: Facts) -> Iterator[Decision]:
    checkpoint = facts.checkpoint
    if checkpoint.task == "generate" and "modules.json" in checkpoint.snapshot.files:
        yield Decision("runner", "generate", "Its files would make the engine embed with it.", "vllm config/model.py")
    if checkpoint.is_encoder and not keeps_no_pool(facts):
        why = f"An encoder caches nothing, but {facts.engine.title} needs a pool that holds one batch."
        tokens = max(2 * checkpoint.shape.context, _FEWEST_ENCODER_TOKENS)
        yield Decision("kv_cache_tokens", tokens, why, "sglang srt/managers/schedule_policy.py")
        why = "In an encoder each token depends on those after it, so a cached prefix would give wrong results."
        yield Decision("prefix_caching", False, why, "sglang srt/configs/embedding_model_spec.py")


def estimate_memory(facts: Facts, settings: Settings, extra_bytes: int) -> Memory:
    """Estimate memory by the engine's own arithmetic, which is a decoder's, corrected for encoders."""
    if positions := _count_audio_positions(facts):
        settings = replace(settings, context=(settings.context or 0) + positions)
    memory = facts.engine.estimate(facts, settings, extra_bytes)
    if keeps_no_pool(facts):  # what is left of its share stays free; a share that is too small still shows
        kv = min(memory.kv_bytes, 0)
        return replace(memory, kv_bytes=kv, request_bytes=0, error_bytes=0, sequences_at_once=settings.sequences or 1)
    return memory


def list_missing_packages(facts: Facts) -> tuple[str, ...]:
    """List the packages that the installed engine lacks for reading the task's input."""
    names, install = facts.engine.traits.tasks, facts.release.install
    if facts.checkpoint.task != "transcribe" or not install or install.packages.keys() >= {*names.audio_readers}:
        return ()
    return tuple(name for name in names.audio_packages if name not in install.packages)


def explain_missing_packages(facts: Facts, image: str | None) -> Finding | None:
    if not (install := facts.release.install) or not (missing := list_missing_packages(facts)):
        return None
    if image:
        message = f"To read audio, {facts.engine_label} needs {', '.join(missing)}, which {image} may lack."
        return Finding("warning", "no-audio", message, f"Build an image on it with: pip install {' '.join(missing)}")
    message = f"This {facts.engine_label} cannot read audio: it lacks {', '.join(missing)}."
    command = shlex.join(["uv", "pip", "install", "--python", str(install.python), *missing])
    return Finding("warning", "no-audio", message, f"Let `up --yes` add them, or run `{command}`.")


def check_task(plan: Plan) -> Iterator[Finding]:
    if missing := explain_missing_packages(plan.facts, plan.facts.image):
        yield missing
    checkpoint = plan.facts.checkpoint
    if checkpoint.task in ("rerank", "classify") and plan.settings.runner and not _gives_scores(plan):
        flag = plan.facts.engine.flag_for("config_overrides", plan.facts.release.table)
        message = f"{checkpoint.name} has no head that gives scores, and which of its tokens stand for them is unknown."
        fix = f"Give the {flag} of its model card after --, or serve it as a chat model with --task generate."
        yield Finding("error", "no-score-head", message, fix, subject=checkpoint.name)


def _gives_scores(plan: Plan) -> bool:
    """Return False for a chat model that the engine would score by vectors or a head that were never trained."""
    checkpoint, overrides = plan.facts.checkpoint, plan.settings.config_overrides or {}
    if not checkpoint.architecture.endswith(("CausalLM", "Generation")):
        return True
    is_embedder = checkpoint.task == "rerank" and checkpoint.pooling is not None  # it ranks by similarity
    has_head = any(each.name.endswith(("score.weight", "classifier.weight")) for each in checkpoint.tensors)
    return (
        is_embedder
        or has_head
        or "classifier_from_token" in {*checkpoint.config, *overrides}
        or "architectures" in overrides
    )


def _count_audio_positions(facts: Facts) -> int:
    """Count the audio positions for which Whisper's decoder keeps keys and values, as it does for tokens."""
    config = facts.checkpoint.config
    positions = config.get("max_source_positions") if config.get("is_encoder_decoder") else None
    return max(positions, 0) if isinstance(positions, int) else 0
