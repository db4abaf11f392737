"""What changed in SGLang's defaults and memory, and when. Each was looked for in every release from 0.5.9 on."""

from sparkserve.engines.behaviours import Behaviour

_ARGUMENTS = ("srt/server_args.py", "srt/arg_groups/*.py")
_POOLS = ("srt/model_executor/model_runner_kv_cache_mixin.py", "srt/mem_cache/kv_cache_configurator.py")

PREFILL_GRAPHS = Behaviour(
    "the default fraction leaves room for prefill graphs", "0.5.10", _ARGUMENTS, has=r"reserved_mem \+= 1\.5 \* 1024"
)
DRAFT_STATE_BY_SLOTS = Behaviour(
    "a draft's states are kept only for the requests that have slots", "0.5.13", _POOLS, has="capped_reqs = "
)
NO_ROOM_FOR_DRAFT = Behaviour(
    "the default fraction is the same with a draft", "0.5.14", _ARGUMENTS, lacks=r"reserved_mem \+= 6 \* 1024"
)
EXTRA_STATE_BUFFER = Behaviour(
    "a request takes five state slots by default",
    "0.5.14",
    _ARGUMENTS,
    has=r'mamba_radix_cache_strategy("\])? = "extra_buffer"',
)
WINDOW_POOL_BY_REQUESTS = Behaviour(
    "with no prefix cache, the window pool is sized for the requests",
    "0.5.14",
    ("srt/model_executor/pool_configurator.py",),
    has=r"class SWA\w+CapPoolConfigurator",
)
LONGER_SMALL_CHUNKS = Behaviour(
    "a GPU of 20 to 35 GiB takes chunks of 4,096 tokens", "0.5.20", _ARGUMENTS, has=r"max_bs = (48|128)\n"
)
ALL_WINDOWS_SPLIT = Behaviour(
    "every mix of full and sliding layers gets two pools",
    "1.0",
    ("srt/configs/model_config.py",),
    has="def mixed_sliding_layer_types",
)
GRAPHS_FOLLOW_REQUESTS = Behaviour(
    "graphs are captured for as many requests as may run",
    "1.0",
    _ARGUMENTS,
    has="decode_max_bs_is_default and cfg.max_run",
)
MARLIN_FOR_MXFP4 = Behaviour(
    "gpt-oss runs on Marlin on sm_90",
    "1.0",
    ("srt/arg_groups/model_overrides/gpt_oss.py",),
    has='"moe_runner_backend"] = "marlin"',
)
RELOAD_RENAMES = Behaviour(
    "a reload renames the served model to its folder",
    "0",
    ("srt/managers/tokenizer_manager.py",),
    has=r"served_model_name = (obj\.)?model_path",
)

ALL = tuple(each for each in [*globals().values()] if isinstance(each, Behaviour))
DEFAULT_FILES = ("srt/server_args.py", "srt/arg_groups/fields/*.py")
# A field is `name: float = 0.8`, or an annotation of several lines that ends in its default or holds a fallback.
_FIELD = r"\n    {}: (?:float = |A\[(?:\n        .*)*?\n(?:    \] = | +fallback=))(\d\.\d+)"
DEFAULTS = {
    "state_ratio": _FIELD.format("mamba_full_memory_ratio"),
    "window_ratio": _FIELD.format("swa_full_tokens_ratio"),
}
