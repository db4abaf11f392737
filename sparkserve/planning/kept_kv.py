"""Decides whether a plan keeps the KV of conversations in RAM and on disk, and says whether the disk is worth it."""

from collections.abc import Iterator

from sparkserve.core.finding import Finding, Level
from sparkserve.core.plan import POLICY, Decision, Plan, Request
from sparkserve.core.units import GIB, size
from sparkserve.planning.budget import TYPICAL_CONTEXT

_STEP_BYTES = GIB // 4
_PREFILL_EFFICIENCY = 0.64  # of the GPU's peak: Qwen3-32B read 32,000 tokens in 4.83 s on an H200
_FILE_LOADERS = (None, "auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "mistral")


def find_obstacle(plan: Plan) -> str | None:
    """Return why a plan can keep no KV, or None if it can. In doubt it cannot, since a stale block answers wrongly."""
    facts, settings = plan.facts, plan.effective
    if not facts.engine.kv_connector:
        return f"sparkserve cannot keep it for {facts.engine.title}."
    is_watched = len(settings.adapters or ()) == len(facts.adapters) and bool(plan.draft) == bool(settings.draft_model)
    obstacles = {
        "The model runs on several machines.": (settings.nodes or 1) > 1,
        "Only an engine on a GPU can keep it.": not facts.machine.gpus,
        "The model holds no conversations.": facts.checkpoint.task != "generate" or facts.checkpoint.shape.is_diffusion,
        "sparkserve cannot look after what a container writes.": facts.image,
        "Prefix caching is off.": not settings.prefix_caching,
        "The model is split by layers or copied.": settings.gpus > settings.tp,
        f"The {settings.load_format} loader may give other weights.": settings.load_format not in _FILE_LOADERS,
        "sparkserve cannot see the files of an adapter or the draft.": not is_watched,
    }
    return next((why for why, holds in obstacles.items() if holds), facts.engine.kv_connector.find_obstacle(plan))


def size_ram(plan: Plan, room_bytes: int) -> int:
    """Return the RAM for two full-length conversations, or as much of it as the room and the host's size allow."""
    machine = plan.facts.machine
    wanted = max(2 * plan.memory.request_bytes * plan.settings.gpus, GIB)
    most = machine.host_total_bytes // (16 if machine.unified else 8)
    return max(min(wanted, most, room_bytes), 0) // _STEP_BYTES * _STEP_BYTES


def decide_settings(request: Request, probe: Plan) -> list[Decision]:
    """Return where KV is kept: on disk if that was asked for, or else in the RAM that the model's share has for it."""
    on_disk, granted = request.keep_kv, request.share.kv_ram_bytes if request.share else 0
    if not (granted or isinstance(on_disk, int)) or find_obstacle(probe):
        return []
    if not isinstance(on_disk, int):
        why = 'Conversations wait in the host\'s RAM while it sleeps. keep_kv = "off" saves that RAM.'
        return [Decision("kv_ram_bytes", size_ram(probe, granted), why, POLICY)]
    ram = max(size_ram(probe, probe.facts.machine.host_free_bytes // 4), _STEP_BYTES)
    why = "You asked for it. Only sparkserve's own starts keep it; the bare command does not."
    return [
        Decision("kv_ram_bytes", ram, "Shared memory, through which the disk is read.", POLICY),
        Decision("kv_disk_bytes", on_disk, why, "you"),
    ]


def list_findings(request: Request, plan: Plan) -> Iterator[Finding]:
    """Say why KV that was asked for is not kept, or else how much comes back and how soon."""
    if not isinstance(request.keep_kv, int):
        return
    settings = plan.settings
    if not settings.kv_disk_bytes or not settings.kv_ram_bytes:
        level: Level = "error" if (settings.nodes or 1) > 1 else "warning"
        yield Finding(level, "kv-not-kept", f"KV cannot be kept. {find_obstacle(plan)}", "Leave out keep_kv.")
        return
    context, request_bytes = plan.effective.context or 1, max(plan.memory.request_bytes * settings.gpus, 1)
    held = min(settings.kv_disk_bytes, settings.kv_ram_bytes)
    if held < request_bytes:
        message = f"Only about {context * held // request_bytes:,} tokens of a conversation can come back from disk."
        fix = f"Raise keep_kv to {size(request_bytes)} or more." if held < settings.kv_ram_bytes else ""
        yield Finding("note", "kv-kept-in-part", message, fix)
    tokens = min(context, TYPICAL_CONTEXT)
    yield _compare_disk_with_prefill(request, plan, tokens, request_bytes * tokens // context)


def _compare_disk_with_prefill(request: Request, plan: Plan, tokens: int, kv_bytes: int) -> Finding:
    reading = request.disk_bytes_s and kv_bytes / request.disk_bytes_s
    peak = request.gpu_tflops and request.gpu_tflops * 1e12 * plan.settings.gpus
    computing = peak and _count_prefill_operations(plan, tokens) / (peak * _PREFILL_EFFICIENCY)
    message = f"{tokens:,} tokens are {size(kv_bytes)} of KV"
    if reading and computing:
        message += f": this disk reads them in about {reading:.1f} s, and this GPU computes them in {computing:.1f} s."
        if reading < computing:
            return Finding("note", "kv-disk-gains", f"The disk is faster than prefill. {message}")
        fix = "Leave out keep_kv, or put XDG_CACHE_HOME on a faster disk."
        return Finding("warning", "kv-disk-slower", f"The disk is slower than prefill. {message}", fix)
    if computing:
        message += f". To beat this GPU's prefill, a disk must read {kv_bytes / computing / 1e9:.1f} GB/s."
    else:
        message += f", which this disk reads in about {reading:.1f} s" if reading else ""
        message += ". This GPU's prefill rate is not known."
    return Finding("note", "kv-disk-unknown", message)


def _count_prefill_operations(plan: Plan, tokens: int) -> int:
    """Count the arithmetic of reading a prompt: two operations a weight and token, and causal attention."""
    shape = plan.facts.checkpoint.shape
    weights = shape.visits * shape.hidden * (4 * shape.hidden + 3 * shape.mlp_width)
    reach = sum(each.layers * each.head_width * min(tokens, 2 * (each.window or tokens)) for each in shape.attention)
    return tokens * (2 * weights + shape.heads * reach)
