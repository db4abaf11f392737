"""What a trained draft's config says of how it drafts, and of the model that it was trained for.

Each publisher lays this out in its own way: flat (EAGLE, DFlash), under `dflash_config` or `eagle_config`, or in the
format of the speculators library.
"""

from collections.abc import Mapping
from typing import Any

from sparkserve.core.checkpoint import Checkpoint

_SECTIONS = ("dflash_config", "dspark_config", "eagle_config")
_LAYER_KEYS = ("target_layer_ids", "aux_hidden_state_layer_ids", "eagle_aux_hidden_state_layer_ids")


def name_format(draft: Checkpoint) -> str:
    """Return the format of a draft's config: `speculators`, `assistant` (Gemma's) or `plain`."""
    if "speculators_config" in draft.config:
        return "speculators"
    return "assistant" if "backbone_hidden_size" in draft.config else "plain"


def read_target_hidden(draft: Checkpoint) -> int:
    """Return the hidden size of the model that a draft was trained for."""
    return _read_count(draft, "backbone_hidden_size", "target_hidden_size") or draft.shape.hidden


def read_target_layers(draft: Checkpoint) -> int | None:
    """Return the number of layers of the model that a draft was trained for, if its config says."""
    return _read_count(draft, "num_target_layers")


def list_tapped_layers(draft: Checkpoint) -> list[int]:
    """List the layers of the target whose output the draft reads, where its config names them."""
    found = next((value for key in _LAYER_KEYS if isinstance(value := _look_up(draft, key), list)), [])
    return [layer for layer in found if isinstance(layer, int)]


def count_trained_tokens(draft: Checkpoint) -> int | None:
    """Return how many tokens a DFlash or DSpark draft was trained to guess at once."""
    if not (block := _read_count(draft, "dspark_block_size", "block_size")):
        return None
    # The first place of a block holds the last real token. Only some drafts make a guess there too.
    guesses_first = _look_up(draft, "sample_from_anchor")
    if guesses_first is None:
        guesses_first = draft.draft_method == "dspark" and name_format(draft) != "speculators"
    return block if guesses_first else max(block - 1, 1)


def _read_count(draft: Checkpoint, *keys: str) -> int | None:
    return next((value for key in keys if isinstance(value := _look_up(draft, key), int) and value > 0), None)


def _look_up(draft: Checkpoint, key: str) -> Any:
    sections = (*map(draft.config.get, _SECTIONS), draft.config)
    return next((each[key] for each in sections if isinstance(each, Mapping) and each.get(key) is not None), None)
