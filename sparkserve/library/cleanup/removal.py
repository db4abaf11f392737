"""What `rm`, `prune` and `engine rm` would remove, which is shown first, and then removing it."""

import errno
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sparkserve.checkpoint import cache, gguf_names, reference
from sparkserve.checkpoint.reference import Repo
from sparkserve.core.checkpoint import Snapshot
from sparkserve.core.errors import InputError, SparkserveError, closest
from sparkserve.core.finding import Finding
from sparkserve.core.options import Options
from sparkserve.core.project import Project, locate_lock
from sparkserve.core.units import join_first
from sparkserve.engines import registry
from sparkserve.engines.installed import compressor, find
from sparkserve.library import selection
from sparkserve.library.cleanup import engines, in_use, kept_kv, missing, projects, snapshots
from sparkserve.library.cleanup.holder import Holder, Place, list_paths, locate_pinned, locate_place
from sparkserve.library.cleanup.items import Item
from sparkserve.resolve import pinned_engines
from sparkserve.store import config, pins
from sparkserve.store.kept_kv import KvOwner, erase_folder


@dataclass(frozen=True)
class Kept:
    item: Item
    users: tuple[str, ...] = ()  # none if it is spared for not being sparkserve's


@dataclass(frozen=True)
class Removal:
    project: Project
    deletions: Sequence[Item] = ()
    kept: Sequence[Kept] = ()
    entries: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # as they were written
    pins: Sequence[Place] = ()
    engine_pins: Sequence[Place] = ()  # each goes only with its engine's files
    overruled: Sequence[Holder] = ()  # those that hold a deletion and do not stop it
    findings: Sequence[Finding] = ()
    kept_kv: Sequence[Item] = ()  # it derives from prompts, so it is erased even if the files stay


def plan_prune(project: Project) -> Removal:
    holders = [*_list_holders(project), engines.hold_compressor()]
    made = _sort_items([*snapshots.list_snapshots(), *engines.list_engines()], holders, project)
    caches = map(engines.measure_item, engines.list_compile_caches([item.path for item in made.deletions]))
    return replace(made, deletions=[*kept_kv.list_kept_kv(kept_kv.is_unused), *caches, *made.deletions])


def plan_model_removal(names: Sequence[str], project: Project) -> Removal:
    """Work out what `rm` would remove. Each name is an entry's, or a repo's with or without a commit."""
    found, holders = config.load(project), _list_holders(project)
    keys = {key: found.models[key] for name in names if (key := found.find_entry(name))}
    typed = [_parse_repo(name, found, project) for name in names if not found.find_entry(name)]
    # A repo's draft goes with it, as an entry's does.
    chosen = [model for model in selection.select_entries(Options(project=project)) if model.name in keys]
    repos = [repo for model in chosen for repo in model.repos.values()]
    repos += [reference.split_name(pin.draft) for repo in typed if (pin := pins.find(repo, project.lock)) and pin.draft]
    gone = {locate_place(found.path, key) for key in keys}
    dropped = _choose_pins(repos, typed, [each for each in holders if each.place not in gone], project)
    meant = [*typed, *(Repo(repo.id, None, pins.find_quant(repo, project.lock) or repo.quant) for repo in repos)]
    listed = snapshots.list_snapshots({repo.id for repo in meant})
    listed = [each for each in listed if any(_covers_item(repo, each, project) for repo in meant)]
    going = [each for each in holders if each.place in {*gone, *dropped}]
    made = _sort_items(listed, [each for each in holders if each not in going], project)
    folders = (model for model in chosen if model.model.startswith("/"))
    notes = [
        Finding("note", "own-folder", f"{model.model} is your own {_name_kind(model.model)}, and stays.")
        for model in folders
    ]
    if theirs := [each.item for each in made.kept if each.item.spared and not each.users]:
        message = f"No entry uses {join_first([item.name for item in theirs])} now, but another tool may."
        fix = f"If none does, run: hf cache rm {' '.join(dict.fromkeys(item.version for item in theirs))}"
        fix += " (that deletes every quant of the commit)" if any(item.quant for item in theirs) else ""
        notes.append(Finding("note", "not-ours", message, fix))
    served = {(str(found.path.resolve()), found.list_names(key)[0]) for key in keys}

    def is_named(owner: KvOwner) -> bool:
        is_typed = any(_covers(repo, owner.repo or "", owner.commit or "", project) for repo in typed)
        return (owner.config, owner.name) in served or (is_typed and kept_kv.is_unused(owner))

    made = replace(made, kept_kv=kept_kv.list_kept_kv(is_named))
    return replace(made, entries=keys, pins=dropped, overruled=going, findings=[*made.findings, *notes])


