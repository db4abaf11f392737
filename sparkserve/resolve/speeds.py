"""The speed to expect of a plan: as it was measured on this machine, or else estimated."""

from sparkserve.core.plan import Plan
from sparkserve.planning.speed import Speed, estimate_speed
from sparkserve.resolve import past_rates


def expect_speed(plan: Plan) -> Speed | None:
    if rate := past_rates.recall_rate(plan):
        return Speed(round(rate.tok_s, 1), round(rate.low, 1), round(rate.high, 1), "measured", rate.load)
    return estimate_speed(plan)
