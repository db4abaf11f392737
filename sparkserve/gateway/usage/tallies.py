"""The counts and latencies of the requests since the gateway started, for Prometheus.

They are plain numbers until they are asked for, since the library's own counters take a lock at each request.
"""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from sparkserve.store.usage import RequestRow

_BOUNDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 600)
# By the field of a row: its metric, and what that says.
_TOKENS = {
    "input_tokens": "Tokens in, the cached ones included.",
    "cached_tokens": "Tokens in that the engine had cached.",
    "output_tokens": "Tokens out.",
}
_LATENCIES = {
    "wait_seconds": "The wait for a model to load, and for a seat.",
    "first_token_seconds": "From the end of the wait to a stream's first token.",
    "seconds": "From the end of the wait to the end of the answer.",
}


class _Histogram:
    def __init__(self) -> None:
        self.counts, self.total = [0] * (len(_BOUNDS) + 1), 0.0


class Tallies(Collector):
    def __init__(self) -> None:
        self._requests: Counter[tuple[str, str, int]] = Counter()  # by key, model and status
        self._tokens: Counter[tuple[str, str, str]] = Counter()  # by field, key and model
        self._latencies: defaultdict[tuple[str, str], _Histogram] = defaultdict(_Histogram)  # by field and model

    def add(self, row: RequestRow) -> None:
        self._requests[row.key, row.model, row.status] += 1
        for field in _TOKENS:
            if count := getattr(row, field):
                self._tokens[field, row.key, row.model] += count
        for field in _LATENCIES if row.seconds else ():
            if (seconds := getattr(row, field)) is not None:
                histogram = self._latencies[field, row.model]
                histogram.counts[bisect.bisect_left(_BOUNDS, seconds)] += 1
                histogram.total += seconds

    def sum_tokens(self, field: str, model: str) -> int:
        return sum(count for (kind, _, name), count in self._tokens.items() if (kind, name) == (field, model))

    def collect(self) -> Iterator[Metric]:
        requests = CounterMetricFamily(
            "sparkserve_requests", "Requests that have ended.", labels=["key", "model", "status"]
        )
        for labels, count in self._requests.items():
            requests.add_metric([*map(str, labels)], count)
        tokens = {
            field: CounterMetricFamily(f"sparkserve_{field}", text, labels=["key", "model"])
            for field, text in _TOKENS.items()
        }
        for (field, key, model), count in self._tokens.items():
            tokens[field].add_metric([key, model], count)
        latencies = {
            field: HistogramMetricFamily(f"sparkserve_request_{field}", text, labels=["model"])
            for field, text in _LATENCIES.items()
        }
        for (field, model), histogram in self._latencies.items():
            buckets = zip([*map(str, map(float, _BOUNDS)), "+Inf"], itertools.accumulate(histogram.counts), strict=True)
            latencies[field].add_metric([model], list(buckets), histogram.total)
        yield from (requests, *tokens.values(), *latencies.values())
