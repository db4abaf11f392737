"""Projects that cannot be found. They may only have moved or be unmounted, so they keep what they last used."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from sparkserve.core.errors import InputError
from sparkserve.core.project import locate_lock
from sparkserve.core.units import join_first
from sparkserve.engines import registry
from sparkserve.library.cleanup.holder import Holder, list_paths, locate_pinned, locate_place
from sparkserve.resolve import pinned_engines
from sparkserve.store import ledger, pins
from sparkserve.store.ledger import FileKind, References


def list_holders() -> Iterator[Holder]:
    """Yield a holder for each missing file. One of which nothing is known holds everything."""
    for kind, record in _list_records():
        path = Path(record.key)
        label = f"the project in {path.parent}, which cannot be found"
        holder = Holder("missing", label, folder=path.parent, paths=frozenset(map(Path, record.paths)))
        try:
            if kind == "emitted":
                yield replace(holder, text=record.text or "")
            else:
                yield _add_locked(holder, path) if kind == "lock" else _add_entries(holder, record)
        except InputError:
            yield replace(holder, holds_all=True)


def forget_project(folder: Path) -> None:
    """Forget the missing files in or below a folder, which the user says are gone for good."""
    missing, top = _list_records(), os.path.realpath(folder.expanduser())
    gone = [(kind, record) for kind, record in missing if Path(os.path.realpath(record.key)).is_relative_to(top)]
    if not gone:
        folders = sorted({str(Path(record.key).parent) for _, record in missing})
        fix = f"These are: {join_first(folders)}." if folders else "Leave out --forget."
        raise InputError(f"No project is missing from {folder}.", fix, code="no-such-project")
    for kind, record in gone:
        if kind != "emitted":
            ledger.move_pin_user(locate_lock(Path(record.key)), None)
        ledger.forget_file(kind, record.key)


def _list_records() -> list[tuple[FileKind, References]]:
    """Return the records of missing files.

    An emitted file counts only if its folder is missing too, since deleting one is how a user is done with it.
    """
    kinds: tuple[FileKind, ...] = ("config", "lock", "emitted")
    seen = ((kind, record) for kind in kinds for record in ledger.list_references(kind))
    return [
        (kind, record)
        for kind, record in seen
        if not os.path.lexists(Path(record.key).parent if kind == "emitted" else record.key)
    ]


def _add_locked(holder: Holder, lock: Path) -> Holder:
    models, engines = pins.load_last_seen(lock)
    needed = [locate_pinned(key, pin) for key, pin in models.items()]
    releases = frozenset((name, pin.release) for name, pin in engines.items())
    return replace(holder, paths=list_paths(needed), releases=releases, pinned=tuple(needed))


def _add_entries(holder: Holder, record: References) -> Holder:
    """Add what a missing config named. What its lock did not pin may be any commit, or the remembered release."""
    if record.text is None:
        return replace(holder, holds_all=True)
    locked, engines = dict[str, pins.Pin](), dict[str, pins.EnginePin]()
    with contextlib.suppress(InputError):  # it may have had no lock
        locked, engines = pins.load_last_seen(locate_lock(Path(record.key)))
    names = {name.removesuffix("@main") for name in record.text.splitlines()} - locked.keys()
    remembered = pins.load_engines(pins.locate_remembered_engines()) if record.text else {}
    releases = {(name, pin.release) for name, pin in remembered.items() if name not in engines}
    releases |= {
        (name, pinned_engines.name_release(engine.spell_release(version)))
        for name, engine in registry.load_engines().items()
        for version in record.releases
    }
    relied = frozenset(locate_place(pins.locate_remembered(), name) for name in names)
    return replace(holder, names=frozenset(names), releases=frozenset(releases), relies_on=relied)
