"""Sorts a GGUF model's tensors as llama.cpp places them: by layer, with the experts apart."""

import contextlib
import functools
import re

from msgspec import Struct

from sparkserve.core.checkpoint import Checkpoint, Tensors
from sparkserve.core.plan import Facts
from sparkserve.core.settings import Settings

_IN_BLOCK = re.compile(r"(?:enc\.|dec\.)?blk\.(\d{1,9})\.")
_EXPERTS = re.compile(r"\.ffn_(?:up|down|gate|gate_up)_(?:ch)?exps")
_INPUTS = ("token_embd.", "per_layer_token_embd.", "position_embd.", "token_types.")
_LAST_SEEN = (9222, 0, 0)  # the release whose loading of MTP layers is known


class Layer(Struct):
    """The bytes of a block's tensors, or of the output's."""

    dense: int = 0
    experts: int = 0
    largest: int = 0  # of one tensor


class Layout(Struct):
    layers: list[Layer]  # the blocks, those for MTP included, and then the output
    pinned: Layer  # what the user's patterns keep on the CPU
    inputs: int = 0  # looked up, and always on the CPU
    tied: int = 0  # of the inputs: the embedding that is the output's matrix too, so that a GPU needs a copy
    projector: int = 0


class _Listing(Struct, frozen=True):
    """A model's tensors as the key of a cache. A plan asks hundreds of times, and hashing each tensor is slow."""

    tensors: tuple[Tensors, ...]

    def __hash__(self) -> int:
        return id(self.tensors)


def arrange_layers(facts: Facts, checkpoint: Checkpoint, settings: Settings) -> Layout:
    """Return the layout of the model or its draft. MTP layers count unless the release is known to leave them out."""
    blocks = checkpoint.config.get(f"{checkpoint.architecture}.block_count")
    count = blocks if isinstance(blocks, int) else checkpoint.shape.layers
    with_mtp = facts.rulebook.config_defaults.get("gguf", {}).get("drafting_by_mtp", ())
    skips_mtp = (
        facts.release.base <= _LAST_SEEN and not facts.release.guessed and checkpoint.architecture not in with_mtp
    )
    loaded = checkpoint.shape.layers if skips_mtp else count
    listing, can_be_tied = _Listing(checkpoint.tensors), not checkpoint.is_encoder
    return _arrange_tensors(listing, count, loaded, settings.tensor_places, can_be_tied)


@functools.lru_cache(8)
def _arrange_tensors(listing: _Listing, blocks: int, loaded: int, places: str | None, can_be_tied: bool) -> Layout:
    layout, rules = Layout([Layer() for _ in range(blocks + 1)], Layer()), _parse_places(places)
    is_tied = can_be_tied and all(each.name != "output.weight" for each in listing.tensors)
    for tensor in listing.tensors:
        if tensor.name.startswith("mmproj."):
            layout.projector += tensor.bytes
            continue
        if tensor.name.startswith(_INPUTS):
            layout.inputs += tensor.bytes
            layout.tied += tensor.bytes if is_tied and tensor.name == "token_embd.weight" else 0
            continue
        block = _IN_BLOCK.match(tensor.name)
        if block and loaded <= int(block[1]) < blocks:
            continue
        layer = layout.layers[min(int(block[1]), blocks) if block else blocks]
        if next((device for pattern, device in rules if pattern.search(tensor.name)), "").startswith("CPU"):
            layer = layout.pinned
        if _EXPERTS.search(tensor.name):
            layer.experts += tensor.bytes
        else:
            layer.dense += tensor.bytes
        layer.largest = max(layer.largest, tensor.bytes)
    return layout


def _parse_places(places: str | None) -> list[tuple[re.Pattern[str], str]]:
    rules = []
    for part in places.split(",") if places else ():
        pattern, _, device = part.partition("=")
        with contextlib.suppress(re.error, OverflowError, RecursionError):  # its tensors then count as the GPU's
            rules.append((re.compile(pattern), device))
    return rules
