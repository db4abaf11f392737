"""SGLang's pools beside the one for full attention: recurrent state, and sliding windows.

They follow srt/mem_cache/kv_cache_configurator.py and srt/model_executor/pool_configurator.py.
"""

import math
from collections.abc import Iterator

from sparkserve.core.plan import Decision, Facts
from sparkserve.core.settings import Settings
from sparkserve.core.units import ceil_div
from sparkserve.engines import footprint
from sparkserve.engines.sglang import behaviours

# Before 1.0, only these keep a smaller pool for their sliding layers (srt/configs/model_config.py).
_SPLIT_POOLS = (
    *("Llama4", "GptOss", "MiMoV2", "Step3p", "Gemma4", "DiffusionGemma", "Laguna", "DeepseekV4"),
    *("Mellum", "MuseGlimmer", "Inkling", "Beam"),
)
_OWN_WINDOW_RATIO = ("DeepseekV4", "Inkling")  # SGLang gives these the least ratio unasked
_LEAST_WINDOW_RATIO = 0.1
_EVICTION_TOKENS = 128  # a request frees what has left its window only this often
_SHORT_REQUEST = 8192


def splits_windows(facts: Facts, settings: Settings) -> bool:
    """Return True if sliding-window layers get a pool of their own by default."""
    architecture = facts.checkpoint.architecture
    if architecture.startswith(_SPLIT_POOLS):
        return True
    on_fa3 = settings.attention_backend == "fa3" or (settings.attention_backend is None and facts.machine.sm == 90)
    exempt = architecture.startswith("Gemma3n") or (architecture.startswith("Gemma3") and on_fa3)
    is_mixed = {"sliding-window", "full-attention"} <= set(facts.checkpoint.layer_kinds)
    return is_mixed and not exempt and behaviours.ALL_WINDOWS_SPLIT.holds(facts.release)


def get_default_window_ratio(facts: Facts) -> float:
    usual = facts.release.table.defaults.get("window_ratio", 0.8)
    return _LEAST_WINDOW_RATIO if facts.checkpoint.architecture.startswith(_OWN_WINDOW_RATIO) else usual


def count_token_bytes(facts: Facts, settings: Settings) -> int:
    """Return the bytes of one token of the full pool, with the share of the window pool that goes with it."""
    full, sliding = _count_layer_bytes(facts, settings)
    return full if _has_fixed_windows(facts, settings) else full + int(sliding * (settings.window_ratio or 0))


def size_fixed_windows(facts: Facts, settings: Settings) -> int:
    """Return the window pool's bytes if its size is fixed, or 0 if it grows with the full pool."""
    if not _has_fixed_windows(facts, settings):
        return 0
    return _count_window_tokens(facts, settings, settings.sequences or 1) * _count_layer_bytes(facts, settings)[1]


def size_state_pool(facts: Facts, settings: Settings, room: int) -> tuple[int | None, int]:
    """Return how many requests the state pool has slots for, and its bytes with the buffer for drafted tokens."""
    state = facts.checkpoint.shape.state
    if not state:
        return None, 0
    slot = ceil_div(state.layers, settings.pp) * state.slot_bytes(settings.state_dtype or "", settings.tp)
    checked = (settings.draft_tokens or 0) + 1 if settings.speculation else 0
    sequences, each = settings.sequences or 0, _count_slots_per_sequence(settings)
    share = (settings.state_ratio or 0) / (1 + (settings.state_ratio or 0))
    slots = settings.state_slots or (0 if settings.prefix_caching else sequences)
    if not behaviours.DRAFT_STATE_BY_SLOTS.holds(facts.release):
        slots = slots or max(int((room / slot - sequences * checked) * share), 0)
        return slots // each, (slots + sequences * checked) * slot
    slots = slots or max(int((room * share / slot - 1 - checked) / (1 + checked / each)), 0)
    return slots // each, (slots + 1 + (min(sequences, slots // each) + 1) * checked) * slot


def decide_pools(facts: Facts, chosen: Settings, full: Settings) -> Iterator[Decision]:
    """Size each pool for what will run. `full` has the engine's defaults filled in."""
    source = "sglang srt/mem_cache/kv_cache_configurator.py"
    if facts.checkpoint.shape.state and chosen.sequences and chosen.state_ratio is None:
        each = _count_slots_per_sequence(full)
        why = f"{each} for each sequence. Left alone, SGLang gives state 47% of its pools, whatever is needed."
        yield Decision("state_slots", each * chosen.sequences, why, source)
    if all(_count_layer_bytes(facts, full)) and chosen.window_ratio is None and not _has_fixed_windows(facts, full):
        # A plan's full pool holds at least one whole context, and the window pool grows with it.
        context = full.context or 1
        requests = min(full.sequences or context, ceil_div(context, _SHORT_REQUEST))
        ratio = max(math.ceil(_count_window_tokens(facts, full, requests) / context * 20) / 20, _LEAST_WINDOW_RATIO)
        if ratio < (full.window_ratio or 0):
            needs = "Sliding layers need only each request's window and two chunks."
            why = f"{needs} SGLang gives them {full.window_ratio}."
            yield Decision("window_ratio", ratio, why, source)


def _count_layer_bytes(facts: Facts, settings: Settings) -> tuple[int, int]:
    """Return a token's bytes in the full pool and in the window pool."""
    element, full, sliding = footprint.measure_kv_element(settings), 0, 0
    for kind in footprint.list_cached_layers(facts, settings):
        if kind.window and settings.window_cache:
            sliding += kind.layers * kind.token_bytes(element, settings.tp)
        else:
            full += kind.layers * kind.token_bytes(element, settings.tp)
    return full, sliding


def _count_window_tokens(facts: Facts, settings: Settings, requests: int) -> int:
    """Return the most tokens that the window pool holds at once: each request's window, and two chunks in flight."""
    window = max(kind.window or 0 for kind in facts.checkpoint.shape.attention)
    kept = window + _EVICTION_TOKENS * (1 + (settings.draft_tokens or 0))
    return requests * kept + 2 * (settings.batched_tokens or 0)


def _has_fixed_windows(facts: Facts, settings: Settings) -> bool:
    """Return True if the window pool is sized by the number of requests, not as a share of the full pool."""
    is_bounded = settings.sequences and not settings.prefix_caching and all(_count_layer_bytes(facts, settings))
    return bool(is_bounded) and behaviours.WINDOW_POOL_BY_REQUESTS.holds(facts.release)


def _count_slots_per_sequence(settings: Settings) -> int:
    if not settings.prefix_caching:
        return 1
    return {"no_buffer": 3, "extra_buffer_lazy": 4}.get(settings.state_strategy or "", 5)
