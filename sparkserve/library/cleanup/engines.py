"""The engines that sparkserve installed, and what they compiled when it started them."""

import contextlib
import os
import shutil
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from sparkserve import disk
from sparkserve.checkpoint import cache, files
from sparkserve.core.engine import Engine
from sparkserve.core.errors import InputError
from sparkserve.core.options import Options
from sparkserve.core.project import Project
from sparkserve.core.release import Install
from sparkserve.engines import registry
from sparkserve.engines.installed import compressor, find, staging
from sparkserve.library import selection
from sparkserve.library.cleanup import items
from sparkserve.library.cleanup.holder import Holder
from sparkserve.library.cleanup.items import Item
from sparkserve.resolve import pinned_engines
from sparkserve.store import ledger
from sparkserve.store.ledger import CompileCache


def list_installs(project: Project) -> list[Install]:
    """Return the engines that plans can get, and then those that only an entry's engine_path leads to."""
    known = registry.load_engines().values()
    found = {each.executable: each for engine in known for each in find.list_installs(engine)}
    with contextlib.suppress(InputError):  # a broken config hides only its own engines
        paths = {model.options.engine_path for model in selection.select_entries(Options(project=project))}
        named = (find.find_at(engine, path) for path in sorted(filter(None, paths)) for engine in known)
        found |= {each.executable: each for each in named if each and each.executable not in found}
    return list(found.values())


def list_engines() -> list[Item]:
    """Return all that is in sparkserve's folder of engines, without sizes, which take seconds to measure."""
    found: list[Item] = []
    for engine in registry.load_engines().values():
        found += _list_folders(find.make_own_pattern(engine), engine.name, engine.title, engine)
    return [*found, *_list_folders(compressor.FOLDERS, compressor.TITLE, compressor.TITLE, None)]


def hold_compressor() -> Holder:
    """Return what keeps the release of llm-compressor that `quantize` runs from `prune`."""
    return Holder("default", "sparkserve quantize", releases=frozenset({(compressor.TITLE, compressor.VERSION)}))


def _list_folders(pattern: str, owner: str, title: str, engine: Engine | None) -> Iterator[Item]:
    top = find.locate_own_folder().resolve()
    for folder in sorted(top.glob(pattern)):
        working = find.find_at(engine, folder, find.OWN) if engine else None
        release = pinned_engines.name_release(working.version if working else folder.name.rpartition("-")[2])
        spared = "" if staging.is_own(folder) else "sparkserve did not install it"
        yield Item("engine", f"{title} {release}", folder, 0, spared=spared, owner=owner, version=release)
    for folder in sorted(top.glob(f".{pattern}")):
        yield Item("engine", f"{folder.name[1:]} (unfinished)", folder, 0)


def list_compile_caches(going: Collection[Path]) -> list[Item]:
    """Return the compile caches whose model or engine is gone once the folders in `going` are deleted."""

    def stays(path: str) -> bool:
        return os.path.exists(path) and not any(map(Path(path).resolve().is_relative_to, going))

    def has_engine(record: CompileCache) -> bool:
        engine = registry.load_engines().get(record.engine)
        found = (find.find_at(engine, Path(path), "a start") for path in record.executables if engine and stays(path))
        return any(each and each.version == record.engine_version for each in found)

    def has_model(record: CompileCache) -> bool:
        """Return True if one of its models stays. A snapshot of which only an edit is left does not count."""
        return any(stays(path) and any(map(files.is_weights, cache.list_entries(Path(path)))) for path in record.models)

    records = (record for record in ledger.read_all(CompileCache) if Path(record.key).is_dir())
    unused = (record for record in records if not (has_model(record) and has_engine(record)))
    return [Item("compile cache", record.label, Path(record.key), 0) for record in unused]


def measure_item(item: Item) -> Item:
    own, shared = items.measure_folder(item.path)
    return replace(item, bytes=own, shared_bytes=shared)


def delete_engine(item: Item) -> None:
    """Delete an engine under its lock. Its folder is renamed first, so that half an engine is never found."""
    target = find.locate_own_folder() / item.path.name.removeprefix(".")
    hidden = staging.locate_staging(target)
    with disk.hold_lock(target):
        if hidden.exists():
            shutil.rmtree(hidden)
        if item.owner:
            shutil.rmtree(target.rename(hidden))


def delete_compile_cache(item: Item) -> None:
    """Delete a compile cache in place. Half of one does no harm, since no start is left to read it."""
    shutil.rmtree(item.path)
    ledger.forget(CompileCache, str(item.path))
