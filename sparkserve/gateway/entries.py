"""Plans a gateway's entries, and after a change plans again only those that it touches."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from sparkserve import disk
from sparkserve.checkpoint import files
from sparkserve.checkpoint.reference import split_name
from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.core.options import Options
from sparkserve.core.planned import PlanInputs, PlannedModel
from sparkserve.resolve import entries, gateway_entries
from sparkserve.sharing import swapping
from sparkserve.sharing.allotments import Allotment, Division
from sparkserve.sharing.swapping import ServedEntry
from sparkserve.store import config, pins


@dataclass(frozen=True)
class _Entry:
    served: ServedEntry  # a model is planned alone
    source: object  # all of the config and the lock that its plan depends on


@dataclass(frozen=True)
class PlannedEntries:
    """The entries that are in force, each by the word that names it on the command line or in the config."""

    names: Sequence[str]  # as typed; with none, all of the config's are served
    overrides: Options
    inputs: PlanInputs
    division: Division = field(default_factory=lambda: Division({}, {}))
    in_force: Mapping[str, _Entry] = field(default_factory=dict)
    configured_names: frozenset[str] = frozenset()  # of all the config's entries, served or not
    to_download: Sequence[PlannedModel] = ()  # changed entries, whose earlier versions serve until their files are here

    def update(self, running: Mapping[str, Allotment]) -> "PlannedEntries":
        """Return the entries as the config and the lock have them now. Raises if either file is broken.

        A changed entry that cannot be planned, does not fit or lacks its files leaves its earlier version in force.
        """
        project = self.overrides.project
        if self.in_force and not self.names and not project.config.exists():
            raise InputError(f"{project.config} is gone.", "Put it back, or stop the gateway with: sparkserve down")
        locked = pins.load(project.lock), pins.load_engines(project.lock)
        served, chosen, faults, to_download = swapping.EntryList(), {}, {}, []
        for word in self.names or config.load(project).models:
            old = self.in_force.get(word)
            can_stay = old and (old.served.name in running or not _find_download(old.served))
            try:
                new = self._plan_entry(word, old, *locked)
                if old and can_stay and new is not old and (lacking := _find_download(new.served)):
                    to_download.append(lacking)
                    new = old
                served.admit(new.served)
                chosen[word] = new
            except SparkserveError as error:
                faults[word] = error
                if old and can_stay and error.code not in ("no-such-model", "name-taken"):
                    served.add(old.served)
                    chosen[word] = old
        division = self._divide(chosen, running)
        misfits = {word: old for word, old in self.in_force.items() if old.served.name in division.faults}
        faults |= division.faults
        if any(chosen.get(word) is not old for word, old in misfits.items()):
            chosen |= {word: old for word, old in misfits.items() if word in chosen}
            division = self._divide(chosen, running)
        _copy_lock(project.lock)
        division = replace(division, faults=faults | dict(division.faults))
        found = config.load(project)
        names = frozenset(name for key in found.models for name in (key, *found.list_names(key))).union(found.presets)
        return replace(self, division=division, in_force=chosen, configured_names=names, to_download=to_download)

    def _plan_entry(
        self, word: str, old: _Entry | None, models: Mapping[str, pins.Pin], engines: Mapping[str, pins.EnginePin]
    ) -> _Entry:
        def describe_source(model: ServedEntry) -> object:
            repos = {each.repo for each in model.plan.snapshots} if isinstance(model, PlannedModel) else set()
            return resolved, engines, {key: pin for key, pin in models.items() if split_name(key).id in repos}

        resolved = gateway_entries.find_trusted(word, self.overrides) or entries.resolve_model(word, self.overrides)
        if old and old.source == describe_source(old.served):
            return old
        model = swapping.plan_entry(word, self.overrides, self.inputs)
        return _Entry(model, describe_source(model))

    def _divide(self, chosen: Mapping[str, _Entry], running: Mapping[str, Allotment]) -> Division:
        served, earlier = [each.served for each in chosen.values()], self.division.allotments
        if chosen == self.in_force and not self.division.faults:
            return self.division
        return swapping.divide_among(served, self.inputs, running, earlier)


def _find_download(entry: ServedEntry) -> PlannedModel | None:
    return entry if isinstance(entry, PlannedModel) and not is_on_disk(entry) else None


def is_on_disk(model: PlannedModel) -> bool:
    """Return True if a model's start has nothing to download. An image is not looked for, which takes too long."""
    has_engine = model.plan.facts.release.install or model.options.image
    return bool(has_engine) and not any(files.list_missing(snapshot) for snapshot in model.plan.snapshots)


def keep_lock_readable(allotment: Allotment) -> Allotment:
    """Return an allotment that can be planned for its start: by the last good copy of the lock, if that is broken."""
    model, project = allotment.model, allotment.model.options.project
    with contextlib.suppress(SparkserveError):
        pins.load(project.lock)
        return allotment
    options = replace(model.options, project=replace(project, other_lock=_locate_lock_copy()))
    return replace(allotment, model=replace(model, options=options))


def _copy_lock(lock: Path) -> None:
    with contextlib.suppress(OSError):  # a full disk must not keep a change from taking effect
        disk.write(_locate_lock_copy(), lock.read_bytes() if lock.exists() else f"version = {pins.VERSION}\n")


def _locate_lock_copy() -> Path:
    return disk.locate_state_folder() / "gateway-lock.toml"
