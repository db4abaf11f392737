"""Holds a separate draft's config and headers against the model and the engine release."""

from collections.abc import Iterator

from sparkserve.core import draft_config
from sparkserve.core.checkpoint import Checkpoint
from sparkserve.core.finding import Finding
from sparkserve.core.plan import Facts
from sparkserve.core.settings import Settings

# The engines add one of these to the architecture that a draft's config names, unless it is there already.
_CLASS_MARKS = {"eagle": "Eagle", "eagle3": "Eagle3", "dflash": "DFlash", "dspark": "DSpark"}


def check_separate_draft(facts: Facts, settings: Settings) -> Iterator[Finding]:
    if not settings.draft_model or not (draft := facts.draft):
        return
    method, target = draft.draft_method, facts.checkpoint
    if settings.speculation == "draft_model" != method:
        message = f"{draft.name} is a {method} draft, but the engine would take it for a plain model."
        fix = f'Name the method: "method": "{method}".'
        yield Finding("warning", "draft-method", message, fix, change={"speculation": method})
    if method != "draft_model" and (mismatch := describe_mismatch(draft, target)):
        message = f"{draft.name} {mismatch}; it may be another model's draft."
        yield Finding("warning", "draft-mismatch", message, "Check the draft's card.")
    if draft.shape.heads % settings.tp and not (settings.draft_options or {}).get("draft_tensor_parallel_size"):
        message = f"The {draft.shape.heads} attention heads of {draft.name} cannot be split over {settings.tp} GPUs."
        yield Finding("warning", "draft-split", message, "Use another draft, or --draft off.")
    if not _is_registered(facts, draft):
        message = f"{facts.engine_label} does not list {draft.architecture}, the architecture of {draft.name}."
        yield Finding("warning", "draft-architecture", message, "Use a newer release, or another draft.")
    if _needs_own_code(facts, draft) and not settings.trust_remote_code:
        message = f"{facts.engine_label} cannot read the config of {draft.name} without running the draft's own code."
        fix = "Read its .py files. If you trust them to run on this machine, add --trust-remote-code."
        yield Finding(facts.release.refusal_level, "remote-code", message, fix)


def describe_mismatch(draft: Checkpoint, target: Checkpoint) -> str | None:
    """Describe what shows that a draft which reads hidden states was trained for a model of another shape."""
    shape, taps = target.shape, draft_config.list_tapped_layers(draft)
    if draft_config.read_target_hidden(draft) != shape.hidden:
        return f"has another hidden size than {target.name}"
    if draft.shape.vocabulary != shape.vocabulary:
        return f"has {draft.shape.vocabulary:,} words, and {target.name} has {shape.vocabulary:,}"
    if (layers := draft_config.read_target_layers(draft)) not in (None, shape.layers):
        return f"is made for a model of {layers} layers, and {target.name} has {shape.layers}"
    if max(taps, default=0) > shape.visits:
        return f"reads layer {max(taps)}, and {target.name} has {shape.layers}"
    width = _measure_input(draft)
    if width and (
        width % shape.hidden or (taps and draft.draft_method != "eagle" and width != len(taps) * shape.hidden)
    ):
        return f"has an input layer {width:,} wide, which does not fit the hidden states of {target.name}"
    return None


def _measure_input(draft: Checkpoint) -> int | None:
    """Return the width of the draft's layer that joins the target's hidden states."""
    joining = (each for each in draft.tensors if each.name.removeprefix("model.") == "fc.weight")
    return next((each.shape[-1] for each in joining if each.shape and each.is_unpacked), None)


def _is_registered(facts: Facts, draft: Checkpoint) -> bool:
    """Return True unless the release is known to lack the draft's architecture.

    For some formats the engines choose the architecture themselves, so rules judge those.
    """
    known, mark = facts.release.table.architectures, _CLASS_MARKS.get(draft.draft_method)
    if not known or not mark or draft_config.name_format(draft) != "plain":
        return True
    return not {draft.architecture, mark + draft.architecture, draft.architecture + mark}.isdisjoint(known)


def _needs_own_code(facts: Facts, draft: Checkpoint) -> bool:
    if not facts.library_model_types:  # with no list, every type would look unknown
        return False
    known = {*facts.release.table.model_types, *facts.library_model_types}
    return (
        "AutoConfig" in draft.own_code and draft_config.name_format(draft) == "plain" and draft.model_type not in known
    )