def plan_engine_removal(name: str, release: str | None, project: Project, *, force: bool) -> Removal:
    """Work out what `engine rm` would remove. With `force`, only a running engine is refused."""
    item = _choose_engine(name, release)
    users = [each for each in _list_holders(project) if each.holds(item)]
    pin = _find_unfollowed_pin(item, users, project)
    passed = ("default", "remembered", *(("entry", "pin", "file", "missing") if force else ()))
    # With no entries, any model that is started here would follow the pin.
    others = [each for each in users if each is not pin]
    if firm := [each for each in (others if config.load(project).models else users) if each.kind not in passed]:
        is_running = any(each.kind == "running" for each in firm)
        other = "Move them with `sparkserve engine upgrade`, and emit any files again. Or add --force."
        other = " ".join([other, *(note.fix for note in _explain_missing([Kept(item)], firm))])
        message = f"{item.name} is used by {'; '.join(dict.fromkeys(each.label for each in firm))}."
        raise SparkserveError(message, "Stop what runs it first." if is_running else other, code="in-use")
    notes = [f"{item.name} is used by {label}." for label in dict.fromkeys(each.label for each in others)]
    caches = set(engines.list_compile_caches([item.path])) - set(engines.list_compile_caches([]))
    deletions = [engines.measure_item(each) for each in (*sorted(caches, key=lambda each: each.path), item)]
    findings = [Finding("warning", "in-use", note) for note in notes]
    unpinned = [(project.lock, item.owner)] if pin else []
    return Removal(project, deletions, engine_pins=unpinned, overruled=users, findings=findings)


def remove_models(removal: Removal, *, with_files: bool) -> Removal | None:
    """Remove the entries, then their pins, then the files, so that nothing is left that lacks what it needs.

    On a full disk the files go first, to make room for the new config. Returns what `delete_items` did, if it ran.
    """
    for item in removal.kept_kv:
        erase_folder(item.path)
    try:
        _remove_entries(removal)
    except OSError as error:
        if not with_files or error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        done = delete_items(removal)
        _remove_entries(removal)
        return done
    return delete_items(removal) if with_files else None


def delete_items(removal: Removal) -> Removal:
    """Delete the files, and return what was done. Anything that came into use while the question was open is kept."""
    holders = [each for each in _list_holders(removal.project) if each not in removal.overruled]
    late = [Kept(item, users) for item in removal.deletions if (users := _list_users(item, holders))]
    deletions = [item for item in removal.deletions if all(item is not each.item for each in late)]
    for item in deletions:
        if item.kind == "snapshot":
            snapshots.delete_snapshot(item, _list_pinned(holders))
        elif item.kind == "engine":
            engines.delete_engine(item)
        elif item.kind == "kept KV":
            erase_folder(item.path)
        else:
            engines.delete_compile_cache(item)
    for item in deletions:  # only now, since a full disk takes no write
        _forget_remembered(item)
    unpinned = () if late else removal.engine_pins
    for path, name in unpinned:
        pins.remove(path, engines=[name])
    return replace(removal, deletions=deletions, kept=[*removal.kept, *late], engine_pins=unpinned)


def remove_unused_pins(repos: Collection[Repo], project: Project) -> None:
    """Remove the pins of these repos, except those that an entry or another pin relies on."""
    _remove_entries(Removal(project, pins=_choose_pins(repos, (), _list_holders(project), project)))


def _remove_entries(removal: Removal) -> None:
    for key in removal.entries:
        config.remove_entry(removal.project.config, key)
    for path in dict.fromkeys(path for path, _ in removal.pins):
        pins.remove(path, models=[key for other, key in removal.pins if other == path])


def _list_holders(project: Project) -> list[Holder]:
    """Return all that refers to a snapshot or an engine.

    Projects are read before the missing ones are listed, since that finds one that was only renamed.
    """
    present = [*projects.list_holders(project), *in_use.list_files()]
    return [*in_use.list_running(), *present, *missing.list_holders()]


def _list_pinned(holders: Iterable[Holder]) -> list[Snapshot]:
    return [snapshot for each in holders for snapshot in each.pinned]


def _sort_items(items: Iterable[Item], holders: Sequence[Holder], project: Project) -> Removal:
    unused, kept = [], []
    for item in items:
        if (users := _list_users(item, holders)) or item.spared:
            kept.append(Kept(item, users))
        else:
            unused.append(item)
    pinned = _list_pinned(holders)
    deletions = snapshots.measure_deletions([item for item in unused if item.kind == "snapshot"], pinned)
    deletions += [engines.measure_item(item) for item in unused if item.kind == "engine"]
    return Removal(project, deletions, kept, findings=_explain_missing(kept, holders))


def _list_users(item: Item, holders: Iterable[Holder]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(each.label for each in holders if each.holds(item)))


def _explain_missing(kept: Sequence[Kept], holders: Sequence[Holder]) -> list[Finding]:
    """Return a note for each missing project that keeps something."""
    ours = [each.item for each in kept if not each.item.spared]
    folders = {str(each.folder) for each in holders if each.folder and any(map(each.holds, ours))}
    return [
        Finding(
            "note",
            "project-gone",
            f"The project in {folder} cannot be found, so what it may need is kept.",
            f"If it is gone for good, run: {shlex.join(['sparkserve', 'prune', '--forget', folder])}",
        )
        for folder in sorted(folders)
    ]


