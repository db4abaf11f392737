"""Decides which model is loaded when. It makes one change at a time, since a starting engine measures the free memory.

A model that must give way first finishes its turn. Then it drains: new requests for it wait, and those in flight end.
"""

import asyncio
import contextlib
import time
from collections.abc import Mapping, Sequence

from sparkserve.gateway.errors import Refusal
from sparkserve.gateway.history import History, Swap
from sparkserve.gateway.models import Model
from sparkserve.sharing.evictions import Eviction, choose_evictions

_BUSY_TICK_SECONDS = 0.02
_IDLE_TICK_SECONDS = 0.5
_TURN_FACTOR = 4  # so that busy models spend most of their time serving, and not swapping
_SHORTEST_TURN_SECONDS, _LONGEST_TURN_SECONDS = 2, 120
_SHORTEST_LULL_SECONDS, _LONGEST_LULL_SECONDS = 0.05, 2


class Scheduler:
    def __init__(self, history: History) -> None:
        self.models: dict[str, Model] = {}
        self.retired: list[Model] = []  # their entries are gone, and their engines not yet
        self.room: Mapping[int, int] = {}
        self._history = history
        self._changed = asyncio.Event()

    def notice_change(self) -> None:
        self._changed.set()

    async def run(self) -> None:
        while True:
            self._changed.clear()
            if await self._take_step():
                continue
            is_busy = any(model.queued and model.state != "failed" for model in self.models.values())
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_BUSY_TICK_SECONDS if is_busy else _IDLE_TICK_SECONDS):
                    await self._changed.wait()

    def retire(self, name: str) -> None:
        model = self.models.pop(name)
        model.order, model.preloads = "stop", False
        model.refuse_waiting(Refusal(404, "model_not_found", f"{name} is no longer served."))
        self.retired.append(model)

    async def _take_step(self) -> bool:
        """False if nothing can be done yet."""
        self.retired = [model for model in self.retired if model.engine]
        everyone = {model.name: model for model in self.retired} | self.models
        leaving = [model for model in (*self.retired, *self.models.values()) if _is_leaving(model)]
        if drained := next((model for model in leaving if not model.in_flight), None):
            self._drain(leaving)
            order, drained.order = drained.order, None
            await drained.give_way(stop=order == "stop")
            return True

        draining, is_first = list(leaving), True
        for model in self._list_wanted():
            evictions = self._choose_evictions(model, everyone)
            victims = [everyone[step.name] for step in evictions]
            if victims and model.state == "failed" and not model.queued and not model.seat.resident:
                model.preloads = False  # a restart that nobody waits for takes no one's place
                continue
            if victims and not is_first:  # it must not overtake a model that has waited longer
                continue
            is_first = False
            if all(map(_has_had_its_turn, victims)):
                draining += victims
                if not any(victim.in_flight or victim.state == "stopping" for victim in victims):
                    self._drain([*leaving, *victims])
                    await self._swap(model, evictions, everyone)
                    return True
        self._drain(draining)
        return False

    def _list_wanted(self) -> list[Model]:
        """The models that are due to be made ready, the one that has been waited for longest first."""
        now, wanted = time.monotonic(), []
        for model in self.models.values():
            is_down = model.state in ("stopped", "failed", "asleep")
            if not is_down or not (model.queued or model.preloads) or now < model.retry_at:
                continue
            if any(old.name == model.name for old in self.retired):
                continue
            if model.engine or model.is_provided:
                wanted.append(model)
            else:
                model.provide()
        return sorted(wanted, key=lambda model: model.waiting_since or now)

    def _choose_evictions(self, newcomer: Model, everyone: Mapping[str, Model]) -> list[Eviction]:
        loaded = [model for model in everyone.values() if model.engine and model is not newcomer]
        # One that is already draining stays the choice, or two busy models would take turns and neither would drain.
        loaded.sort(key=lambda model: (not model.draining, bool(model.in_flight), model.last_used))
        awake = [model.held_seat for model in loaded if model.state != "asleep"]
        asleep = [model.held_seat for model in loaded if model.state == "asleep"]
        return choose_evictions(self.room, newcomer.held_seat, awake, asleep)

    def _drain(self, chosen: Sequence[Model]) -> None:
        for model in (*self.retired, *self.models.values()):
            model.draining = model in chosen
            model.admit()

    async def _swap(self, model: Model, evictions: Sequence[Eviction], everyone: Mapping[str, Model]) -> None:
        began, by = time.monotonic(), "wake" if model.engine else "start"
        await asyncio.gather(*(everyone[step.name].give_way(stop=step.stops) for step in evictions))
        await model.ensure_ready()
        if model.state == "ready":
            names = tuple(step.name for step in evictions)
            self._history.note_swap(Swap(time.time(), model.name, by, names, time.monotonic() - began))


def _is_leaving(model: Model) -> bool:
    """It was told to, or its ttl has run out."""
    if not model.engine:
        model.order = None
    ttl = model.seat.ttl
    is_idle = model.state == "ready" and not model.in_flight and not model.queued
    return bool(model.order or (ttl and is_idle and time.monotonic() - model.last_used > ttl))


def _has_had_its_turn(model: Model) -> bool:
    """A busy model keeps the memory for a few times as long as its return takes. An idle one yields at once."""
    if model.state != "ready" or model.draining:
        return True
    now = time.monotonic()
    turn = min(max(_TURN_FACTOR * model.return_seconds, _SHORTEST_TURN_SECONDS), _LONGEST_TURN_SECONDS)
    # A client that sends its next request at once has not gone idle.
    lull = min(max(model.return_seconds / 20, _SHORTEST_LULL_SECONDS), _LONGEST_LULL_SECONDS)
    return now - model.ready_since > turn or (not model.in_flight and now - model.last_used > lull)
