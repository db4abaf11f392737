"""What to do about a draft whose own context is shorter than the model's."""

from collections.abc import Iterator, Mapping

from sparkserve.core.checkpoint import Checkpoint
from sparkserve.core.finding import Finding
from sparkserve.core.plan import Facts
from sparkserve.core.settings import Settings

# With these, the length only sizes a table of positions (vllm 0.35.0, config/speculative.py).
_STRETCHABLE_ROPES = (None, "default", "linear", "llama3", "ntk", "proportional")


def find_draft_limit(facts: Facts, method: str | None) -> int | None:
    """Return the longest context that the draft can follow. A separate head with plain RoPE follows any."""
    draft, checkpoint = facts.draft, facts.checkpoint
    if not draft or method not in (draft.draft_method, "draft_model"):
        return checkpoint.shape.mtp_context or None if method and method == checkpoint.own_draft_method else None
    return None if method != "draft_model" and _is_stretchable(draft) else draft.shape.longest_context


def check_draft_length(facts: Facts, settings: Settings, env: Mapping[str, str]) -> Iterator[Finding]:
    if not facts.draft or not settings.draft_model:
        return
    own, context = facts.draft.shape.longest_context, settings.context or 0
    limit = find_draft_limit(facts, settings.speculation)
    if limit == context < facts.checkpoint.shape.context:
        message = f"The context is held to {context:,} tokens, which is all that the draft {facts.draft.name} has."
        yield Finding("note", "draft-context", message, "For a longer one, use --draft off.")
    if context <= own:
        return
    message = f"The draft {facts.draft.name} has a context of {own:,} tokens, less than the {context:,} of the model"
    shorten = f"Use a context of {own}, or another draft."
    variable = facts.engine.traits.variables.longer_draft
    if variable and env.get(variable, "").lower() not in ("1", "true", "yes", "y"):
        fix = shorten if limit else f"Set {variable}=1, which is safe for this kind of draft."
        message = f"{message}, so {facts.engine.title} stops after loading the weights."
        yield Finding("error", "draft-context", message, fix, change={"context": own} if limit else {})
    elif limit:
        message = f"{message}. Past that, the server either stops drafting or refuses the request."
        yield Finding("warning", "draft-context", message, shorten)


def _is_stretchable(draft: Checkpoint) -> bool:
    config = draft.config.get("transformer_layer_config", draft.config)  # where the speculators format keeps it
    rope = (config.get("rope_parameters") or config.get("rope_scaling")) if isinstance(config, Mapping) else None
    return not isinstance(rope, Mapping) or rope.get("rope_type", rope.get("type")) in _STRETCHABLE_ROPES
