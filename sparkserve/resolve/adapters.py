"""Finds the LoRA adapters that go with a model: those of --lora, or those in the engine's own flags."""

import shlex
from collections.abc import Mapping

from sparkserve.checkpoint import adapter
from sparkserve.core.checkpoint import Adapter
from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.core.finding import Finding
from sparkserve.core.options import Options
from sparkserve.core.settings import Given
from sparkserve.resolve.snapshots import pinned


def read_adapters(given: Given, options: Options) -> tuple[tuple[Adapter, ...], list[Finding]]:
    """Read a model's adapters. A fault in the engine's own flags is a finding, so that --force can pass them on."""
    typed: Mapping[str, str] = given.settings.adapters or {}
    if typed and options.lora:
        raise InputError("Adapters are named both with --lora and after --.", "Give all of them with --lora.")
    found, faults = [], []
    for name, place in (options.lora or typed).items():
        if place.lower().endswith(".gguf") and not typed:
            fix = f"To apply it to every request, give it to the engine: -- --lora {shlex.quote(place)}"
            raise InputError(f"Adapter {name}: --lora takes PEFT adapters, and this one is a GGUF file.", fix)
        try:
            found.append(adapter.read_adapter(name, pinned.find_adapter(place, options)))
        except SparkserveError as error:
            fault = error.finding(f"Adapter {name}: ")
            if not typed:
                raise InputError(fault.message, fault.fix, code=fault.code) from None
            faults.append(fault)
    return tuple(found), faults
