"""How vLLM lays out its KV pool: pages of one size, shared by groups of like layers (v1/core/kv_cache_utils.py)."""

from collections import Counter

from msgspec import Struct

from sparkserve.core.plan import Facts
from sparkserve.core.settings import Settings
from sparkserve.core.units import ceil_div, round_up
from sparkserve.engines import footprint
from sparkserve.engines.vllm import behaviours


class Pages(Struct, frozen=True):
    block_bytes: int
    request_blocks: int  # for one full-length request
    sequence_blocks: int  # for a sequence however short
    block_tokens: int


def lay_out_pages(facts: Facts, settings: Settings) -> Pages:
    """Return the size of a block of the KV pool, and how many blocks a request takes."""
    context, block = settings.context or 1, settings.block_size or 1
    element = footprint.measure_kv_element(settings)
    kinds: Counter[tuple[int, int | None]] = Counter()  # layers, by bytes per token and window
    draft_windows = behaviours.keeps_draft_windows(facts, settings)
    for kind in footprint.list_cached_layers(facts, settings, draft_windows=draft_windows):
        window = None if settings.window_cache is False else kind.window
        kinds[kind.token_bytes(element, settings.tp), window] += kind.layers
    state = facts.checkpoint.shape.state
    if not state and facts.checkpoint.shape.attention[0].fixed_bytes:
        return _pack_pages(facts, settings, kinds)
    if not state and len({window for _, window in kinds}) == 1:
        # One kind of attention makes one group, whatever the sizes of its layers.
        window = next(iter(kinds))[1]
        kinds = Counter({(sum(size * layers for (size, _), layers in kinds.items()), window): 1})

    widest = max(size for size, _ in kinds)
    state_layers = ceil_div(state.layers, settings.pp) if state else 0
    if state:  # blocks grow until a page holds one state
        slot = state.slot_bytes(settings.state_dtype or "", settings.tp, settings.draft_tokens or 0)
        block = round_up(ceil_div(slot, widest), block)
    page = block * widest
    own_windows = {None, *(kind.window for kind in facts.checkpoint.shape.attention)}
    pads_draft = behaviours.DRAFT_WINDOWS_PADDED.holds(facts.release)
    counts = [layers for (_, window), layers in kinds.items() if window in own_windows or not pads_draft]
    counts += [state_layers] if state else []
    group = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)

    request = sequence = ceil_div(state_layers, group) * _count_state_blocks(facts, settings, block)
    for (size, window), layers in kinds.items():
        tokens = page // size if page % size == 0 else block
        request += ceil_div(layers, group) * _count_attention_blocks(facts, settings, window, context, tokens)
        sequence += ceil_div(layers, group)
    return Pages(group * page, request, sequence, block)


def _pack_pages(facts: Facts, settings: Settings, kinds: Counter[tuple[int, int | None]]) -> Pages:
    """Lay out compressed caches, whose many sizes vLLM packs together where it would pad others to the widest."""
    context, block = settings.context or 1, settings.block_size or 1
    page = block * max(size for size, _ in kinds)
    needed = sum(
        layers * size * block * _count_attention_blocks(facts, settings, window, context, block)
        for (size, window), layers in kinds.items()
    )
    return Pages(page, ceil_div(needed, page), kinds.total(), block)


def _count_attention_blocks(facts: Facts, settings: Settings, window: int | None, context: int, block: int) -> int:
    if window is None:
        return ceil_div(context, block)
    in_flight = (settings.batched_tokens or 0) * (2 if behaviours.TWO_BATCHES_IN_FLIGHT.holds(facts.release) else 1)
    return ceil_div(min(window - 1 + in_flight, context), block) + 1


def _count_state_blocks(facts: Facts, settings: Settings, block: int) -> int:
    state, drafted = facts.checkpoint.shape.state, settings.draft_tokens or 0
    if not state or not settings.prefix_caching:
        return 1 + drafted
    keeps_all = state.kind == "mamba2" and not behaviours.MAMBA2_KEEPS_LAST_STATE.holds(facts.release)
    if settings.state_strategy == "all" or (keeps_all and settings.state_strategy is None):
        return ceil_div(settings.context or 1, block) + drafted
    return 2 + drafted + (1 if behaviours.keeps_checkpoint(facts, settings) else 0)
