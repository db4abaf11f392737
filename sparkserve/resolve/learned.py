"""Brings what earlier starts on this machine showed into the next plan."""

from sparkserve.core.plan import Facts, Request
from sparkserve.resolve.options import Options


def applied(facts: Facts, request: Request, options: Options) -> tuple[Facts, Request]:
    return facts, request
