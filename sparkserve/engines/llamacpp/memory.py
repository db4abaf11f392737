"""llama.cpp's memory arithmetic: what each GPU and the host hold. tests/full holds it against llama-fit-params."""

import bisect
import itertools
from dataclasses import replace

from msgspec import Struct

from sparkserve.core.checkpoint import Attention, Checkpoint
from sparkserve.core.plan import Facts, Memory
from sparkserve.core.settings import Settings
from sparkserve.core.units import GIB, MIB, ceil_div, round_up
from sparkserve.engines.llamacpp import buffers, values
from sparkserve.engines.llamacpp.layers import Layout, arrange_layers

CELL_STEP = 256  # every cache is padded to it
USUAL_SLOTS = 4
_USUAL_BATCH = 512
_BLOCK_BYTES = {"f32": 128, "q8_0": 34, "q5_1": 24, "q5_0": 22, "q4_1": 20, "q4_0": 18, "iq4_nl": 18}  # for 32 numbers
_PROCESS_BYTES = 256 * MIB  # the program and its tokenizer
_CUDA_HOST_BYTES = 768 * MIB  # CUDA's libraries
_CUDA_SCRATCH_BYTES = 256 * MIB  # cuBLAS, and the pool of the kernels' temporaries
_PROJECTOR_BYTES = GIB  # for one whose file was not read


class Holding(Struct):
    """What one device holds, in bytes."""

    weights: int = 0
    token: int = 0  # for each token of the pool
    state: int = 0  # the slots' windows and recurrent state
    overhead: int = 0

    def measure(self, tokens: int) -> int:
        return self.weights + self.token * tokens + self.state + self.overhead


class Holdings(Struct):
    host: Holding
    gpus: list[Holding]
    offloaded: int = 0  # weights that the CPU runs
    offloaded_read: int = 0  # of those, for one token
    largest_offloaded: int = 0  # tensor


