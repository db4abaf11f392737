"""Lends idle memory to a model that downloads, for a start on dummy weights, and takes it back before any load."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from sparkserve.gateway.scheduling.loading import CHANGING
from sparkserve.gateway.scheduling.messages import EndRehearsal, Rehearse
from sparkserve.gateway.scheduling.model import Model, Reaction
from sparkserve.sharing.evictions import subtract_memory


@dataclass
class Rehearsals:
    due: list[Model] = field(default_factory=list)
    running: str | None = None  # the name of its model, until its memory is back
    _is_ending: bool = False

    def advance(self, models: Sequence[Model], room: Mapping[int, int], has_loads: bool, reaction: Reaction) -> None:
        """End the rehearsal if a model waits to be loaded, or else begin one that needs no eviction."""
        if self.running:
            if has_loads and not self._is_ending:
                self._is_ending = True
                reaction.effects.append(EndRehearsal(self.running))
        elif self.due:
            self.due = [each for each in self.due if each.state == "downloading" and not each.order]
            is_quiet = not has_loads and not any(each.state in CHANGING for each in models)
            if is_quiet and (model := next((each for each in self.due if _fits(each, models, room)), None)):
                self.due.remove(model)
                self.running, self._is_ending = model.name, False
                reaction.effects.append(Rehearse(model.name))


def _fits(model: Model, models: Sequence[Model], room: Mapping[int, int]) -> bool:
    spec = model.spec
    left = subtract_memory(room, [(each.running, each.held_bytes) for each in models if each.held_bytes])
    return all(left.get(gpu, 0) >= spec.awake_bytes for gpu in spec.gpus)
