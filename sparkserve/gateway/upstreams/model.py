"""An entry with `model`, which sparkserve plans and runs in an engine."""

from collections.abc import Mapping
from typing import Any

from sparkserve.core.plan import Plan
from sparkserve.gateway import tasks
from sparkserve.gateway.bodies import Body
from sparkserve.gateway.dispatcher import Dispatcher
from sparkserve.gateway.engine import EngineRun
from sparkserve.gateway.entries import is_on_disk
from sparkserve.gateway.history import History
from sparkserve.gateway.runs import EngineSetup, Send
from sparkserve.gateway.scheduling.messages import Spec
from sparkserve.gateway.upstreams.base import EntryStatus
from sparkserve.gateway.upstreams.local import LocalUpstream
from sparkserve.sharing import allotting, swap_costs, swapping
from sparkserve.sharing.allotments import Allotment

_USUAL_SEQUENCES = 256
_BATCHES_AHEAD = 4  # for a model that answers in one step, whose engine would otherwise wait for each next batch


class ModelUpstream(LocalUpstream):
    kind = "model"

    def __init__(self, allotment: Allotment, dispatcher: Dispatcher) -> None:
        super().__init__(_build_spec(allotment), dispatcher)
        self.allotment, self._names = allotment, swapping.list_model_names(allotment.alone)

    def create_run(self, setup: EngineSetup, history: History, send: Send) -> EngineRun:
        return EngineRun(self.allotment, setup, history, send)

    def list_names(self) -> Mapping[str, str | None]:
        return self._names

    def require_route(self, route: str, body: Body) -> None:
        tasks.require_route(self.allotment.model.plan, self.name, route, body)

    def describe_model(self, inner_name: str | None) -> dict[str, Any]:
        plan = self.allotment.model.plan
        return super().describe_model(inner_name) | {
            "max_model_len": plan.effective.context,
            "folder": str(plan.facts.checkpoint.snapshot.path),
            "task": plan.facts.checkpoint.task,
            "workload": self.allotment.alone.options.workload,
            "parses_tools": plan.parses_tools,
        }

    def describe_status(self) -> EntryStatus:
        status, model = super().describe_status(), self._dispatcher.scheduler.models.get(self.name)
        allotment = (status.memory_bytes and self._dispatcher.engines[self.name].allotment) or self.allotment
        checkpoint = allotment.model.plan.facts.checkpoint
        status.model, status.task = checkpoint.snapshot.label, checkpoint.task
        status.context = allotment.model.plan.effective.context
        status.hosts = tuple(allotment.model.options.hosts or ())
        status.sleep_level = (
            allotment.level if model and model.footprint.can_sleep and not model.sleep_is_harmful else 0
        )
        return status


def _build_spec(allotment: Allotment) -> Spec:
    return Spec(
        **vars(allotment.footprint),
        least_bytes=allotment.least_bytes,
        resident=allotment.resident,
        ttl=allotment.ttl,
        return_seconds=swap_costs.estimate_cost(allotment).return_seconds,
        is_on_disk=is_on_disk(allotment.model) and not allotment.model.options.image,
        seats=_count_seats(allotment.model.plan),
        launch=allotting.describe_launch(allotment.alone),
    )


def _count_seats(plan: Plan) -> int:
    """Return how many requests the engine is sent at once while keys take turns."""
    running = (plan.effective.sequences or _USUAL_SEQUENCES) * (plan.effective.data_parallel or 1)
    return running if plan.facts.checkpoint.task == "generate" else running * _BATCHES_AHEAD
