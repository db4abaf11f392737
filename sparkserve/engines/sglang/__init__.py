"""SGLang."""

from pathlib import Path

from sparkserve.core.plan import Plan
from sparkserve.core.preloads import Preloads
from sparkserve.core.table import Table
from sparkserve.engines.sglang import log, memory
from sparkserve.engines.sglang.flags import SglangDialect
from sparkserve.engines.sglang.traits import TRAITS


class Sglang(SglangDialect):
    name = requirement = "sglang"
    title = "SGLang"
    usual_packages = frozenset({"flashinfer"})
    traits = TRAITS
    fraction_of = "free memory"
    phases = log.PHASES
    figures = log.FIGURES

    complete = staticmethod(memory.complete_settings)
    estimate = staticmethod(memory.estimate_memory)
    derive = staticmethod(memory.derive_settings)
    objections = staticmethod(memory.find_objections)
    fraction_base = staticmethod(memory.measure_free_at_start)

    def preloads(self, plan: Plan) -> Preloads:
        # Its scheduler is always spawned. Its HTTP server is imported only once the flags have set their variables.
        return Preloads(("sglang.srt.server_args",))

    def extract(self, package: Path, release: str) -> Table:
        from sparkserve.engines.sglang.extract import extract

        return extract(package, release)
