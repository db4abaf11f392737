"""Records what a start used, so that `list` can show it, `prune` spares it, and later plans keep to its engine."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from sparkserve.core.plan import Facts
from sparkserve.core.planned import PlannedModel
from sparkserve.engines.installed import compile_caches
from sparkserve.resolve import pinned_engines
from sparkserve.runtime.supervisor import EngineProcess
from sparkserve.store import ledger


@contextlib.contextmanager
def record_usage(model: PlannedModel, process: EngineProcess) -> Iterator[None]:
    """Record what a start uses. Enter it once the engine is launched, since a failed start may compile too."""
    facts, env = model.plan.facts, process.launch.environment
    before = compile_caches.list_folders(env)
    try:
        yield
    finally:
        with contextlib.suppress(OSError, UnicodeError):
            named = compile_caches.find_named(process.server.log.read_text(errors="replace"))
            for folder in compile_caches.list_folders(env):
                if folder.name in named and process.launch.install:
                    _note_compile_cache(folder, facts, is_new=folder not in before)
    with contextlib.suppress(OSError, UnicodeError):
        for snapshot in model.plan.snapshots:
            ledger.note_use(snapshot.path, model.name)
        pinned_engines.remember_start(facts, model.options)


def _note_compile_cache(folder: Path, facts: Facts, *, is_new: bool) -> None:
    """Record a compile cache as ours, unless something else compiled it and our engine only read it."""
    before = ledger.read(ledger.CompileCache, str(folder))
    install, snapshot = facts.release.install, facts.checkpoint.snapshot
    if install and (is_new or before.key):
        record = ledger.CompileCache(
            str(folder),
            engine=install.engine,
            engine_version=install.version,
            executables=tuple(sorted({*before.executables, str(install.executable)})),
            models=tuple(sorted({*before.models, str(snapshot.folder.resolve())})),
            label=f"{snapshot.label} with {facts.engine_label}",
        )
        ledger.write(record)
