"""What vLLM calls things."""

from dataclasses import replace

from sparkserve.core.traits import (
    Abilities,
    ImageNames,
    KeyChecks,
    MetricNames,
    RehearsalLimits,
    TaskNames,
    Traits,
    VariableNames,
)
from sparkserve.engines.dialect import USUAL_FLAGS
from sparkserve.engines.vllm import log
from sparkserve.engines.vllm.quantizing import QUANTIZER
from sparkserve.engines.vllm.sleep import find_sleep_method

TRAITS = Traits(
    family="vllm",
    abilities=Abilities(merges_rope=False),
    flags=replace(
        USUAL_FLAGS,
        plugins={"--tool-call-parser": "--tool-parser-plugin", "--reasoning-parser": "--reasoning-parser-plugin"},
        loose_suffix="-backend",
        drain="--shutdown-timeout",
        executor="--distributed-executor-backend",
        socket="--uds",
        cache_report="--enable-prompt-tokens-details",
        other_ports=("--grpc-port",),
    ),
    variables=VariableNames(
        prefix="VLLM_",
        all_declared=True,
        longer_context="VLLM_ALLOW_LONG_MAX_MODEL_LEN",
        node_address="VLLM_HOST_IP",
        cache_folders={"VLLM_CACHE_ROOT": "vllm"},
    ),
    log=log.MARKS,
    metrics=MetricNames(
        drafts="vllm:spec_decode_num_drafts_total",
        accepted_tokens="vllm:spec_decode_num_accepted_tokens_total",
        prefix_hits="vllm:prefix_cache_hits_total",
        pool="vllm:cache_config_info",
        pool_labels=(("kv_cache_size_tokens",), ("num_gpu_blocks", "block_size")),
    ),
    images=ImageNames(gpu="vllm/vllm-openai", cpu="vllm/vllm-openai-cpu", entrypoint=("vllm", "serve")),
    default_host="0.0.0.0",
    # Its own check guards only a few prefixes (GUARDED_PREFIX), and its compile cache has cache_key_factors.json.
    keys=KeyChecks(
        "--middleware",
        ("--grpc", "--grpc-port", "VLLM_USE_RUST_FRONTEND"),
        recorded_before=(0, 32),
        pages_flag="--allowed-origins",
        open_to_pages_before=(0, 32),
    ),
    response_store="VLLM_ENABLE_RESPONSES_API_STORE",
    worker_prefix="VLLM::",
    find_sleep_method=find_sleep_method,
    quantizer=QUANTIZER,
    rehearsal=RehearsalLimits(
        storing_flags=("--kv-transfer-config", "--kv-offloading-backend", "--kv-events-config", "--ec-transfer-config"),
        switched_off=("VLLM_ENABLE_STARTUP_PLAN",),
        # Their maybe_update_config would build other layers, and those would be cached under the real start's key.
        methods_in_headers=("awq", "gptq", "quark", "auto-round", "inc"),
        telling_files=("consolidated*",),
    ),
    tasks=TaskNames(audio_packages=("av", "scipy", "soundfile", "soxr"), audio_readers=("av", "soundfile")),
)
