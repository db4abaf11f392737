"""vLLM."""

from pathlib import Path

from sparkserve.core.table import Table
from sparkserve.engines.vllm import log, memory
from sparkserve.engines.vllm.flags import VllmDialect
from sparkserve.engines.vllm.offloading import CONNECTOR
from sparkserve.engines.vllm.preloads import list_preloads
from sparkserve.engines.vllm.traits import TRAITS


class Vllm(VllmDialect):
    name = requirement = "vllm"
    title = "vLLM"
    usual_packages = frozenset({"flashinfer", "humming-kernels"})
    traits = TRAITS
    kv_connector = CONNECTOR
    needs_full_request = True
    phases = log.PHASES
    figures = log.FIGURES

    complete = staticmethod(memory.complete_settings)
    estimate = staticmethod(memory.estimate_memory)
    derive = staticmethod(memory.derive_settings)
    objections = staticmethod(memory.find_objections)
    preloads = staticmethod(list_preloads)

    def extract(self, package: Path, release: str) -> Table:
        from sparkserve.engines.vllm.extract import extract

        return extract(package, release)
