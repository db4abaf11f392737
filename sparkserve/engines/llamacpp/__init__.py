"""llama.cpp's `llama-server`."""

from pathlib import Path

from sparkserve.core.table import Table
from sparkserve.engines.llamacpp import choices, memory, sizing
from sparkserve.engines.llamacpp.builds import NAME, PROGRAM, LlamaBuilds
from sparkserve.engines.llamacpp.flags import LlamaDialect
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

    complete = staticmethod(sizing.complete_settings)
    estimate = staticmethod(memory.estimate_memory)
    derive = staticmethod(choices.derive_settings)
    claim = staticmethod(sizing.claim_sizes)
    objections = staticmethod(choices.find_objections)

    def extract(self, package: Path, release: str) -> Table:
        from sparkserve.engines.llamacpp.extract import extract

        return extract(package, release)
