"""The gateway's state as one document, and the same figures for Prometheus."""

from collections.abc import Iterator, Mapping
from typing import Any, get_args

import msgspec
from msgspec.structs import asdict
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from sparkserve.core.errors import SparkserveError
from sparkserve.core.finding import SCHEMA
from sparkserve.core.version import __version__
from sparkserve.gateway.dispatcher import Dispatcher
from sparkserve.gateway.history import History
from sparkserve.gateway.roster import Roster
from sparkserve.gateway.scheduling.messages import State
from sparkserve.gateway.upstreams.base import Upstream
from sparkserve.gateway.usage.recorder import Recorder

# By the key of a model's status: its metric, and what that says.
_GAUGES = {
    "memory_bytes": "What its plan takes now, per GPU.",
    "in_flight": "Requests that its engine is answering.",
    "queued": "Requests that wait for it to be ready, or for a seat.",
    "tokens_per_second": "Tokens a second, of late: those out, or those in for a model that writes none.",
}
_COUNTERS = {
    "requests": "Requests for it.",
    "tokens": "Output tokens.",
    "swaps": "Times that it was started or woken.",
    "failures": "Times that it failed to start, died or hung.",
}


def describe_gateway(
    roster: Roster, dispatcher: Dispatcher, recorder: Recorder, measured: Mapping[str, int]
) -> dict[str, Any]:
    """Return the status. `measured` has the bytes that each running engine was found to hold."""
    return {
        "schema": SCHEMA,
        "version": __version__,
        "gpus": [{"index": gpu, "room_bytes": room} for gpu, room in dispatcher.scheduler.room.items()],
        "models": [
            _describe_entry(each, dispatcher.history, recorder, measured.get(each.name)) for each in roster.upstreams
        ],
        "presets": msgspec.to_builtins(roster.presets),
        "faults": [{"name": name} | error.finding().as_json() for name, error in roster.faults.items()],
        "config_fault": _describe_error(roster.config_fault),
        "swaps": [{"at": at} | asdict(swap) for at, swap in reversed(dispatcher.history.swaps)],
    }


def format_metrics(status: dict[str, Any], requests: Collector) -> bytes:
    registry = CollectorRegistry()
    registry.register(_StatusCollector(status))
    registry.register(requests)
    return generate_latest(registry)


def _describe_entry(
    upstream: Upstream, history: History, recorder: Recorder, measured_bytes: int | None
) -> dict[str, Any]:
    name, status = upstream.name, upstream.describe_status()
    counts = {
        "tokens_per_second": round(recorder.throughputs[name].measure(is_busy=bool(status.in_flight)), 1),
        "requests": history.request_counts[name],
        "tokens": recorder.tallies.sum_tokens("output_tokens", name),
        "input_tokens": recorder.tallies.sum_tokens("input_tokens", name),
        "swaps": history.swap_counts[name],
        "failures": history.failure_counts[name],
    }
    own = {"name": name, "kind": upstream.kind, "names": list(upstream.list_names())}
    return own | asdict(status) | {"measured_bytes": measured_bytes if status.memory_bytes else None} | counts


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
