"""Lays results out as bar charts, for the HTML page to draw."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from sparkserve.bench.sweep import Cell

_TITLES = {
    "decode_tok_s": "Decode, tok/s for each stream",
    "output_tok_s": "Output, tok/s in total",
    "ttft_s": "Time to first token, seconds",
    "prefill_total_tok_s": "Prefill, tok/s in total",
}


@dataclass(frozen=True)
class Bar:
    group: str
    model: str
    value: float
    spread: float


@dataclass(frozen=True)
class Plot:
    title: str
    bars: tuple[Bar, ...]

    def percent(self, value: float) -> str:
        """Return a value as a percentage of the plot's width, on a scale that starts at zero."""
        return f"{max(value, 0) / (max(bar.value + bar.spread for bar in self.bars) or 1):.2%}"

    @property
    def groups(self) -> dict[str, list[Bar]]:
        return {bar.group: [each for each in self.bars if each.group == bar.group] for bar in self.bars}


def lay_out_plots(results: Sequence[Mapping[str, Any]], scores: Sequence[Mapping[str, Any]]) -> Iterator[Plot]:
    for figure, title in _TITLES.items():
        measured = [row for row in results if row[figure] is not None]
        if bars := [Bar(str(read_cell(row)), row["model"], row[figure], row[f"{figure}_sd"] or 0) for row in measured]:
            yield Plot(title, tuple(bars))
    if bars := [Bar(f"{row['task']} {row['metric']}", row["model"], row["score"], row["error"] or 0) for row in scores]:
        yield Plot("Scores", tuple(bars))


def read_cell(row: Mapping[str, Any]) -> Cell:
    return Cell(**{field.name: row[field.name] for field in fields(Cell) if field.name in row})
