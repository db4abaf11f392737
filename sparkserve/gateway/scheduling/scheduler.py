"""The scheduler: it takes an event, and then makes every change that has become possible."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

from sparkserve.gateway.errors import Refusal
from sparkserve.gateway.scheduling import messages
from sparkserve.gateway.scheduling.loading import CHANGING, Loading, list_neighbours
from sparkserve.gateway.scheduling.messages import Admit, Failed, Measure, Refuse, Spec, Ticket
from sparkserve.gateway.scheduling.model import Model, Reaction
from sparkserve.gateway.scheduling.rehearsals import Rehearsals


class Scheduler:
    """It alone changes a model's state. Others may read `models` and `room`."""

    def __init__(self, queue_limit: int, drain_seconds: float) -> None:
        self.models: dict[str | Ticket, Model] = {}  # by name, or a loan by its ticket
        self.room: Mapping[int, int] = {}  # as it was planned
        self._measured: Mapping[int, int] = {}  # the room as it really is, kept while a load waits
        self._is_measuring = False
        self._is_closing = False
        self._owners: dict[Ticket, Model] = {}
        self._rehearsals = Rehearsals()
        self._queue_limit = queue_limit
        self._drain_seconds = drain_seconds

    def handle(self, event: messages.SchedulerEvent, now: float) -> Reaction:
        reaction = Reaction(now)
        self._take_event(event, reaction)
        active = [each for each in self.models.values() if _is_active(each)]
        for model in active:
            self._finish_order(model, reaction)
        evictions = self._load_wanted(active, isinstance(event, messages.Measured), reaction)
        for model in active:
            self._serve_or_unload(model, evictions, active, reaction)
        if any(each.is_removed and each.is_down for each in active):
            self.models = {key: each for key, each in self.models.items() if not (each.is_removed and each.is_down)}
        return reaction

    def _take_event(self, event: messages.SchedulerEvent, reaction: Reaction) -> None:
        match event:
            case messages.Requested(ticket, name, ends_backoff, key):
                if model := self._find_model(ticket, name, reaction):
                    if ends_backoff:  # the owner may have mended the cause
                        model.retry_at = reaction.now
                    model.enqueue(ticket, key, self._queue_limit, reaction)
            case messages.Left(ticket):
                if model := self._owners.pop(ticket, None):
                    model.release(ticket, reaction)
                    if model.is_loan:
                        self.models.pop(ticket, None)
            case messages.UnloadOrdered(ticket, name, restarts):
                if model := self._find_model(ticket, name, reaction):
                    _order_unload(model, ticket, restarts, reaction)
            case messages.Borrowed(ticket, _) if self._is_closing:
                reaction.effects.append(Refuse(ticket, _explain_closing()))
            case messages.Borrowed(ticket, wanted):
                spec = Spec(**asdict(wanted), resident=True)
                self.models[ticket] = self._owners[ticket] = loan = Model(spec, spec, is_loan=True)
                loan.enqueue(ticket, None, self._queue_limit, reaction)
            case messages.Measured(room):
                self._measured, self._is_measuring = {**self._measured, **room}, False
            case messages.Rehearsed():
                self._rehearsals.running = None
            case messages.Configured(room, specs) if not self._is_closing:
                self._configure(room, specs, reaction)
            case messages.Closing(drain_seconds):
                self._is_closing, self._drain_seconds = True, min(drain_seconds, self._drain_seconds)
                for model in self.models.values():
                    model.remove(_explain_closing(), reaction)
                self.models = {key: model for key, model in self.models.items() if not model.is_loan}
            case messages.EngineEvent(name) if name in self.models:
                self._take_engine_event(self.models[name], event, reaction)

    def _take_engine_event(self, model: Model, event: messages.EngineEvent, reaction: Reaction) -> None:
        """Take an engine's event, unless a stop has overtaken it."""
        neighbours = list_neighbours(model, list(self.models.values()))
        match event, model.state:
            case messages.Downloaded(), "downloading":
                model.is_downloaded = True
                model.enter("stopped", reaction)
            case messages.RehearsalDue(), "downloading":
                self._rehearsals.due.append(model)
            case messages.Profiling(is_on=True), "starting" if any(each.state in CHANGING for each in neighbours):
                model.was_disturbed = True
                model.enter("stopping", reaction)
            case messages.Profiling(is_on=is_on), "starting":
                model.is_profiling = is_on
            case messages.Ready(can_sleep=can_sleep), "starting" | "waking":
                model.become_ready(can_sleep, reaction)
            case messages.Asleep(), "sleeping":
                model.held_bytes = model.running.asleep_bytes
                model.enter("asleep", reaction)
            case messages.SleepFailed(error=error), "sleeping" | "waking":
                model.sleep_is_harmful, model.failure = True, error
                reaction.effects.append(Failed(model.name, error))
                model.enter("stopping", reaction)
            case messages.Broke(), "ready" | "sleeping" | "waking":
                model.preloads |= model.state == "ready"
                model.enter("stopping", reaction)
            case messages.Ended(is_out_of_memory=True), "starting" if not model.ran_out_of_memory and any(
                each.is_evictable for each in neighbours
            ):
                model.ran_out_of_memory, model.held_bytes = True, 0
                model.enter("stopped", reaction)
            case messages.Ended(error=error), _ if not model.is_down:
                model.end(error, reaction)

    def _find_model(self, ticket: Ticket, name: str, reaction: Reaction) -> Model | None:
        """Return the model that a ticket is for, or refuse the ticket."""
        if (model := self.models.get(name)) and not model.is_removed:
            self._owners[ticket] = model
            return model
        reaction.effects.append(Refuse(ticket, _explain_closing() if self._is_closing else _explain_removal(name)))
        return None

    def _configure(self, room: Mapping[int, int], specs: Sequence[Spec], reaction: Reaction) -> None:
        self.room, names = room, {spec.name for spec in specs}
        for model in self.models.values():
            if model.name not in names and not model.is_loan:
                model.remove(_explain_removal(model.name), reaction)
        for spec in specs:
            new = Model(spec, spec, preloads=spec.resident, return_seconds=spec.return_seconds)
            self.models.setdefault(spec.name, new).take_spec(spec)

    def _finish_order(self, model: Model, reaction: Reaction) -> None:
        if model.is_down or (model.state == "asleep" and model.order == "unload"):
            reaction.effects += map(Admit, model.unloaders)
            model.unloaders.clear()
            model.order = None

    def _load_wanted(self, active: Sequence[Model], is_measured: bool, reaction: Reaction) -> dict[str, bool]:
        """Begin the loads that can begin, and return the evictions that others wait for."""
        room = {gpu: min(count, self._measured.get(gpu, count)) for gpu, count in self.room.items()}
        loading = Loading(active, room, is_measured, reaction)
        if not (wanted := loading.list_wanted()):
            self._measured = {}
        self._rehearsals.advance(active, room, bool(wanted), reaction)
        for model in () if self._rehearsals.running else wanted:
            loading.advance(model)
        if loading.wants_measuring and not self._is_measuring:
            self._is_measuring = True
            # What a model in mid-change really holds is not known, so its GPUs keep their last figure.
            steady = room.keys() - {gpu for each in active if each.state in CHANGING for gpu in each.running.gpus}
            held = {gpu: sum(each.held_bytes for each in active if gpu in each.running.gpus) for gpu in steady}
            reaction.effects.append(Measure(held))
        return loading.evictions

    def _serve_or_unload(
        self, model: Model, evictions: Mapping[str, bool], active: Sequence[Model], reaction: Reaction
    ) -> None:
        is_evicted = model.name in evictions and not model.is_loan
        is_leaving = is_evicted or bool(model.order) or model.has_expired(reaction)
        if model.state == "ready" and not is_leaving:
            model.draining_since = None
            model.admit_waiting(reaction)
        elif model.state in ("downloading", "starting") and is_leaving:
            model.preloads &= bool(model.order)
            model.enter("stopping", reaction)
        elif model.state in ("ready", "asleep") and is_leaving:
            self._drain(model, reaction)
            if not model.in_flight and not any(each.is_profiling for each in list_neighbours(model, active)):
                stops = model.order == "stop" or (is_evicted and evictions[model.name]) or not model.running.can_sleep
                if stops or model.state == "ready":
                    model.enter("stopping" if stops else "sleeping", reaction)
        else:
            model.draining_since = None

    def _drain(self, model: Model, reaction: Reaction) -> None:
        if model.draining_since is None:
            model.draining_since = model.yielded_at = reaction.now
        if model.in_flight and reaction.has_reached(model.draining_since + self._drain_seconds):
            message = f"{model.name} was to be unloaded, and this request still ran after {self._drain_seconds:.0f} s."
            model.cut_in_flight(Refusal(503, "drain-timeout", f"{message} Send it again."), reaction)


def _is_active(model: Model) -> bool:
    return bool(model.state != "stopped" or model.waiting or model.preloads or model.order)


def _order_unload(model: Model, ticket: Ticket, restarts: bool, reaction: Reaction) -> None:
    """Order a model out of memory. That cancels its start, and ends its restarts after a failure."""
    model.unloaders.add(ticket)
    model.order, model.preloads = "stop" if restarts else model.order or "unload", False
    if not restarts and (model.is_down or model.state in ("downloading", "starting")):
        model.refuse_waiting(Refusal(503, "stopped", f"{model.name} was unloaded before it was ready."), reaction)
    if model.state == "failed":
        model.enter("stopped", reaction)


def _explain_closing() -> Refusal:
    return Refusal(503, "stopped", "The gateway is stopping.", retry_seconds=1)


def _explain_removal(name: str) -> Refusal:
    return Refusal(404, "model_not_found", f"{name} is no longer served.")
