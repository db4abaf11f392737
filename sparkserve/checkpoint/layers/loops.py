"""Reads how often each layer runs for a token, in the models that loop over their layers."""

import re
from collections.abc import Sequence

from msgspec import Struct

from sparkserve.checkpoint.config import MOST_LAYERS, ModelConfig

_WHOLE_STACK_KEYS = ("total_ut_steps", "num_loops", "loop_num")  # Ouro, Nanbeige and IQuest's LoopCoder
_LOOP = re.compile(r"loop|recur")
_COUNT = re.compile(r"(passes|loops|iters|iterations|repeats|recurrences?|recursions|cycles|steps|times|count)$")


class Loops(Struct, frozen=True):
    passes: Sequence[int]  # of each layer
    shares_cache: bool = False  # otherwise each pass has a cache of its own
    assumption: str = ""


def count_cycled_layers(config: ModelConfig, stated: int) -> int:
    """Return the layers that have weights. HRM has two stacks, and states the size of one or the sum of all passes."""
    return 2 * (config.find_count("num_layers_per_stack") or stated) if config.get("H_cycles") else stated


def read_loops(config: ModelConfig, layers: int) -> Loops:
    """Return the passes of each layer, as the engines lay out their caches."""

    def repeat(passes: int, start: int = 0, end: int = layers) -> list[int]:
        return [passes if start <= number < end else 1 for number in range(layers)]

    if passes := config.find_count(*_WHOLE_STACK_KEYS):
        return Loops(repeat(passes))
    if high := config.find_count("H_cycles"):  # vllm model_executor/models/hrm_text.py
        return Loops([high * config.require_count("L_cycles")] * (layers // 2) + [high] * (layers // 2))
    if passes := config.find_count("n_recurrent_loops"):  # vllm model_executor/models/dory.py
        start, end = config.find_count("n_input_layers") or 0, layers - (config.find_count("n_output_layers") or 0)
        end = start + count if (count := config.find_count("n_recurrent_layers")) else end
        return Loops(repeat(passes, start, end), config.get("recurrent_kv_cache_mode") == "last_loop")
    section = config.list_unread().get("loop_config")
    if isinstance(section, dict) and "num_passes" in section:  # vllm models/inkling2/configs.py
        core = config.override(config.find_section("loop_config"))
        start, end = core.find_count("core_start") or 0, core.find_count("core_end") or layers
        passes = core.require_count("loop_num_passes", "num_passes")
        return Loops(repeat(passes, start, end), config.get("loop_share_cache") is True)
    return _guess_loops(config, layers)


def _guess_loops(config: ModelConfig, layers: int) -> Loops:
    """Guess the layers' passes from unknown config keys, in sections too. A count is taken to hold for every layer."""
    unread = config.list_unread()
    sections = {name: values for name, values in unread.items() if isinstance(values, dict)}
    unread |= {f"{name}.{key}": value for name, values in sections.items() for key, value in values.items()}
    marked = {key: value for key, value in unread.items() if _LOOP.search(key)}
    counts = [n for key, n in marked.items() if _COUNT.search(key) and type(n) is int and 0 < n <= MOST_LAYERS]
    if counts or not (key := next((key for key in marked if "loop" in key), None)):
        return Loops([max(counts, default=1)] * layers)
    assumption = f"{key[:40]} in the config is not understood. If layers run more than once, the cache is larger."
    return Loops([1] * layers, assumption=assumption)
