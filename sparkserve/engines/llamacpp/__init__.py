"""llama.cpp's `llama-server`."""

from collections.abc import Sequence
from pathlib import Path

from sparkserve.core.plan import Facts, Memory
from sparkserve.core.release import Install
from sparkserve.core.settings import Settings
from sparkserve.core.table import Table
from sparkserve.engines import footprint
from sparkserve.engines.dialect import Dialect
from sparkserve.engines.llamacpp.builds import NAME, PROGRAM, LlamaBuilds


class LlamaCpp(Dialect):
    name = NAME
    program = PROGRAM
    release_prefix = "b"
    packaging = LlamaBuilds()
    weight_format = "gguf"

    def extract(self, package: Path, release: str) -> Table:
        from sparkserve.engines.llamacpp.extract import extract

        return extract(package, release)

    def launcher(self, install: Install | None) -> tuple[str, ...]:
        return (str(install.executable) if install else PROGRAM,)

    def recognise(self, words: Sequence[str]) -> int | None:
        return 1 if words and words[0].rpartition("/")[2] == PROGRAM else None

    def estimate(self, facts: Facts, settings: Settings, extra_bytes: int) -> Memory:
        machine, weights = facts.machine, footprint.estimate_weights(facts, settings)
        token = sum(kind.layers * kind.token_bytes(2) for kind in facts.checkpoint.shape.attention)
        kv = token * (settings.context or 1)
        return Memory(machine.total_bytes, machine.free_bytes, weights, extra_bytes, kv, kv, error_bytes=0)
