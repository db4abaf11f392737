"""Says whether an estimate fits the GPU and leaves the host enough."""

from collections.abc import Iterator

from sparkserve.core.finding import Finding, Level
from sparkserve.core.plan import Facts, Memory
from sparkserve.core.settings import Given, Settings
from sparkserve.core.units import size

NOT_TOGETHER = "not-together"  # the finding for models that fit only one at a time
# The findings that other amounts of memory, context or sequences would cure.
CODES = frozenset(
    {"kv-too-small", "kv-tight", "out-of-memory", "host-memory", "fraction-too-high", "state-too-small", "loading-peak"}
)


def check_fit(facts: Facts, given: Given, settings: Settings, memory: Memory, planned: bool) -> Iterator[Finding]:
    yield from _check_pool(facts, given, settings, memory, planned)
    yield from _check_remaining_memory(facts, memory)
    yield from _check_loading(facts, memory)
    yield from _check_host_part(facts, memory)


def _check_pool(facts: Facts, given: Given, settings: Settings, memory: Memory, planned: bool) -> Iterator[Finding]:
    machine, engine = facts.machine, facts.engine
    flag = engine.flag_for("context", facts.release.table) or "?"
    shrinks = not planned and given.value(flag) in ("auto", "-1")
    margin = memory.kv_bytes - (1 if shrinks else memory.request_bytes)
    if margin >= memory.error_bytes:
        return
    # A typed command on a discrete GPU gets the benefit of the doubt; a failed start harms nothing there.
    doubt = 0 if planned or machine.shares_host_memory else memory.error_bytes
    starts_short = not planned and not engine.needs_full_request and memory.kv_bytes > -doubt
    request = f"one request of {settings.context:,} tokens"
    if margin >= -doubt:
        message = (
            f"The KV pool, {size(max(memory.kv_bytes, 0))}, is within the estimate's error "
            f"({size(memory.error_bytes)}) of the {size(memory.request_bytes)} for {request}."
        )
        yield Finding("warning", "kv-tight", message, tight=True)
    elif starts_short:
        message = f"The KV pool holds only {memory.max_concurrency:.0%} of {request}."
        yield Finding("warning", "kv-too-small", message, tight=True)
    else:
        message = _describe_shortfall(facts, settings, memory, planned)
        yield Finding("error", "kv-too-small", message, subject=facts.checkpoint.snapshot.label)


def _describe_shortfall(facts: Facts, settings: Settings, memory: Memory, planned: bool) -> str:
    rest = memory.overhead_bytes + memory.state_bytes
    need, room = memory.weights_bytes + rest + memory.request_bytes, memory.weights_bytes + rest + memory.kv_bytes
    small = facts.engine.traits.small_kv
    with_dtype = f"With {small.title} KV it" if small.name in (settings.kv_cache_dtype or "") else "It"
    each = " on each GPU" if settings.gpus > 1 else ""
    return (
        f"{facts.checkpoint.snapshot.label} does not fit this {facts.machine.name} at {settings.context:,} tokens. "
        f"{with_dtype} needs {size(need)}{each} (weights {size(memory.weights_bytes)}, "
        f"KV {size(memory.request_bytes)}, engine {size(rest)}); "
        f"{size(max(room, 0))} is {'safe to use' if planned else 'what these flags give it'}."
    )


def _check_remaining_memory(facts: Facts, memory: Memory) -> Iterator[Finding]:
    machine, left = facts.machine, memory.free_bytes - memory.used_bytes
    taken = f"The engine would take {size(memory.used_bytes)} of the {size(memory.free_bytes)} that is free"
    if memory.kv_bytes < 0 or (not memory.kv_bytes and memory.request_bytes):  # the pool's finding says it all
        return
    if not machine.shares_host_memory:
        if left < 0:
            sure = -left > max(memory.error_bytes, memory.overhead_bytes // 2)
            yield Finding("error" if sure else "warning", "out-of-memory", f"{taken}.", tight=True)
    elif left < machine.host_floor_bytes:
        yield Finding("error", "host-memory", f"{taken}, which can freeze the host.")
    elif left < machine.host_reserve_bytes:
        yield Finding("warning", "host-memory", f"{taken}, leaving the host only {size(left)}.", tight=True)


def _check_host_part(facts: Facts, memory: Memory) -> Iterator[Finding]:
    machine, left = facts.machine, facts.machine.host_free_bytes - memory.host_bytes
    taken = f"The engine would take {size(memory.host_bytes)} of the host's RAM"
    if not machine.detected and memory.offloaded_bytes:  # a profile describes only the GPU
        fix = "To have that checked, save `sparkserve hardware --json` on that machine for --hardware."
        yield Finding("note", "host-unknown", f"{taken}, which it is assumed to have.", fix)
    elif machine.detected and memory.host_bytes and left < machine.host_reserve_bytes:
        level: Level = "error" if left < machine.host_floor_bytes else "warning"
        yield Finding(level, "host-memory", f"{taken}, of which {size(machine.host_free_bytes)} is free.", tight=True)


def _check_loading(facts: Facts, memory: Memory) -> Iterator[Finding]:
    machine, peak = facts.machine, memory.loading_bytes + memory.buffer_bytes
    floor, reserve = (machine.host_floor_bytes, machine.host_reserve_bytes) if machine.unified else (0, 0)
    left = memory.free_bytes - peak
    if peak <= memory.used_bytes or left >= reserve:  # a smaller peak is covered by the other checks
        return
    level: Level = "error" if left < floor else "warning"
    taken = f"Loading peaks at {size(peak)} of the {size(memory.free_bytes)} that is free"
    if memory.buffer_bytes and (left + memory.buffer_bytes >= reserve or memory.loading_bytes <= memory.used_bytes):
        message, fix = f"{taken}, with {size(memory.buffer_bytes)} of buffers.", "Leave the loader to the engine."
        change = dict.fromkeys(("load_format", "load_strategy", "load_options"))
        yield Finding(level, "loader-buffers", message, fix, tight=True, change=change)
    else:
        yield Finding(level, "loading-peak", f"{taken}, before the weights are quantized.", tight=True)
