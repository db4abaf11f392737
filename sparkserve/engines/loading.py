"""Chooses how the weights are read, and counts the memory that loading takes beyond them."""

from sparkserve.core.plan import Decision, Facts
from sparkserve.core.settings import Settings
from sparkserve.core.units import GIB, size
from sparkserve.engines import footprint

# Models that share a machine are planned without these short-lived buffers, so they must be small.
_MOST_BUFFER_BYTES = 10 * GIB
_PLAIN_DTYPES = {"BF16", "F16", "F32", "F8_E4M3", "U8", "I8", "I32", "I64", "BOOL"}  # any safetensors reads these whole
_BUFFERING_FORMATS = ("fastsafetensors", "instanttensor", "runai_streamer")
_SOURCE = "https://github.com/vcruz305/vllm-exl3/pull/28"
DIRECT_FORMAT = "instanttensor"
_DIRECT_BYTES = int(4.4 * GIB)  # its buffers, as a rule counts them
_LEAST_DIRECT_BYTES = 8 * GIB  # of weights; fewer are not worth those buffers
_DIRECT_SOURCE = "https://github.com/MiaAI-Lab/GLM-5.3-Flash-EXL3-2x-DGX-Sparks/issues/204"


def choose_direct_loading(facts: Facts, settings: Settings) -> list[Decision]:
    """Decide to read the weights past the page cache, on unified memory, where that cache competes with the GPU.

    The loader measures the free memory, and fails before it takes too much.
    """
    checkpoint = facts.checkpoint
    weights = footprint.estimate_weights(facts, settings)
    is_plain = _has_plain_files(facts, settings) and "consolidated" not in " ".join(checkpoint.snapshot.files)
    if (
        not is_plain
        or not _measure_shards(facts, 1)
        or weights < _LEAST_DIRECT_BYTES
        or settings.gpus > 1
        or settings.offload_gib
    ):
        return []
    if _measure_shards(facts, 2) > _measure_room(facts, settings) - _DIRECT_BYTES:
        return []
    why = "On unified memory, direct reads have loaded weights four times sooner. The pool has room for their buffers."
    return [Decision("load_format", DIRECT_FORMAT, why, _DIRECT_SOURCE)]


def choose_eager_loading(facts: Facts, settings: Settings) -> list[Decision]:
    """Decide to read weight files whole, not mapped, on unified memory if the buffers fit.

    There a copy from a mapped file takes its page faults inside the driver, which is very slow.
    """
    buffers = _measure_shards(facts, 2)
    if not _has_plain_files(facts, settings) or buffers > min(_MOST_BUFFER_BYTES, _measure_room(facts, settings)):
        return []
    why = f"Mapped files load slowly on unified memory. Reading them whole takes {size(buffers)} for a while."
    return [Decision("load_strategy", "eager", why, _SOURCE)]


def estimate_peak(facts: Facts, settings: Settings, weights_bytes: int) -> int:
    """Return the peak bytes while the weights load.

    When they are quantized on the way, a layer is converted once all of it is there, and the next may be half read by
    then.
    """
    machine, checkpoint = facts.machine, facts.checkpoint
    converts = settings.quantization_options or (settings.quantization and not checkpoint.quantization.schemes)
    layer = (checkpoint.weights.dense + checkpoint.weights.experts) // checkpoint.shape.layers // settings.tp
    engine = footprint.UNIFIED_EXTRA if machine.unified else machine.cuda_context_bytes
    return weights_bytes + (2 * layer if converts else 0) + engine


def estimate_buffers(facts: Facts, settings: Settings, *, threaded: bool) -> int:
    """Return the bytes of the loader's file buffers, which count only on unified memory.

    A file is held twice while it is parsed, and each thread holds another. `threaded` is the engine's default.
    """
    is_buffered = settings.load_strategy == "eager" or (settings.load_format or "").startswith(_BUFFERING_FORMATS)
    if not is_buffered or not facts.machine.unified:
        return 0
    options = {key: str(value).lower() for key, value in (settings.load_options or {}).items()}
    if options.get("enable_multithread_load", str(threaded).lower()) != "true":
        return _measure_shards(facts, 2)
    threads = options.get("num_threads", "")
    return _measure_shards(facts, 2 + (int(threads) if threads.isdecimal() else 8))


def _has_plain_files(facts: Facts, settings: Settings) -> bool:
    """Return True if the memory is unified, nobody has chosen a loader, and any loader can read these files."""
    if not facts.machine.unified or settings.load_format or settings.load_strategy or settings.load_options:
        return False
    drafts = [facts.draft] if facts.draft and settings.draft_model else []
    dtypes = {group.dtype for each in (facts.checkpoint, *drafts) for group in each.tensors}
    # N-gram tables may have to stay mapped.
    return dtypes <= _PLAIN_DTYPES and not facts.checkpoint.weights.tables


def _measure_room(facts: Facts, settings: Settings) -> int:
    """Return the memory that is left for buffers while the weights load."""
    peak = estimate_peak(facts, settings, footprint.estimate_weights(facts, settings))
    return facts.machine.free_bytes - facts.machine.host_reserve_bytes - peak


def _measure_shards(facts: Facts, count: int) -> int:
    """Return the most bytes that this many shards take in memory at once."""
    sizes = [file.size for name, file in facts.checkpoint.snapshot.files.items() if name.endswith(".safetensors")]
    return min(count * max(sizes, default=0), 2 * sum(sizes))
