"""How an engine gives up its GPU memory without ending, and takes it back."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from msgspec import Struct

if TYPE_CHECKING:
    from sparkserve.core.plan import Plan


class SleepCall(Struct, frozen=True):
    """A POST to the engine."""

    route: str
    body: Mapping[str, Any] | None = None


class SleepMethod(Struct, frozen=True):
    """The flags and calls that put an engine to sleep and wake it, and how long each takes."""

    flags: tuple[str, ...]  # that the engine must be started with
    sleep: tuple[SleepCall, ...]
    wake: tuple[SleepCall, ...]
    sleep_seconds_per_gib: float  # of weights, as measured on an H100; see docs/performance.md
    wake_seconds_per_gib: float
    env: Mapping[str, str] = {}


# Takes a plan and a level: 1 keeps the weights in host memory, 2 drops them. None where that would not be safe.
FindSleepMethod = Callable[["Plan", int], SleepMethod | None]


def has_draft_weights(plan: "Plan") -> bool:
    return bool(plan.settings.draft_model) or any(own in (plan.settings.speculation or "") for own in ("mtp", "dspark"))


def has_adapters(plan: "Plan") -> bool:
    return bool(plan.settings.adapters or plan.settings.lora_slots)
