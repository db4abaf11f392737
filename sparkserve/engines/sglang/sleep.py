"""SGLang's memory saver, from srt/entrypoints/http_server.py and the scheduler's weight updater."""

from sparkserve.core.plan import Plan
from sparkserve.core.sleep import SleepCall, SleepMethod, has_adapters, has_draft_weights
from sparkserve.engines.sglang.behaviours import RELOAD_RENAMES

_ENABLE = "--enable-memory-saver"
_BACK_UP = "--enable-weights-cpu-backup"
_RELEASE = SleepCall("/release_memory_occupation", {})
_RESUME = SleepCall("/resume_memory_occupation", {})


def find_sleep_method(plan: Plan, level: int) -> SleepMethod | None:
    if not {_ENABLE, _BACK_UP} <= plan.facts.release.table.flags.keys():
        return None
    if level == 1:
        return SleepMethod((_ENABLE, _BACK_UP), (_RELEASE,), (_RESUME,), 0.4, 0.15)
    if not _reloads_whole(plan):
        return None
    reload = SleepCall("/update_weights_from_disk", {"model_path": str(plan.facts.checkpoint.snapshot.folder)})
    return SleepMethod((_ENABLE,), (_RELEASE,), (_RESUME, reload), 0.01, 0.17)


def _reloads_whole(plan: Plan) -> bool:
    """Return True if a reload from disk brings back the same model under the same name.

    It reads one path, so no draft or adapter. It also loads into the tensors as they are, and quantized ones were
    transposed or repacked at the start.
    """
    is_quantized = plan.effective.quantization or plan.facts.checkpoint.quantization.method
    is_renamed = RELOAD_RENAMES.holds(plan.facts.release)
    return not (is_renamed or is_quantized or has_draft_weights(plan.settings) or has_adapters(plan.settings))
