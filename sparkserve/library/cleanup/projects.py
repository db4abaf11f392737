"""What the entries and pins refer to, in every project that sparkserve has seen."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

from sparkserve.checkpoint import cache
from sparkserve.checkpoint.links import follow_folder, follow_links, follow_text, resolve_parents
from sparkserve.checkpoint.reference import Repo
from sparkserve.core.errors import InputError
from sparkserve.core.options import Options
from sparkserve.core.project import CONFIG_NAME, Project, locate_lock
from sparkserve.core.release import parse_version
from sparkserve.engines import registry
from sparkserve.engines.installed import find
from sparkserve.library import selection
from sparkserve.library.cleanup import snapshots
from sparkserve.library.cleanup.holder import Holder, list_paths, locate_pinned, locate_place
from sparkserve.library.selection import SelectedModel
from sparkserve.resolve import pinned_engines
from sparkserve.store import config, ledger, pins


def list_holders(project: Project) -> list[Holder]:
    """Return the entries and pins of every known project.

    A config or a lock that cannot be read is an error, since it could refer to anything.
    """
    configs = _list_present([config.load(project).path, *ledger.list_files("config")])
    locks = _list_present([project.lock, *map(locate_lock, configs), *ledger.list_files("lock")])
    try:
        in_projects = [*(each for path in configs for each in _list_entries(path, project)), *_list_locked(locks)]
    except InputError as error:
        message = f"Nothing was deleted, since sparkserve cannot tell what is in use. {error.message}"
        raise InputError(message, error.fix, code=error.code) from None
    return [*in_projects, *_list_remembered_models(), *_list_remembered_engines(locks)]


def is_used_elsewhere(key: str, project: Project) -> bool:
    """Return True if a remembered pin serves another folder that has no config, and so no entry to keep it."""
    locks = (Path(lock) for lock in ledger.read(ledger.PinUsers, key).locks)
    others = (lock for lock in locks if resolve_parents(lock) != resolve_parents(project.lock))
    return any(not os.path.lexists(lock.with_name(CONFIG_NAME)) and key not in pins.load(lock) for lock in others)


def _list_present(paths: Iterable[Path]) -> list[Path]:
    return [path for path in dict.fromkeys(map(resolve_parents, paths)) if os.path.lexists(path)]


def _list_entries(path: Path, own: Project) -> list[Holder]:
    where = "" if path == resolve_parents(own.config) else f" of {path}"
    project = replace(own, folder=path.parent, config=path)
    found, models = config.load(project), selection.select_entries(Options(project=project))
    return [_describe_entry(model, found, f"the entry {model.name}{where}") for model in models]


def _describe_entry(model: SelectedModel, found: config.ConfigFile, label: str) -> Holder:
    options, lock, remembered = model.options, model.options.project.lock, pins.locate_remembered()
    named = [model.model, options.draft, *options.lora.values()]
    paths = {folder for repo in model.repos.values() for folder in _locate_snapshots(repo, options.project)}
    paths |= {each for text in named if text and text.startswith("/") for each in follow_folder(Path(text))}
    paths |= set(follow_links(options.engine_path)) if options.engine_path else set()
    # Flags can name a repo in ways that only the engine knows, and a broken entry may be repaired.
    text = repr((found.defaults, found.models[model.name]) if model.error else (options.args, options.env))
    paths |= follow_text(text, [found.path.parent])
    keys = model.keys | {key for key in (*pins.load(lock), *pins.load(remembered)) if repr(key) in text}
    relied = {locate_place(lock if key in pins.load(lock) else remembered, key) for key in keys}
    return Holder(
        "entry",
        label,
        locate_place(found.path, model.name),
        frozenset(paths),
        frozenset(_list_releases(options)),
        text,
        frozenset(relied),
        tuple(locate_pinned(repo.id, pin) for repo in model.repos.values() if (pin := pins.find(repo, lock))),
    )


def _locate_snapshots(repo: Repo, project: Project) -> list[Path]:
    """Return the files or whole snapshots that a name may mean in this project."""
    if pin := pins.find(repo, project.lock):
        return [*list_paths([locate_pinned(repo.id, pin)])]
    if not repo.quant:
        return [cache.locate_snapshot(repo.id, commit).resolve() for commit in cache.list_candidates(repo)]
    commits = cache.list_candidates(repo)
    builds = (each for each in snapshots.list_snapshots([repo.id]) if snapshots.is_build(each, repo.quant))
    return [each.path / name for each in builds if each.version in commits for name in each.files]


def _list_releases(options: Options) -> Iterator[tuple[str, str]]:
    if options.image or options.engine_path:
        return
    named = (options.engine or "").lower()
    if options.engine_version:
        with contextlib.suppress(InputError):
            for engine in (each for each in registry.load_engines().values() if named in ("", each.name)):
                for install in find.list_installs(engine):
                    if parse_version(install.version) == parse_version(options.engine_version):
                        yield engine.name, pinned_engines.name_release(install.version)
        return
    pinned = pinned_engines.load_pins(options.project)
    usual = [name for name, pin in pinned.items() if not pin.on_request] or list(pinned)
    yield from ((name, pinned[name].release) for name in ([named] if named else usual) if name in pinned)


def _list_locked(locks: Iterable[Path]) -> Iterator[Holder]:
    for lock in locks:
        yield from (_describe_pin("pin", f"a pin in {lock}", lock, key) for key in pins.load(lock))
        for name, pin in pins.load_engines(lock).items():
            place = locate_place(lock, pinned_engines.make_key(name))
            yield Holder("pin", f"a pin in {lock}", place, releases=frozenset({(name, pin.release)}))


def _list_remembered_models() -> Iterator[Holder]:
    path = pins.locate_remembered()
    for key in pins.load(path):
        users = ledger.read(ledger.PinUsers, key)
        is_taken_over = users.key and all(key in pins.load(Path(lock)) for lock in users.locks)
        if not is_taken_over:  # by a lock, in every folder where it was used
            yield _describe_pin("remembered", f"the remembered pin of {key}", path, key)


def _list_remembered_engines(locks: list[Path]) -> Iterator[Holder]:
    """Yield a holder for each engine's remembered pin, unless locks have taken it over.

    An install remembers a release that no start may have used. Any lock that pins the engine takes that over.
    """
    remembered = pins.load_engines(pins.locate_remembered_engines())
    for name, engine in registry.load_engines().items():
        if name not in remembered:
            if first := next(find.list_installs(engine), None):
                yield Holder("default", "plans that have no pin", paths=frozenset(follow_links(first.executable)))
            continue
        if users := ledger.read(ledger.PinUsers, pinned_engines.make_key(name)).locks:
            is_taken_over = all(name in pins.load_engines(Path(lock)) for lock in users)
        else:
            is_taken_over = any(name in pins.load_engines(lock) for lock in locks)
        if not is_taken_over:
            releases = frozenset({(name, remembered[name].release)})
            yield Holder("remembered", f"the remembered pin of {name}", releases=releases)


def _describe_pin(kind: Literal["pin", "remembered"], label: str, path: Path, key: str) -> Holder:
    pin = pins.load(path)[key]
    needed = locate_pinned(key, pin)
    relied = frozenset({locate_place(path, pin.draft)} if pin.draft else ())
    return Holder(kind, label, locate_place(path, key), list_paths([needed]), relies_on=relied, pinned=(needed,))
