"""The models that a gateway serves and their names, kept in step with sparkserve.toml and its lock."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from sparkserve.core.errors import SparkserveError, explain_os_error, suggest
from sparkserve.core.project import Project
from sparkserve.gateway import watchdog
from sparkserve.gateway.engine import run_in_thread
from sparkserve.gateway.errors import Refusal
from sparkserve.gateway.models import Model, Surroundings
from sparkserve.gateway.scheduler import Scheduler
from sparkserve.sharing import allotting, swapping
from sparkserve.sharing.allotments import Allotment, Division

_POLL_SECONDS = 0.5
_RETRY_SECONDS = 60  # for an entry that could not be planned, since the Hub may only have been out of reach

Replan = Callable[[Mapping[str, Allotment]], Division]  # from the seats of the running models


class Roster:
    def __init__(self, scheduler: Scheduler, around: Surroundings, project: Project) -> None:
        self.scheduler = scheduler
        self.names: dict[str, tuple[Model, str | None]] = {}  # an adapter's has the name that the engine knows it by
        self.faults: Mapping[str, SparkserveError] = {}
        self.config_fault: SparkserveError | None = None
        self._around, self._project = around, project
        self._watchdogs: dict[Model, asyncio.Task[None]] = {}

    def find_model(self, name: str) -> tuple[Model, str | None]:
        if name in self.names:
            return self.names[name]
        if name in self.faults:
            raise Refusal.from_failure(self.faults[name])
        raise Refusal(404, "model_not_found", f"No model is called {name[:200]!r}. {suggest(name[:200], self.names)}")

    def apply(self, seating: Division) -> None:
        models, around = self.scheduler.models, self._around
        for name in models.keys() - seating.allotments.keys():
            self.scheduler.retire(name)
        for name, seat in seating.allotments.items():
            if not (model := models.get(name)):
                model = models[name] = Model(seat, around)
                self._watchdogs[model] = asyncio.create_task(
                    watchdog.watch_for_hangs(model, around.http, around.hang_seconds)
                )
            elif allotting.is_same_launch(model.seat.alone, seat.alone):
                model.preloads |= seat.resident and not model.seat.resident and model.state != "ready"
                model.seat = seat
            else:
                model.reseat(seat)
        for model in self._watchdogs.keys() - {*models.values(), *self.scheduler.retired}:
            self._watchdogs.pop(model).cancel()
        for name, error in seating.faults.items():
            if name not in self.faults or self.faults[name].message != error.message:
                around.history.note_failure(name, error)
        self.faults, self.scheduler.room = seating.faults, seating.room
        self.names = {
            name: (model, adapter)
            for model in models.values()
            for name, adapter in swapping.list_model_names(model.seat.alone).items()
        }
        around.on_change()

    async def follow_config(self, replan: Replan, applied: list[bytes | None]) -> None:
        """`applied` is what `read_config` gave before the first plan was made."""
        seen, planned_at = applied, time.monotonic()
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            before, seen = seen, read_config(self._project)
            # An editor may be halfway through writing, so the files must read the same twice.
            is_changed = seen != applied and seen == before
            is_due = self.faults and not self.config_fault and time.monotonic() - planned_at > _RETRY_SECONDS
            if (is_changed or is_due) and await self._reload(replan, seen):
                applied, planned_at = seen, time.monotonic()
                if is_changed and not self.config_fault:
                    self._around.history.note("The changed config is in force.")

    async def _reload(self, replan: Replan, seen: list[bytes | None]) -> bool:
        """False if the files changed meanwhile: each entry reads them anew, so the plans may be of different files."""
        models = self.scheduler.models
        running = {name: model.seat for name, model in models.items() if model.engine or model.state == "starting"}
        try:
            seating = await run_in_thread(lambda: replan(running))
            if read_config(self._project) != seen:
                return False
            self.apply(seating)
            self.config_fault = None
        except (SparkserveError, OSError) as error:
            self.config_fault = explain_os_error(error) if isinstance(error, OSError) else error
            self._around.history.note_findings("The old config stays in force", [self.config_fault.finding()])
        return True


def read_config(project: Project) -> list[bytes | None]:
    def read(path: Path) -> bytes | None:
        with contextlib.suppress(OSError):
            return path.read_bytes()
        return None

    return [read(project.config), read(project.lock)]
