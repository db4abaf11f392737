"""Reads a server's Prometheus metrics, whichever engine wrote them."""

import math
import re
from dataclasses import dataclass

from sparkserve.core.traits import MetricNames
from sparkserve.engines import registry


@dataclass(frozen=True)
class Metrics:
    text: str = ""  # in Prometheus's format

    def measure_acceptance(self, before: "Metrics", fewest_drafts: int = 1) -> float | None:
        """Return the mean tokens that a speculative step yielded since `before`, or None with too few drafts."""
        for names in _list_metric_names():
            drafts, accepted = (
                sum(self._read_values(name)) - sum(before._read_values(name))
                for name in (names.drafts, names.accepted_tokens)
            )
            if drafts >= fewest_drafts:
                return 1 + accepted / drafts
            if gauge := max(self._read_values(names.acceptance), default=0):  # each rank reports it
                return gauge
        return None

    @property
    def pool_tokens(self) -> int | None:
        return next(filter(None, map(self._read_pool, _list_metric_names())), None)

    @property
    def block_tokens(self) -> int | None:
        labels = (self._read_pool_labels(names) for names in _list_metric_names() if names.pool_labels)
        return next(filter(None, (each.get("block_size") for each in labels)), None)

    @property
    def prefix_hits(self) -> float | None:
        """Return the tokens found in the prefix cache so far, or None if they are not counted."""
        found = [value for names in _list_metric_names() for value in self._read_values(names.prefix_hits)]
        return sum(found) if found else None

    @property
    def counts_drafts(self) -> bool:
        return any(self._read_values(names.drafts) for names in _list_metric_names())

    def _read_pool(self, names: MetricNames) -> int:
        if not names.pool_labels:
            return int(max(self._read_values(names.pool), default=0))
        labels = self._read_pool_labels(names)
        return next(filter(None, (math.prod(labels.get(name, 0) for name in group) for group in names.pool_labels)), 0)

    def _read_pool_labels(self, names: MetricNames) -> dict[str, int]:
        line = next((line for line in self.text.splitlines() if line.startswith(names.pool)), "")
        return {name: int(value) for name, value in re.findall(r'(\w+)="(\d+)"', line)}

    def _read_values(self, name: str) -> list[float]:
        found = re.findall(rf"^{name}(?:\{{.*\}})? (\d+\.?\d*(?:e[+-]?\d+)?)$", self.text, re.MULTILINE)
        return list(map(float, found)) if name else []


def _list_metric_names() -> list[MetricNames]:
    """List each engine's metric names, without repeats: an engine from a plug-in may share another's."""
    return list(dict.fromkeys(traits.metrics for traits in registry.list_traits()))