def fill_defaults(facts: Facts, settings: Settings) -> Settings:
    """Fill in llama.cpp's defaults, as they are before it fits anything to the memory."""
    own, gpus = find_own_context(facts.checkpoint, settings), len(facts.machine.gpus)
    settings = settings.over(
        shared_kv=settings.sequences is None,
        sequences=USUAL_SLOTS,
        batched_tokens=_USUAL_BATCH,
        pipeline_parallel=gpus if gpus > 1 else None,
        prefix_caching=True,
    )
    parts = 1 if settings.shared_kv else settings.sequences or 1
    wanted = (settings.context or own) * parts if settings.kv_cache_tokens is None and settings.context else None
    each = round_up(max(round_up(wanted or settings.kv_cache_tokens or own, CELL_STEP) // parts, 1), CELL_STEP)
    return replace(settings, kv_cache_tokens=each * parts, context=min(settings.context or own, each))


def find_own_context(checkpoint: Checkpoint, settings: Settings) -> int:
    """Return the context at which llama-server caps a slot: the header's, unless --override-kv gives another."""
    typed = (settings.config_overrides or {}).get(f"{checkpoint.architecture}.context_length")
    return typed if isinstance(typed, int) and typed > 0 else checkpoint.shape.context


def estimate_memory(facts: Facts, settings: Settings, extra_bytes: int) -> Memory:
    """Estimate the fullest GPU's memory and the host's, or their sum where they are one memory."""
    machine, tokens = facts.machine, settings.kv_cache_tokens or 0
    held = measure_holdings(facts, settings)
    host, main = held.host, max(held.gpus, key=lambda gpu: gpu.measure(tokens), default=Holding())
    checkpoints, cache = measure_host_caches(facts, settings)
    host.overhead += checkpoints + cache
    is_shared = machine.shares_host_memory
    if is_shared:
        sums = main.weights + host.weights, main.token + host.token, main.state + host.state
        main = Holding(*sums, main.overhead + host.overhead)
    pool, request, state = main.token * tokens, main.token * (settings.context or 0), main.state
    if not main.token:  # a window or a state is all that a request has
        pool, request, state = state, state // (settings.sequences or 1), 0
    return Memory(
        machine.total_bytes,
        machine.free_bytes,
        main.weights,
        main.overhead + extra_bytes,
        pool,
        request,
        error_bytes=0,
        state_bytes=state,
        sequences_at_once=settings.sequences or 1,
        optional_bytes=cache if is_shared else 0,
        host_bytes=0 if is_shared else host.measure(tokens),
        offloaded_bytes=0 if is_shared else held.offloaded,
        offloaded_read_bytes=0 if is_shared else held.offloaded_read,
    )


def measure_holdings(facts: Facts, settings: Settings) -> Holdings:
    """Return what the host and each GPU hold, without the host's caches."""
    checkpoint, machine = facts.checkpoint, facts.machine
    layout = arrange_layers(facts, checkpoint, settings)
    shares = (values.list_shares(settings.layer_split) or [1.0] * settings.pp) if machine.gpus else []
    held = Holdings(Holding(overhead=_PROCESS_BYTES), [Holding() for _ in shares])
    _add_model(held, checkpoint, layout, settings, shares)
    work = buffers.measure_compute(checkpoint, settings)
    if settings.speculation == "mtp" and not settings.draft_model:  # it has a context of its own
        widest = max((_measure_cell(each, Settings()) for each in checkpoint.shape.attention), default=0)
        (held.gpus or [held.host])[-1].token += widest * max(checkpoint.shape.mtp_layers, 1)
        work *= 2
    if settings.draft_model and (draft := facts.draft):
        whole = Settings(**{name: getattr(settings, name) for name in buffers.SHAPING})
        _add_model(held, draft, arrange_layers(facts, draft, whole), whole, shares)
        work += buffers.measure_compute(draft, whole)
    if not settings.text_only and (tower := layout.projector or _PROJECTOR_BYTES * bool(settings.projector)):
        (held.gpus or [held.host])[0].weights += tower
        (held.gpus or [held.host])[0].overhead += max(tower, GIB // 2)  # for the largest image
    for gpu in held.gpus:  # to read a prompt, a GPU borrows the host's tensors one at a time
        gpu.overhead += work + held.largest_offloaded + machine.cuda_context_bytes + _CUDA_SCRATCH_BYTES
        gpu.overhead += buffers.measure_inputs(checkpoint, settings) * 3 * (len(shares) > 1)  # the pipeline's copies
    held.host.overhead += buffers.measure_outputs(checkpoint, settings)
    if held.gpus:
        held.host.overhead += _CUDA_HOST_BYTES + buffers.measure_inputs(checkpoint, settings) * min(len(shares), 2) ** 2
    else:
        held.host.overhead += 2 * work  # llama-fit-params counts it for the CPU and again for BLAS
    return held


def measure_host_caches(facts: Facts, settings: Settings) -> tuple[int, int]:
    """Return the most that the checkpoints and the prompt cache take. Either counts only if its limit is set."""
    shape, context = facts.checkpoint.shape, settings.context or 0
    checkpoint = measure_checkpoint(facts.checkpoint, settings)
    checkpoints = checkpoint * (settings.checkpoints or 0)
    if not settings.prompt_cache_mib or settings.prompt_cache_mib == values.NO_LIMIT_MIB:
        return checkpoints * (settings.sequences or 1), 0
    # The cache takes in a whole conversation before it drops older ones, and keeps it even if it is over the limit.
    token = sum(each.layers * _measure_cell(each, settings) for each in shape.attention if not each.window)
    conversation = token * context + checkpoint + checkpoints
    return checkpoints * (settings.sequences or 1), settings.prompt_cache_mib * MIB + conversation


def measure_checkpoint(checkpoint: Checkpoint, settings: Settings) -> int:
    """Return the bytes of one copy of a slot's windows and recurrent state."""
    shape = checkpoint.shape
    windows = [each for each in shape.attention if each.window and settings.window_cache is not False]
    cells = (min((each.window or 0) + (settings.batched_tokens or 0), settings.context or 0) for each in windows)
    total = sum(each.layers * _measure_cell(each, settings) * count for each, count in zip(windows, cells, strict=True))
    state = shape.state.layers * shape.state.slot_bytes("float32", 1) if shape.state else 0
    return 0 if checkpoint.is_encoder else total + state


def list_layer_bytes(facts: Facts, settings: Settings) -> list[int]:
    """List what each layer would take of a GPU, the output last."""
    checkpoint = facts.checkpoint
    layout = arrange_layers(facts, checkpoint, settings)
    devices = [Holding() for _ in layout.layers]
    _add_layers(Holdings(Holding(), devices), checkpoint, layout, settings, devices)
    return [device.measure(settings.kv_cache_tokens or 0) for device in devices]


def _add_model(held: Holdings, checkpoint: Checkpoint, layout: Layout, settings: Settings, shares: list[float]) -> None:
    total = len(layout.layers)
    count = min(total if settings.gpu_layers is None else settings.gpu_layers, total) if shares else 0
    ends = [end / sum(shares) for end in itertools.accumulate(shares)][:-1]
    devices = [held.host] * (total - count) + [held.gpus[bisect.bisect(ends, n / count)] for n in range(count)]
    _add_layers(held, checkpoint, layout, settings, devices)


def _add_layers(
    held: Holdings, checkpoint: Checkpoint, layout: Layout, settings: Settings, devices: list[Holding]
) -> None:
    """Add each layer's weights and caches to its device, and its experts to the host where the settings say so."""
    shape, host = checkpoint.shape, held.host
    dense, experts, largest = layout.pinned.dense, layout.pinned.experts, layout.pinned.largest
    for number, (layer, device) in enumerate(zip(layout.layers, devices, strict=True)):
        moved = layer.experts if device is host or number < (settings.cpu_expert_layers or 0) else 0
        experts += moved
        if device is host:
            dense += layer.dense
        else:
            device.weights += layer.dense + layer.experts - moved
        largest = max(largest, layer.largest) if moved or device is host else largest
    host.weights += layout.inputs + dense + experts
    devices[-1].weights += layout.tied * (devices[-1] is not host)
    held.offloaded += dense + experts
    held.offloaded_read += dense + experts * shape.active_experts // (shape.experts or 1)
    held.largest_offloaded = max(held.largest_offloaded, largest)
    if not checkpoint.is_encoder:
        _add_caches(checkpoint, settings, [host] * len(devices) if settings.kv_on_gpu is False else devices)


def _add_caches(checkpoint: Checkpoint, settings: Settings, devices: list[Holding]) -> None:
    shape, slots = checkpoint.shape, settings.sequences or 1
    for kind in shape.attention:
        cell = _measure_cell(kind, settings)
        window = _count_window_cells(kind.window, settings) if kind.window and settings.window_cache is not False else 0
        for number in kind.numbers:
            devices[number].state += cell * window
            devices[number].token += 0 if window else cell
    copies = 1 + (settings.draft_tokens or 0) * (settings.speculation == "mtp")  # to take back a wrong guess
    if shape.state:
        for number in shape.state.numbers:
            devices[number].state += shape.state.slot_bytes("float32", 1) * slots * copies


def _count_window_cells(window: int, settings: Settings) -> int:
    slots, tokens = settings.sequences or 1, settings.kv_cache_tokens or 0
    parts, sharing = (1, slots) if settings.shared_kv else (slots, 1)
    return parts * round_up(min(tokens // parts, window * sharing + (settings.batched_tokens or 0)), CELL_STEP)


def _measure_cell(kind: Attention, settings: Settings) -> int:
    """Return the bytes that one layer keeps for one token."""
    keys = kind.key_width or kind.head_width // 2
    key_block = _BLOCK_BYTES.get(settings.kv_cache_dtype or "", 64)
    value_block = _BLOCK_BYTES.get(settings.value_cache_dtype or "", 64)
    return ceil_div(kind.kv_heads * (keys * key_block + (kind.head_width - keys) * value_block), 32) + kind.index_bytes
