"""vLLM's sleep mode, from entrypoints/serve/dev/sleep and v1/worker/gpu_worker.py."""

from sparkserve.core.plan import Plan
from sparkserve.core.sleep import SleepCall, SleepMethod, has_adapters, has_draft_weights
from sparkserve.engines.vllm import behaviours

_ENABLE = "--enable-sleep-mode"
_PRESERVE = "--sleep-preserve-parameter-names"
_OPEN_ROUTES = {"VLLM_SERVER_DEV_MODE": "1"}
# Without the reload the engine wakes with empty weights, and answers gibberish with no error.
_RELOAD = (
    SleepCall("/wake_up?tags=weights"),
    SleepCall("/collective_rpc", {"method": "reload_weights"}),
    SleepCall("/wake_up?tags=kv_cache"),
    SleepCall("/reset_prefix_cache"),
)


def find_sleep_method(plan: Plan, level: int) -> SleepMethod | None:
    if _ENABLE not in plan.facts.release.table.flags or plan.settings.offload_gib or _wake_resets_kv_scales(plan):
        return None
    keeping = "&reset_connector=false" if plan.settings.kv_ram_bytes else ""
    sleep = (SleepCall(f"/sleep?level={level}{keeping}"),)
    if level == 1:
        return SleepMethod((_ENABLE,), sleep, (SleepCall("/wake_up"),), 0.025, 0.04, _OPEN_ROUTES)
    if _reload_loses_weights(plan):
        return None
    preserve = (_PRESERVE, "draft.*") if has_draft_weights(plan.settings) else ()
    return SleepMethod((_ENABLE, *preserve), sleep, _RELOAD, 0.005, 0.26, _OPEN_ROUTES)


def _wake_resets_kv_scales(plan: Plan) -> bool:
    """Return True if a wake would set calibrated scales to 1.0, which changes answers with no error.

    Only the V1 model runner does so, but vLLM falls back to that one for more reasons than a plan can see.
    """
    checkpoint = plan.facts.checkpoint
    is_quantized = any(kind in (plan.effective.kv_cache_dtype or "") for kind in ("fp8", "fp4"))
    is_calibrated = (
        bool(checkpoint.quantization.kv)
        or any(each.name.endswith((".k_scale", ".kv_scale")) for each in checkpoint.tensors)
        or plan.given.value("--calculate-kv-scales") is not None
    )
    return is_quantized and is_calibrated and not behaviours.WAKE_KEEPS_KV_SCALES.holds(plan.facts.release)


def _reload_loses_weights(plan: Plan) -> bool:
    """Return True if some weights would not come back, since the reload reads only the model's own files.

    A draft can be preserved. Adapters cannot, and an embedder's Dense layers are read only when it is built.
    """
    loses_draft = has_draft_weights(plan.settings) and not behaviours.SLEEP_KEEPS_DRAFT.holds(plan.facts.release)
    has_dense_layers = any(name.endswith(".Dense") for name in plan.facts.checkpoint.modules)
    return loses_draft or has_adapters(plan.settings) or has_dense_layers
