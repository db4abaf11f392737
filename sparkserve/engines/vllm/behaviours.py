"""What changed in vLLM's defaults, memory and loading, and when. Each was looked for in every minor from 0.20 on."""

from sparkserve.core.plan import Facts
from sparkserve.core.settings import Settings
from sparkserve.engines.behaviours import Behaviour

_CONFIG = "config/vllm.py"
_RUNNER = "v1/worker/gpu/model_runner.py"
_STATE_LAYERS = "model_executor/layers/mamba"
_FORMATS = ("config/quantization.py",)
_QUANTIZERS = "model_executor/layers/quantization"

V2_FOR_DENSE = Behaviour(
    "dense models run on the V2 model runner",
    "0.25",
    (_CONFIG, _RUNNER),
    has=r"or not model_config\.is_moe|return _profile_cudagraph_memory",
)
DFLASH_KEEPS_WINDOWS = Behaviour(
    "a DFlash draft's sliding layers keep only their window",
    "0.25",
    ("model_executor/models/qwen3_dflash.py",),
    has="per_layer_sliding_window",
)
TWO_BATCHES_IN_FLIGHT = Behaviour(
    "a sliding window keeps room for two batches", "0.26", (_CONFIG,), has="def max_in_flight_tokens"
)
BLOCK_MAY_EXCEED_BATCH = Behaviour(
    "a state block may be longer than a batch", "0.27", (_CONFIG,), lacks="In Mamba cache align mode, block_size"
)
DRAFT_SHARES_BATCH = Behaviour(
    "a draft reserves no tokens of a batch for each sequence", "0.28", (_CONFIG,), lacks=r"slots_for_drafting\s+\* self"
)
HYBRID_PREFIX_CACHING = Behaviour(
    "hybrid models cache prefixes by default",
    "0.28",
    ("config/model.py", "engine/arg_utils.py"),
    has="hybrid models support prefix caching",
    lacks=r"not model_config\.is_hybrid",
)
MAMBA2_KEEPS_LAST_STATE = Behaviour(
    "Mamba2 caches its last state, and not one for each block",
    "0.28",
    ("model_executor/models/config.py",),
    lacks=r'"all" if model_config\.supports_mamba_prefix',
)
LARGEST_BATCH = Behaviour(
    "a GPU of 160 GiB takes batches of 16,384 tokens", "0.28", ("engine/arg_utils.py",), has=r"160 \* GiB"
)
V2_FOR_ALL = Behaviour(
    "all models run on the V2 model runner",
    "0.29",
    (_CONFIG,),
    has=r"def use_v2_model_runner|def _get_model_runner_unsupported",
    lacks="def _is_default_v2",
)
V2_BUDGETS_GRAPHS = Behaviour(
    "the V2 model runner takes its graphs out of the budget", "0.29", (_RUNNER,), has="return _profile_cudagraph_memory"
)
V2_LOOKS_UP = Behaviour(
    "the V2 model runner has n-gram drafts", "0.32", ("v1/worker/gpu/spec_decode/ngram/*.py",), has="class NgramGPUSpec"
)
MAMBA2_CHECKPOINTS = Behaviour(
    "Mamba2 takes a block for a checkpoint", "0.32", (f"{_STATE_LAYERS}/mamba_mixer2.py",), has="checkpoint_alignment"
)
DELTA_NET_CHECKPOINTS = Behaviour(
    "Gated DeltaNet on FlashInfer takes a block for a checkpoint",
    "0.33",
    (f"{_STATE_LAYERS}/gdn/qwen*.py",),
    has="checkpoint_alignment",
)
EXTENSIBLE_CACHE = Behaviour(
    "the KV cache is sized after warm-up", "0.34", ("config/cache.py",), has="enable_extensible_kv_cache"
)
LONG_BLOCKS = Behaviour("a block holds 64 tokens", "0.34", ("config/cache.py",), has=r"DEFAULT_BLOCK_SIZE\b.* = 64\n")
TRITON_CHECKPOINTS = Behaviour(
    "Gated DeltaNet on Triton takes a block for a checkpoint",
    "0.35",
    (f"{_STATE_LAYERS}/gdn/qwen*.py",),
    has="checkpoint_alignment = FLA_CHUNK_SIZE",
)
DRAFT_WINDOWS_PADDED = Behaviour(
    "a draft's sliding layers play no part in the size of a group",
    "0.35",
    ("v1/core/kv_cache_*.py",),
    has="_is_windowed_draft_bucket",
)

