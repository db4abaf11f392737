"""Loads the models that are wanted, the longest waited for first, and chooses whom they evict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from sparkserve.core.units import size
from sparkserve.gateway.errors import Refusal
from sparkserve.gateway.scheduling.messages import Spec
from sparkserve.gateway.scheduling.model import Model, Reaction
from sparkserve.sharing.evictions import choose_evictions, subtract_memory

CHANGING = ("starting", "sleeping", "waking", "stopping")
_NO_MEMORY_RETRY_SECONDS = 10


@dataclass
class Loading:
    """One pass over the models that wait to be loaded."""

    models: Sequence[Model]
    room: Mapping[int, int]
    is_measured: bool  # `room` has just been measured, which a load or a refusal needs
    reaction: Reaction
    wants_measuring: bool = False
    evictions: dict[str, bool] = field(default_factory=dict)  # to begin now, as choose_evictions gives them
    _first_in_line: list[tuple[Spec, dict[str, bool]]] = field(default_factory=list)  # each with whom it will evict

    def list_wanted(self) -> list[Model]:
        wanted = []
        for model in self.models:
            is_due = (model.waiting or model.preloads) and (model.is_down or model.state == "asleep")
            if not is_due or model.order or not self.reaction.has_reached(model.retry_at):
                continue
            if model.is_down and not (model.spec.is_on_disk or model.is_downloaded):
                model.enter(
                    "downloading", self.reaction
                )  # that takes no memory, so it neither waits nor holds anyone up
            else:
                wanted.append(model)
        return sorted(wanted, key=self._rank_wanted)

    def advance(self, model: Model) -> None:
        """Take the next step towards loading a model, if it can be taken now."""
        neighbours = list_neighbours(model, self.models)
        room = subtract_memory(self.room, [(n.running, n.held_bytes) for n in neighbours if not n.is_evictable])
        full = model.footprint
        newcomer = replace(full, awake_bytes=min(full.awake_bytes, *(room.get(gpu, 0) for gpu in full.gpus)))
        if newcomer.awake_bytes < (full.awake_bytes if model.state == "asleep" else full.least_bytes):
            if self._require_measuring():
                self._give_up(model, newcomer.awake_bytes, neighbours)
            return
        victims = _choose_victims(model, newcomer, room, neighbours)
        if victims and not model.is_wanted:  # a restart that nobody waits for takes no one's place
            model.preloads = False
            return
        ahead = [(first, evicts) for first, evicts in self._first_in_line if set(first.gpus) & set(full.gpus)]
        if ahead and (victims or not _leaves_room_for(ahead, model, newcomer, room, neighbours)):
            return
        if victims:
            self._evict(model, victims, neighbours)
        elif self._can_begin(model, newcomer, neighbours) and self._require_measuring():
            model.load(newcomer.awake_bytes, self.reaction)
            return
        if not ahead:
            self._first_in_line.append((newcomer, victims))

    def _rank_wanted(self, model: Model) -> tuple[float, float]:
        """Rank by the longest wait. Requests that were left over from a model's last turn wait from its end."""
        return max(next(iter(model.waiting.values()), self.reaction.now), model.yielded_at), model.yielded_at

    def _require_measuring(self) -> bool:
        self.wants_measuring = not self.is_measured
        return self.is_measured

    def _give_up(self, model: Model, left_bytes: int, neighbours: Sequence[Model]) -> None:
        """Deal with a model for which no eviction frees enough. A sleeper is stopped, since a start can take less."""
        if model.state == "asleep":
            model.order = "stop"
            return
        holders = ", ".join(each.name for each in neighbours if each.is_loan) or "another program"
        message = (
            f"{model.name} needs {size(model.spec.least_bytes)}, and {holders} leaves {size(max(left_bytes, 0))}. "
            "Try again once that has ended."
        )
        model.refuse_waiting(Refusal(503, "no-memory", message, retry_seconds=_NO_MEMORY_RETRY_SECONDS), self.reaction)
        model.preloads = model.spec.resident
        model.retry_at = self.reaction.now + (_NO_MEMORY_RETRY_SECONDS if model.preloads else 0)
        self.reaction.has_reached(model.retry_at)

    def _evict(self, model: Model, victims: Mapping[str, bool], neighbours: Sequence[Model]) -> None:
        chosen = [each for each in neighbours if each.name in victims and not each.is_loan]
        is_early = any(each not in chosen for each in self._list_starts_in_the_way(model, neighbours))
        if is_early and all(each.draining_since is None for each in chosen):
            return
        if all(each.has_had_its_turn(self.reaction) for each in chosen):
            self.evictions |= victims
            model.evicted = tuple(dict.fromkeys((*model.evicted, *victims)))

    def _can_begin(self, model: Model, newcomer: Spec, neighbours: Sequence[Model]) -> bool:
        if self._list_starts_in_the_way(model, neighbours):
            return False
        if model.state != "asleep":  # its engine is about to measure the free memory
            return not any(each.state in CHANGING for each in neighbours)
        left = subtract_memory(self.room, [(each.running, each.held_bytes) for each in neighbours])
        return all(left[gpu] >= newcomer.awake_bytes for gpu in newcomer.gpus)

    def _list_starts_in_the_way(self, model: Model, neighbours: Sequence[Model]) -> list[Model]:
        """List the starts that a load must wait for: any, for a start; one that profiles its GPUs, for a wake."""
        if model.state == "asleep":
            return [each for each in neighbours if each.is_profiling]
        return [each for each in self.models if each.state == "starting"]


def list_neighbours(model: Model, models: Sequence[Model]) -> list[Model]:
    """List the other models that hold memory on a model's GPUs."""
    gpus = set(model.footprint.gpus)
    return [each for each in models if each.held_bytes and each is not model and gpus & set(each.running.gpus)]


def _choose_victims(
    model: Model, newcomer: Spec, room: Mapping[int, int], neighbours: Sequence[Model]
) -> dict[str, bool]:
    """Choose whom to evict once the sleeps and stops that have begun are done."""
    staying = [each for each in neighbours if each.is_evictable and each.state != "stopping"]
    if model.ran_out_of_memory or newcomer.runs_alone:
        return {each.name: True for each in staying}
    awake, asleep = [], []
    for each in sorted(staying, key=_rank_victim):
        if each.state in ("sleeping", "asleep"):
            asleep.append(each.running)
        else:
            awake.append(replace(each.running, can_sleep=False) if each.state == "starting" else each.running)
    loners = {each.name: True for each in staying if each.running.runs_alone}
    return choose_evictions(room, newcomer, awake, asleep) | loners


def _rank_victim(model: Model) -> tuple[bool, bool, float]:
    """Rank idle models before busy ones, and by their last use. One that is draining stays the first choice."""
    return model.draining_since is None, bool(model.in_flight or model.waiting), model.last_used


def _leaves_room_for(
    ahead: Sequence[tuple[Spec, Mapping[str, bool]]],
    model: Model,
    newcomer: Spec,
    room: Mapping[int, int],
    neighbours: Sequence[Model],
) -> bool:
    """Return True if a model can go first without costing those ahead of it one more eviction."""
    left = subtract_memory(room, [(first, first.awake_bytes) for first, _ in ahead])
    planned = {name: stops for _, evicts in ahead for name, stops in evicts.items()}
    fits = all(left[gpu] >= newcomer.awake_bytes for gpu in newcomer.gpus)
    return fits and _choose_victims(model, newcomer, left, neighbours).items() <= planned.items()