def _parse_repo(name: str, found: config.ConfigFile, project: Project) -> Repo:
    named = reference.parse(name, project.folder)
    if isinstance(named, Path):
        message = f"{name} is your own {_name_kind(str(named))}, and sparkserve never deletes one."
        raise InputError(
            message, "To remove an entry, give its name. See them with: sparkserve list", code="own-folder"
        )
    cached = snapshots.list_snapshots([named.id])
    if not pins.find(named, project.lock) and not any(_covers_item(named, each, project) for each in cached):
        meant = closest(name, [*found.models, *cache.list_repos(), *(each.name.partition("@")[0] for each in cached)])
        fix = f"Did you mean {meant}?" if meant else "See what there is with: sparkserve list"
        raise InputError(f"{name} is no entry, and is neither pinned nor cached.", fix, code="no-such-model")
    return named


def _name_kind(path: str) -> str:
    return "file" if gguf_names.is_gguf(path) else "folder"


def _covers_item(typed: Repo, item: Item, project: Project) -> bool:
    """Return True if the typed name means this cached item. With no QUANT it means every build."""
    if not _covers(typed, item.owner, item.version, project):
        return False
    pin = pins.find(typed, project.lock)
    is_pinned = pin and any(gguf_names.is_part(name) for name in pin.files if name in item.files)
    return bool(not typed.quant or is_pinned or snapshots.is_build(item, typed.quant))


def _covers_pin(typed: Repo, key: str, pin: pins.Pin, project: Project) -> bool:
    is_quant = not typed.quant or typed.quant == pin.quant or gguf_names.has_build(pin.files, typed.quant)
    return is_quant and _covers(typed, reference.split_name(key).id, pin.commit, project)


def _covers(typed: Repo, repo: str, commit: str, project: Project) -> bool:
    """Return True if the typed name means this commit. A bare name means every commit of its repo."""
    if typed.id != repo or not typed.revision:
        return typed.id == repo
    return commit == (pin.commit if (pin := pins.find(typed, project.lock)) else cache.find_commit(typed))


def _choose_pins(
    repos: Collection[Repo], typed: Collection[Repo], others: Sequence[Holder], project: Project
) -> list[Place]:
    """Return the repos' locked and remembered pins, except those that a remaining entry or pin relies on."""
    keys = set(map(pins.make_key, repos))
    keys_by_file = {
        project.lock: keys,
        pins.locate_remembered(): {key for key in keys if not projects.is_used_elsewhere(key, project)},
    }
    named = [
        locate_place(path, key)
        for path, wanted in keys_by_file.items()
        for key, pin in pins.load(path).items()
        if key in wanted or any(_covers_pin(repo, key, pin, project) for repo in typed)
    ]
    relied = {place for each in others if each.place not in named for place in each.relies_on}
    return [place for place in named if place not in relied]


def _choose_engine(name: str, release: str | None) -> Item:
    engine = None if compressor.is_named(name) else registry.find_engine(name)
    owner, title = (engine.name, engine.title) if engine else (compressor.TITLE, compressor.TITLE)
    here = [item for item in engines.list_engines() if item.owner == owner and not item.spared]
    wanted = release and pinned_engines.name_release(engine.spell_release(release) if engine else release)
    if len(found := [item for item in here if wanted in (None, item.version)]) == 1:
        return found[0]
    choices = ", ".join(f"{owner}=={item.version}" for item in here)
    if found:
        raise InputError(f"sparkserve has installed several releases of {title}.", f"Name one: {choices}")
    for other in find.list_installs(engine) if engine else ():
        if wanted in (None, pinned_engines.name_release(other.version)):
            message = f"sparkserve did not install {title} {other.version}, which is at {other.executable}."
            raise InputError(message, "Remove it with the tool that installed it.", code="not-ours")
    fix = f"Name one of: {choices}" if here else "See what there is with: sparkserve engine list"
    raise InputError(f"{title} {f'{release} ' if release else ''}is not installed.", fix, code="no-engine")


def _find_unfollowed_pin(engine: Item, users: Sequence[Holder], project: Project) -> Holder | None:
    """Return the engine's pin in this project's lock, unless an entry follows it."""
    place = locate_place(project.lock, pinned_engines.make_key(engine.owner))
    if any(each.kind == "entry" and each.place and locate_lock(each.place[0]) == place[0] for each in users):
        return None
    return next((each for each in users if each.place == place), None)


def _forget_remembered(item: Item) -> None:
    """Remove a deleted item's remembered pin, which would only fetch it again."""
    if item.kind == "snapshot":
        path = pins.locate_remembered()
        needs = {key: locate_pinned(key, pin) for key, pin in pins.load(path).items()}
        gone = [key for key, each in needs.items() if Holder("pin", "", paths=list_paths([each])).holds(item)]
        pins.remove(path, models=gone)
    elif item.kind == "engine":
        path = pins.locate_remembered_engines()
        if (pin := pins.load_engines(path).get(item.owner)) and pin.release == item.version:
            pins.remove(path, engines=[item.owner])