WAKE_KEEPS_KV_SCALES = Behaviour(
    "a wake leaves the KV cache's scales alone",
    "0.29",
    ("v1/worker/gpu_model_runner.py",),
    lacks=r"k_scale_val, v_scale_val = 1\.0",
)
SLEEP_KEEPS_DRAFT = Behaviour(
    "sleep at level 2 can preserve a draft", "0.32", ("v1/worker/gpu_worker.py",), has=r'f"draft\.\{name\}"'
)
SLEEP_KEEPS_OFFLOADED_KV = Behaviour(
    "a sleep can keep offloaded KV", "0.34", ("entrypoints/serve/dev/sleep/api_router.py",), has="reset_connector"
)
OFFLOAD_NAMED_BY_ENGINE = Behaviour(
    "offloaded KV's shared memory is named by the engine's id",
    "0.32",
    ("v1/kv_offload/cpu/shared_offload_region.py",),
    has=r"vllm_offload_\{engine_id\}\.mmap",
)
LOST_BLOCK_IS_A_MISS = Behaviour(
    "a block that is gone from disk is computed again", "0.32", ("v1/kv_offload/tiering/fs/*.py",), has="mark_miss"
)

FP8_BY_CHANNEL = Behaviour("it quantizes to FP8 by channel", "0.24", _FORMATS, has='"fp8_per_channel"')
ONLINE_NVFP4_EXPERTS = Behaviour("it quantizes experts to NVFP4", "0.26", _FORMATS, has='"nvfp4_per_token": Quantiz')
ONLINE_MXFP4 = Behaviour("it quantizes to MXFP4", "0.28", _FORMATS, has='"mxfp4": QuantizationConfigArgs')
QUANTIZES_BY_NAME = Behaviour("it quantizes named layers of any checkpoint", "0.30", _FORMATS, has="    targets: ")
FP8_RENAMED = Behaviour(
    "quantizing to FP8 is called fp8_per_tensor", "0.31", (f"{_QUANTIZERS}/fp8.py",), has="no longer supports online"
)
TOUCHES_PAGES = Behaviour(
    "mapped weights load quickly on unified memory", "0.34", ("model_executor/utils.py",), has="_is_integrated_gpu"
)
ONLINE_NVFP4 = Behaviour("it quantizes linear layers to NVFP4", "0.35", _FORMATS, has='"nvfp4_weight_only"')
QUANTIZES_HEAD = Behaviour(
    "it quantizes the output head", "0.35", (f"{_QUANTIZERS}/online/fp8.py",), has="supports_lm_head = True"
)

ALL = tuple(each for each in [*globals().values()] if isinstance(each, Behaviour))
DEFAULT_FILES = ("config/cache.py",)
DEFAULTS = {
    "memory_fraction": r"(?i)gpu_memory_utilization: .*?[ =](0\.\d+)",
}


def keeps_draft_windows(facts: Facts, settings: Settings) -> bool:
    """Return True if the draft's sliding layers keep only their window. Laguna's draft turns that off."""
    draft = facts.draft
    if not (draft and settings.draft_model and settings.speculation == "dflash"):
        return False
    return "Laguna" not in draft.architecture and DFLASH_KEEPS_WINDOWS.holds(facts.release)


def keeps_checkpoint(facts: Facts, settings: Settings) -> bool:
    """Return True if each request holds one more recurrent state, taken in mid-prefill for the prefix cache."""
    state, release = facts.checkpoint.shape.state, facts.release
    if not state or not settings.prefix_caching:
        return False
    if state.kind == "mamba2":
        return MAMBA2_CHECKPOINTS.holds(release)
    on_flashinfer = facts.machine.sm in (90, 100, 103, 120, 121) and settings.gdn_backend in (None, "flashinfer")
    return bool(facts.machine.gpus) and (DELTA_NET_CHECKPOINTS if on_flashinfer else TRITON_CHECKPOINTS).holds(release)
