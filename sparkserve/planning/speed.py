"""Estimates how fast one stream decodes. benchmarks/decode_rates.py fits the constants."""

from dataclasses import dataclass
from typing import Literal

from sparkserve.core.plan import Plan

EFFICIENCY = 0.87  # the share of the memory bandwidth that reading the weights reaches
LAYER_SECONDS = 70e-6  # what a layer's small kernels take, however few bytes they read
_SPREAD = 0.25
_SPREAD_OVER_GPUS = 0.5  # downwards: no fitted rate includes the wait for other GPUs


@dataclass(frozen=True)
class Speed:
    """Tokens a second for one stream. An estimate leaves any draft out, and a measurement includes it."""

    tok_s: float
    low_tok_s: float
    high_tok_s: float
    basis: Literal["estimated", "measured"]
    workload: str = ""  # what it was measured with


def predict_rate(reading_seconds: float, layers: int, efficiency: float, layer_seconds: float) -> float:
    return 1 / (reading_seconds / efficiency + layers * layer_seconds)


def estimate_speed(plan: Plan) -> Speed | None:
    """Estimate one stream's decode rate, or return None where the GPU's memory does not set the pace."""
    ceiling, settings, shape = plan.decode_ceiling, plan.settings, plan.facts.checkpoint.shape
    is_demo = not plan.facts.engine.traits.abilities.production
    if not ceiling or is_demo or settings.eager or settings.offload_gib or shape.is_diffusion:
        return None
    rate = predict_rate(1 / ceiling, shape.visits, EFFICIENCY, LAYER_SECONDS)
    low = rate * (1 - (_SPREAD_OVER_GPUS if settings.tp * settings.pp > 1 else _SPREAD))
    return Speed(round(rate, 1), round(low, 1), round(min(rate * (1 + _SPREAD), ceiling), 1), "estimated")
