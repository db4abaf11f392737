"""How an engine gives up its GPU memory without ending, and takes it back."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from sparkserve.core.settings import Settings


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


def has_draft_weights(settings: Settings) -> bool:
    return bool(settings.draft_model) or any(own in (settings.speculation or "") for own in ("mtp", "dspark"))


def has_adapters(settings: Settings) -> bool:
    return bool(settings.adapters or settings.lora_slots)
