"""llama.cpp's `llama-server`."""

from functools import cached_property
from pathlib import Path

from sparkserve.core.launch_rules import LaunchRules
from sparkserve.core.table import Table
from sparkserve.engines.llamacpp import choices, memory, sizing
from sparkserve.engines.llamacpp.builds import NAME, PROGRAM, LlamaBuilds
from sparkserve.engines.llamacpp.flags import LlamaDialect
from sparkserve.engines.llamacpp.signs import LOG_SIGNS
from sparkserve.engines.llamacpp.traits import FIGURES, PHASES, TRAITS


class LlamaCpp(LlamaDialect):
    name = NAME
    program = PROGRAM
    release_prefix = "b"
    packaging = LlamaBuilds()
    weight_format = "gguf"
    traits = TRAITS
    phases = PHASES
    figures = FIGURES
    log_signs = LOG_SIGNS

    complete = staticmethod(sizing.complete_settings)
    estimate = staticmethod(memory.estimate_memory)
    derive = staticmethod(choices.derive_settings)
    claim = staticmethod(sizing.claim_sizes)
    objections = staticmethod(choices.find_objections)

    @cached_property
    def launch_rules(self) -> LaunchRules:
        from sparkserve.engines.llamacpp.launches import LlamaLaunches

        return LlamaLaunches()

    def extract(self, package: Path, release: str) -> Table:
        from sparkserve.engines.llamacpp.extract import extract

        return extract(package, release)
