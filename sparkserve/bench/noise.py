"""Tells a difference from noise, at 95% confidence."""

import math
import statistics
from collections.abc import Sequence

LEAST_GAIN = 0.03  # starts of one command differ by more than the repeats within a start show
SIGN_TEST_PAIRS = 6  # that this many all fall on one side is a chance of 3%
_STUDENT = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23)  # two-sided, by degrees of freedom


def measure_spread(values: Sequence[float]) -> float | None:
    return statistics.stdev(values) if len(values) > 1 else None


def measure_gain(new: Sequence[float], old: Sequence[float]) -> tuple[float, float]:
    """Return how much higher `new` is than `old`, and the noise, as fractions.

    Repeats pair up, since they had the same prompts. A draft gains much on one prompt and little on the next, which a
    t-test takes for noise. So with enough pairs, a gain that every one of them shows is no noise either.
    """
    ratios = [math.log(ours / theirs) for ours, theirs in zip(new, old, strict=True)]
    deviation, count = measure_spread(ratios), len(ratios)
    margin = math.inf if deviation is None else _STUDENT[min(count - 1, len(_STUDENT)) - 1] * deviation / count**0.5
    mean = statistics.fmean(ratios)
    if count >= SIGN_TEST_PAIRS and (least := min(ratios) if mean > 0 else -max(ratios)) > math.log1p(LEAST_GAIN):
        margin = min(margin, abs(mean) - least)
    return math.expm1(mean), max(math.expm1(min(margin, 10)), LEAST_GAIN)


def beats(new: Sequence[float], old: Sequence[float]) -> bool:
    """Return True if `new` is higher than `old` by more than the noise."""
    difference, noise = measure_gain(new, old)
    return difference > noise


def ties(one: Sequence[float], other: Sequence[float]) -> bool:
    return not beats(one, other) and not beats(other, one)


def scores_tie(difference: float, *errors: float) -> bool:
    return abs(difference) <= 1.96 * math.hypot(*errors)
