"""`transformers serve`: a small demo engine for machines with no NVIDIA GPU."""

from pathlib import Path

from sparkserve.core.command import Site
from sparkserve.core.plan import Decision, Facts, Memory, Plan
from sparkserve.core.settings import Argument, Settings
from sparkserve.core.table import Table
from sparkserve.core.units import GIB
from sparkserve.engines import footprint
from sparkserve.engines.dialect import Dialect
from sparkserve.engines.options import Option, count


class Transformers(Dialect):
    name = "transformers"
    title = "transformers serve"
    requirement = "transformers[serving]"
    companions: tuple[str, ...] = ("torch", "accelerate", "fastapi", "uvicorn", "openai")
    extra_packages: tuple[str, ...] = ("compressed-tensors",)  # for the builds that `quantize` makes
    demo = True
    phases: tuple[tuple[str, str], ...] = (("Loading weights", "loading weights"), ("Started server", "warming up"))
    options = (
        Option("context", "--max-model-len", count),
        Option("dtype", "--dtype"),
        Option("trust_remote_code", "--trust-remote-code", means=True),
    )

    def extract(self, package: Path, release: str) -> Table:
        from sparkserve.engines.transformers.extract import extract

        return extract(package, release)

    def spell_place(self, plan: Plan, site: Site) -> list[Argument]:
        unknown = self.traits.flags.served_name
        place = [argument for argument in super().spell_place(plan, site) if argument.flag != unknown]
        return [*place, Argument.of("--device", "cuda" if plan.facts.machine.gpus else "cpu")]

    def estimate(self, facts: Facts, settings: Settings, extra_bytes: int) -> Memory:
        """Estimate the memory with one full-length request. There is no pool: a request's cache grows as it goes."""
        machine, weights = facts.machine, footprint.estimate_weights(facts, settings)
        token = sum(kind.layers * kind.token_bytes(2) for kind in facts.checkpoint.shape.attention)
        request, overhead = token * (settings.context or 1), GIB + extra_bytes
        kv = min(request, machine.free_bytes - machine.host_reserve_bytes - weights - overhead)
        return Memory(machine.total_bytes, machine.free_bytes, weights, overhead, kv, request, error_bytes=0)

    def derive(self, facts: Facts, settings: Settings) -> list[Decision]:
        why = "This release has no flag for it, and takes the model's own length."
        return [Decision("context", None, why, "transformers 5.19.0")] if facts.release.base < (5, 27) else []
