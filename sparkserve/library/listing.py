"""The entries of sparkserve.toml and the models in the cache, from this machine's files alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from sparkserve.checkpoint import adapter, cache, files, reference
from sparkserve.checkpoint.links import resolve_parents
from sparkserve.checkpoint.reference import Repo, split_name
from sparkserve.core import secrets
from sparkserve.core.checkpoint import Snapshot
from sparkserve.core.entry_kinds import EntryKind, find_kind
from sparkserve.core.errors import InputError
from sparkserve.core.finding import Finding
from sparkserve.core.options import Options
from sparkserve.core.project import Project
from sparkserve.library import selection
from sparkserve.library.cleanup import snapshots
from sparkserve.library.cleanup.items import Item
from sparkserve.library.selection import SelectedModel
from sparkserve.resolve.snapshots import pinned, unpinned
from sparkserve.store import config, ledger, pins, servers, trust
from sparkserve.store.servers import ServerRecord

Pulled = (
    Literal["yes", "partly", "no", "folder", "missing"] | None
)  # a user's folder has the last two; a program or a peer, none


@dataclass(frozen=True)
class Row:
    name: str | None  # of its entry
    model: str  # a repo, a folder, a program or a URL
    pulled: Pulled
    bytes: int | None = None  # when it is whole; None if only the Hub knows
    commit: str | None = None
    pin: Literal["locked", "remembered"] | None = None
    state: str | None = None  # of its server
    last_used: float | None = None
    folder: Path | None = None  # or a GGUF model's first file
    is_ours: bool = False  # sparkserve alone downloaded it, so `rm` may delete it
    kind: EntryKind = "model"


def list_models(project: Project) -> tuple[list[Row], list[Finding]]:
    """Return a row for each entry, in order, and then for each cached snapshot that no entry uses."""
    running, cached = servers.list_running(), {item.place: item for item in snapshots.list_snapshots()}
    rows, findings = [], []
    for model in selection.select_entries(Options(project=project)):
        if model.error:
            findings.append(model.error.finding(f"{model.name}: ", "warning"))
        else:
            rows.append(_add_use(_describe_entry(model, cached), model.options.name, running))
    found = config.load(project)
    rows += [_describe_other(key, table, running) for key, table in found.models.items() if find_kind(table) != "model"]
    untrusted = trust.list_untrusted(found)
    rows = [replace(row, state=row.state or "untrusted") if row.name in untrusted else row for row in rows]
    shown = {row.folder for row in rows}
    others = (_describe_cached(item, project) for path, item in cached.items() if path not in shown)
    return [*rows, *(_add_use(row, None, running) for row in others if row)], findings


def _describe_entry(model: SelectedModel, cached: dict[Path, Item]) -> Row:
    """Return an entry's row. Its size and whether it is pulled include its draft and adapters."""
    found = {role: pinned.find_known(repo, model.options.project) for role, repo in model.repos.items()}
    if not (repo := model.repos.get("model")):
        return _describe_folder(model)
    if not (own := found["model"]):
        begun = [
            each for each in cached.values() if each.owner == repo.id and each.version in cache.list_candidates(repo)
        ]
        is_begun = any(not repo.quant or snapshots.is_build(each, repo.quant) for each in begun)
        return Row(model.name, repo.name, "partly" if is_begun else "no")
    states = {_describe_progress(each) if each else "no" for each in found.values()}
    total = sum(file.size for each in found.values() if each for file in each.files.values())
    item = cached.get(folder := resolve_parents(own.path) if own.quant else own.folder.resolve())
    pulled = states.pop() if len(states) == 1 else "partly"
    pin = _find_pin_kind(repo.id, own.commit, own.gguf_parts, model.options.project)
    return Row(
        model.name, own.source, pulled, total, own.commit, pin, folder=folder, is_ours=bool(item and not item.spared)
    )


def _describe_other(key: str, table: Mapping[str, Any], running: Sequence[ServerRecord]) -> Row:
    value = table[kind := find_kind(table)]
    first = secrets.redact(str(value if isinstance(value, str) else value[0]), ())
    return Row(key, first, None, state=next((each.state for each in running if each.name == key), None), kind=kind)


def _describe_folder(model: SelectedModel) -> Row:
    try:
        path = Path(str(reference.parse(model.model, model.options.project.folder)))
        listing = {} if path.is_file() else files.list_folder(path)
        if path.is_file() or files.is_only_gguf(listing):
            found = unpinned.read_local(path, model.options)
        else:
            found = Snapshot(path, files.select_wanted(listing))
    except InputError:
        return Row(model.name, model.model, "missing")
    return Row(
        model.name,
        found.source,
        "folder",
        found.size,
        folder=found.folder.resolve() / found.path.relative_to(found.folder),
    )


def _describe_cached(item: Item, project: Project) -> Row | None:
    """Return a snapshot's row, or None if no engine could load it, as with a tokenizer alone."""
    found = pinned.find_known(Repo(item.owner, item.version, item.quant or None), project)
    pulled = _describe_progress(found) if found else "partly"
    here = cache.read_partial(item.owner, item.version).files
    is_model = (files.has_config(here) or adapter.is_adapter(here)) and any(map(files.is_weights, here))
    if item.spared and not (is_model or item.quant):
        return None
    pin = _find_pin_kind(item.owner, item.version, item.gguf_parts, project)
    name = Repo(item.owner, quant=item.quant or None).name
    return Row(None, name, pulled, item.bytes, item.version, pin, folder=item.place, is_ours=not item.spared)


def _describe_progress(snapshot: Snapshot) -> Pulled:
    if not files.list_missing(snapshot):
        return "yes"
    claimed = ledger.read(ledger.Download, str(snapshot.folder.resolve())).files
    has_begun = not snapshot.quant or any(n in claimed or files.is_local(snapshot, n) for n in snapshot.gguf_parts)
    return "partly" if has_begun and snapshot.folder.is_dir() else "no"


def _find_pin_kind(
    repo: str, commit: str, parts: list[str], project: Project
) -> Literal["locked", "remembered"] | None:
    """Return how a commit, or its GGUF build with these parts, is pinned.

    A remembered pin that the lock outranks does not count.
    """
    locked = pins.load(project.lock)
    in_force = pins.load(pins.locate_remembered()) | locked
    here = {key: pin for key, pin in in_force.items() if (split_name(key).id, pin.commit) == (repo, commit)}
    keys = [key for key, pin in here.items() if (parts[0] in pin.files if parts else not pin.quant)]
    if not keys:
        return None
    return "locked" if any(key in locked for key in keys) else "remembered"


def _add_use(row: Row, name: str | None, running: Sequence[ServerRecord]) -> Row:
    """Add the server's state and the last use to a row: an entry's by name, a snapshot's by its files."""
    place = row.folder and row.folder.resolve()

    def is_its(server: ServerRecord) -> bool:
        if name:
            return server.name == name and server.model == row.model
        loaded = [Path(path).resolve() for path in server.paths]
        return (server.model, server.commit) == (row.model, row.commit) or place in loaded

    started = ledger.read(ledger.Use, str(place)).started if place else {}
    last = started.get(name) if name else max(started.values(), default=None)
    return replace(row, state=next((server.state for server in running if is_its(server)), None), last_used=last)
