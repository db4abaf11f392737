"""The gateway's state as one document, and the same figures for Prometheus."""

import time
from collections.abc import Iterator
from typing import Any, get_args

from msgspec.structs import asdict
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from sparkserve.core.errors import SparkserveError
from sparkserve.core.finding import SCHEMA
from sparkserve.core.version import __version__
from sparkserve.gateway.dispatcher import Dispatcher
from sparkserve.gateway.roster import Roster
from sparkserve.gateway.scheduling.messages import State
from sparkserve.runtime.keeper import log_writer
from sparkserve.store import servers

_TAIL_BYTES = 4000
# By the key of a model's status: its metric, and what that says.
_GAUGES = {
    "memory_bytes": "What its plan takes now, per GPU.",
    "in_flight": "Requests that its engine is answering.",
    "queued": "Requests that wait for it to be ready.",
    "tokens_per_second": "Output tokens a second, of late.",
}
_COUNTERS = {
    "requests": "Requests for it.",
    "tokens": "Output tokens.",
    "swaps": "Times that it was started or woken.",
    "failures": "Times that it failed to start, died or hung.",
}


def describe_gateway(roster: Roster, dispatcher: Dispatcher) -> dict[str, Any]:
    names: dict[str, list[str]] = {
        name: [] for name in dispatcher.division.allotments if name in dispatcher.scheduler.models
    }
    for name, (allotment, _) in roster.names.items():
        names.get(allotment.name, []).append(name)
    return {
        "schema": SCHEMA,
        "version": __version__,
        "gpus": [{"index": gpu, "room_bytes": room} for gpu, room in dispatcher.scheduler.room.items()],
        "models": [_describe_model(name, others, dispatcher) for name, others in names.items()],
        "faults": [{"name": name} | error.finding().as_json() for name, error in roster.faults.items()],
        "config_fault": _describe_error(roster.config_fault),
        "swaps": [{"at": at} | asdict(swap) for at, swap in reversed(dispatcher.history.swaps)],
    }


def format_metrics(status: dict[str, Any]) -> bytes:
    registry = CollectorRegistry()
    registry.register(_StatusCollector(status))
    return generate_latest(registry)


def _describe_model(name: str, names: list[str], dispatcher: Dispatcher) -> dict[str, Any]:
    model, history, engine = dispatcher.scheduler.models[name], dispatcher.history, dispatcher.engines.get(name)
    allotment = engine.allotment if engine and model.held_bytes else dispatcher.division.allotments[name]
    tail = log_writer.read_tail(servers.locate_log(name), _TAIL_BYTES).decode(errors="replace")
    return {
        "name": name,
        "names": names,
        "state": model.state,
        "phase": engine.phase if engine and model.state in ("downloading", "starting") else "",
        "draining": model.draining_since is not None and model.state == "ready",
        "resident": model.spec.resident,
        "sleep_level": allotment.level if model.footprint.can_sleep and not model.sleep_is_harmful else 0,
        "ttl": model.spec.ttl,
        "context": allotment.model.plan.effective.context,
        "gpus": allotment.gpus,
        "memory_bytes": model.held_bytes,
        "in_flight": len(model.in_flight),
        "queued": len(model.waiting),
        "tokens_per_second": round(history.usage[name].measure_rate(), 1),
        "requests": history.usage[name].requests,
        "tokens": history.usage[name].tokens,
        "swaps": history.swap_counts[name],
        "failures": history.failure_counts[name],
        "last_failure": _describe_error(model.failure),
        "retry_seconds": round(max(model.retry_at - time.monotonic(), 0)),
        "log_tail": tail.partition("\n")[2] if len(tail) > _TAIL_BYTES - 100 else tail,
    }


def _describe_error(error: SparkserveError | None) -> dict[str, Any] | None:
    return error.finding().as_json() if error else None


class _StatusCollector(Collector):
    def __init__(self, status: dict[str, Any]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        models = self._status["models"]
        for family, texts in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for key, text in texts.items():
                metric = family(f"sparkserve_model_{key}", text, labels=["model"])
                for model in models:
                    metric.add_metric([model["name"]], model[key])
                yield metric
        states = GaugeMetricFamily(
            "sparkserve_model_state", "1 for the state that it is in.", labels=["model", "state"]
        )
        for model in models:
            for state in get_args(State):
                states.add_metric([model["name"], state], state == model["state"])
        room = GaugeMetricFamily("sparkserve_room_bytes", "The memory that models may take.", labels=["gpu"])
        for gpu in self._status["gpus"]:
            room.add_metric([str(gpu["index"])], gpu["room_bytes"])
        faults = len(self._status["faults"]) + (1 if self._status["config_fault"] else 0)
        yield from (states, room, GaugeMetricFamily("sparkserve_config_faults", "Faults in the config.", faults))
