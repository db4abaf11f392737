"""What SGLang calls things."""

from dataclasses import replace

from sparkserve.core.traits import (
    Abilities,
    AdapterSlots,
    ImageNames,
    KeyChecks,
    MetricNames,
    RehearsalLimits,
    TaskNames,
    Traits,
    VariableNames,
)
from sparkserve.engines.dialect import USUAL_FLAGS
from sparkserve.engines.sglang import log
from sparkserve.engines.sglang.quantizing import QUANTIZER
from sparkserve.engines.sglang.sleep import find_sleep_method

TRAITS = Traits(
    family="sglang",
    abilities=Abilities(pools_encoders=True),
    flags=replace(
        USUAL_FLAGS, cache_report="--enable-cache-report", draft_revision="--speculative-draft-model-revision"
    ),
    # It reads many variables where it needs them, so its table cannot list them all.
    variables=VariableNames(
        prefix="SGLANG_",
        longer_context="SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN",
        node_address="SGLANG_HOST_IP",
        longer_draft="SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN",
    ),
    log=log.MARKS,
    metrics=MetricNames(acceptance="sglang:spec_accept_length", pool="sglang:max_total_num_tokens"),
    images=ImageNames(gpu="lmsysorg/sglang"),
    default_port="30000",
    open_routes="/health, /metrics and the readiness routes",  # from its authentication middleware
    keys=KeyChecks(
        bypasses=("--grpc-mode", "--smg-grpc-mode"),
        realtime_open_before=(1, 0),
        admin_flag="--admin-api-key",
        admin_variable="SGLANG_ADMIN_API_KEY",
        has_open_cors=True,
    ),
    response_store="--enable-response-store",
    worker_prefix="sglang::",
    find_sleep_method=find_sleep_method,
    quantizer=QUANTIZER,
    rehearsal=RehearsalLimits(
        storing_flags=(
            *("--hicache-storage-backend", "--enable-lmcache", "--enable-flexkv", "--kv-events-config"),
            *("--weight-cache-mode", "--disaggregation-mode"),
        ),
        telling_files=("consolidated*",),
    ),
    tasks=TaskNames(classify_route="/v1/classify", token_route="/v1/classify"),  # its /classify takes another body
    adapters=AdapterSlots(default_slots=8, base_takes_slot=True, request_name="{model}:{adapter}"),
)
