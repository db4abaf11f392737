"""The models that a gateway serves and their names, kept in step with sparkserve.toml and its lock."""

import asyncio
import contextlib
import time
from pathlib import Path

from sparkserve.core.background import run_in_thread
from sparkserve.core.entry_kinds import PeerEntry
from sparkserve.core.errors import SparkserveError, explain_os_error, suggest
from sparkserve.core.events import Reporter
from sparkserve.core.planned import PlannedModel
from sparkserve.core.presets import Preset
from sparkserve.core.project import Project
from sparkserve.gateway.dispatcher import Dispatcher
from sparkserve.gateway.entries import PlannedEntries
from sparkserve.gateway.errors import Refusal
from sparkserve.gateway.upstreams.base import Upstream
from sparkserve.gateway.upstreams.local import LocalUpstream
from sparkserve.gateway.upstreams.model import ModelUpstream
from sparkserve.gateway.upstreams.peer import PeerUpstream
from sparkserve.gateway.upstreams.program import ProgramUpstream
from sparkserve.sharing.allotments import Division
from sparkserve.startup import provide
from sparkserve.store import config, program_memory, trust

_POLL_SECONDS = 0.25
_RETRY_SECONDS = 60  # for an entry that could not be planned or downloaded, since the Hub may have been out of reach

ProjectFiles = list[bytes | None]


class Roster:
    def __init__(self, entries: PlannedEntries, dispatcher: Dispatcher) -> None:
        self.upstreams: list[Upstream] = []
        self.names: dict[str, tuple[Upstream, str | None]] = {}  # the upstreams' own, and the presets'
        self.presets: dict[str, Preset] = {}
        self.faults: dict[str, SparkserveError] = {}
        self.config_fault: SparkserveError | None = None
        self._entries, self._dispatcher = entries, dispatcher
        self._peers: dict[PeerEntry, PeerUpstream] = {}
        self._downloading: asyncio.Task[None] | None = None
        self._due_at = time.monotonic() + _RETRY_SECONDS
        self._apply(entries)

    def find_model(self, name: str) -> tuple[Upstream, str | None]:
        if name in self.names:
            return self.names[name]
        if (model := self.presets[name].model if name in self.presets else name) in self.faults:
            raise Refusal.from_failure(self.faults[model])
        if model != name:
            raise Refusal(404, "model_not_found", f"{name} is a preset for {model}, which is not served.")
        for upstream in self.upstreams:
            if inner := upstream.match_name(name):
                return upstream, inner
        raise Refusal(404, "model_not_found", f"No model is called {name[:200]!r}. {suggest(name[:200], self.names)}")

    def covers(self, granted: str, name: str) -> bool:
        """Return True if a key for the name `granted` may use `name`. An entry's name or alias covers all of its."""
        upstream, inner_name = self.names.get(granted, (None, None))
        is_entry = inner_name is None and granted not in self.presets
        owner = self.names[name][0] if name in self.names else None
        return granted == name or bool(owner and is_entry and (owner is upstream or owner.name == granted))

    async def follow_config(self, applied: ProjectFiles) -> None:
        """Take up each change to the project's files, which were as `applied` before the first plan was made."""
        project, seen = self._entries.overrides.project, applied
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            before, seen = seen, read_files(project)
            # An editor may be halfway through writing, so the files must read the same twice.
            is_changed = seen != applied and seen == before
            is_unfinished = (self.faults or self._entries.to_download) and not self.config_fault
            if (is_changed or (is_unfinished and time.monotonic() > self._due_at)) and await self._reload(seen):
                is_changed, applied = seen[:-1] != applied[:-1], seen  # a program's measurement is no news
                if is_changed and not self.config_fault:
                    self._dispatcher.history.note("The changed config is in force.")

    async def _reload(self, seen: ProjectFiles) -> bool:
        """Plan the entries again. Returns False if the files changed meanwhile, since each entry reads them anew."""
        self._due_at, running = time.monotonic() + _RETRY_SECONDS, self._dispatcher.list_running()
        try:
            entries = await run_in_thread(lambda: self._entries.update(running))
            if read_files(entries.overrides.project) != seen:
                return False
            self._apply(entries)
            self.config_fault = None
        except (SparkserveError, OSError) as error:
            self.config_fault = explain_os_error(error) if isinstance(error, OSError) else error
            self._dispatcher.history.note_findings("The old config stays in force", [self.config_fault.finding()])
        return True

    def _apply(self, entries: PlannedEntries) -> None:
        self.presets = config.load(entries.overrides.project).resolve_presets()
        self._entries, division = entries, entries.division
        for name, error in division.faults.items():
            if name not in self.faults or self.faults[name].message != error.message:
                self._dispatcher.history.note_failure(name, error)
        self.faults = dict(division.faults)
        if division.allotments is not self._dispatcher.division.allotments:
            self._replace_upstreams(division)
        self._collect_names()
        if entries.to_download and (not self._downloading or self._downloading.done()):
            self._downloading = asyncio.create_task(self._download(entries.to_download[0]))

    def _replace_upstreams(self, division: Division) -> None:
        dispatcher, old = self._dispatcher, self._peers
        local: list[LocalUpstream] = [ModelUpstream(each, dispatcher) for each in division.allotments.values()]
        local += [ProgramUpstream(each, division, dispatcher) for each in division.programs.values()]
        self._peers = {
            entry: old.get(entry) or PeerUpstream(entry, dispatcher.history, self._collect_names)
            for entry in division.peers.values()
        }
        for gone in old.keys() - self._peers.keys():
            old[gone].retire()
        self.upstreams = [*local, *self._peers.values()]
        dispatcher.configure(division, local)

    def _collect_names(self) -> None:
        """Index the names. What a peer lists never takes one from the config, even from an entry that is at fault."""
        reserved = self._entries.configured_names
        listed = {name: (each, inner) for each in self.upstreams for name, inner in each.list_found_names().items()}
        own = {name: (each, inner) for each in self.upstreams for name, inner in each.list_names().items()}
        own |= {name: found for name, found in listed.items() if name not in own and name not in reserved}
        self.names = own | {name: own[each.model] for name, each in self.presets.items() if each.model in own}

    async def _download(self, model: PlannedModel) -> None:
        history = self._dispatcher.history
        history.note(f"{model.name} has changed. It is served as before until its new files are downloaded.")
        try:
            await run_in_thread(lambda: provide.provide_model(model, Reporter(), install=False, force=False))
            self._due_at = 0
        except (SparkserveError, OSError) as error:
            self.faults[model.name] = explain_os_error(error) if isinstance(error, OSError) else error
            history.note_failure(model.name, self.faults[model.name])


def read_files(project: Project) -> ProjectFiles:
    def read(path: Path) -> bytes | None:
        with contextlib.suppress(OSError):
            return path.read_bytes()
        return None

    return [*map(read, (project.config, project.lock, trust.locate_record(), program_memory.locate_record()))]
