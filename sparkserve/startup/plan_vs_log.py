"""Holds what an engine says it did against what the plan expected."""

import re
from collections.abc import Iterator

import httpx

from sparkserve.core.finding import Finding
from sparkserve.core.plan import Plan
from sparkserve.core.settings import LOOKUP_METHODS
from sparkserve.core.units import GIB, size
from sparkserve.engines import routes
from sparkserve.engines.metrics import Metrics
from sparkserve.runtime.log_reader import KERNELS, LogReader
from sparkserve.runtime.probe.client import Client

_FAMILIES = re.compile(
    "flashinfer|flashattn|flashmla|triton|marlin|humming|cutlass|trtllm|cudnn|cutedsl|deepgemm|b12x|flex|emulation"
)
_DEAD_DRAFT = 1.1  # tokens a step, of which the model itself gives one
_FEWEST_DRAFTS = 20


def compare_with_log(plan: Plan, log: LogReader, acceptance: float | None) -> Iterator[Finding]:
    for setting, part in KERNELS.items():
        yield from _check_kernel(plan, setting, part, log.kernels.get(setting, []))
    memory, weights = plan.memory, log.number("weights_gib")
    if weights is not None and weights * GIB - memory.weights_bytes > max(GIB, memory.weights_bytes / 10):
        message = f"The weights took {size(weights * GIB)}, where {size(memory.weights_bytes)} was predicted."
        yield Finding("warning", "weights-differ", message, "Look in the log for layers that were widened to 16 bits.")
    if (short := measure_kv_shortfall(plan, log) or 0) > max(memory.error_bytes, GIB):
        message = f"The KV pool is {size(short)} smaller than was predicted."
        yield Finding("warning", "kv-differs", f"{message} The next plan on this machine allows for that.")
    # A look-up draft gains only on repeated text, and the questions of a start have none.
    looks_up = plan.settings.speculation in LOOKUP_METHODS
    if acceptance is not None and is_dead(acceptance) and not looks_up:
        yield explain_dead_draft(acceptance)


def is_dead(acceptance: float) -> bool:
    return acceptance < _DEAD_DRAFT


def explain_dead_draft(acceptance: float) -> Finding:
    message = f"The draft is dead: a step yields {acceptance:.2f} tokens, so it only slows the model down."
    fix = (
        "Use --draft off, or a draft made for this checkpoint. Quantized builds often lack working MTP layers, "
        "and a look-up draft gains only on text that repeats."
    )
    return Finding("warning", "dead-draft", message, fix)


def measure_kv_shortfall(plan: Plan, log: LogReader) -> int | None:
    """Return how much smaller the KV pool was than predicted, where the engine sized the pool itself."""
    if plan.settings.kv_cache_bytes or plan.settings.kv_cache_tokens or not plan.facts.machine.gpus:
        return None
    memory, gib, tokens = plan.memory, log.number("kv_gib"), log.number("kv_tokens")
    if gib is not None:
        # A negative figure beside a pool that exists means that the user set its size, so it says nothing of ours.
        return None if gib < 0 and tokens else memory.kv_bytes - int(gib * GIB)
    # The engines count the tokens that full-length requests could hold, whatever the kinds of layer.
    if tokens is not None and plan.effective.context:
        return memory.kv_bytes - int(tokens * memory.request_bytes / plan.effective.context)
    return None


def fetch_acceptance(client: Client, timeout: float = 0.8) -> float | None:
    """Fetch the mean tokens a step from the server's metrics, if it has drafted enough to tell."""
    try:
        return Metrics(client.send(routes.METRICS, timeout).text).measure_acceptance(Metrics(), _FEWEST_DRAFTS)
    except httpx.HTTPError:
        return None


def _check_kernel(plan: Plan, setting: str, part: str, used: list[str]) -> Iterator[Finding]:
    if any("fp4" in scheme for scheme in plan.facts.checkpoint.quantization.schemes):
        # The choice is about the FP4 layers. FP8 ones beside them get a kernel of their own.
        used = [kernel for kernel in used if "fp8" not in kernel.lower()]
    chosen = getattr(plan.settings, setting)
    expected = _list_families(chosen or " ".join(plan.expected_kernels.get(setting, ())))
    got = _list_families(" ".join(used))
    if expected and got and not expected & got:
        flag = plan.facts.engine.flag_for(setting, plan.facts.release.table)
        wanted = chosen or " or ".join(sorted(expected))
        message = f"{plan.facts.engine.title} fell back to {', '.join(used)} for {part}, in place of {wanted}."
        other_way = f"; or set {flag}" if flag else ""
        fix = f"It may be slower. Look for a missing package with: sparkserve doctor{other_way}."
        yield Finding("warning", "kernel-fallback", message, fix)


def _list_families(text: str) -> set[str]:
    """List the kernel families that a text names, since engines, flags and rules spell kernels differently."""
    plain = re.sub(r"[-_]", "", re.sub(r"\bfa\d\b", "flashattn", text.lower()))
    return set(_FAMILIES.findall(plain.replace("attention", "attn")))
