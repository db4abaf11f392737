"""Puts a server under load, one cell of a sweep at a time."""

import itertools
import random
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sparkserve.bench import noise, prompts, traffic
from sparkserve.bench.endpoint import Endpoint, Timing
from sparkserve.bench.sweep import Cell, Sweep
from sparkserve.bench.traffic import Session, Turn
from sparkserve.core.errors import SparkserveError
from sparkserve.core.finding import Finding
from sparkserve.startup import plan_vs_log

FIGURES = ("ttft_s", "prefill_tok_s", "prefill_total_tok_s", "decode_tok_s", "decode_total_tok_s", "output_tok_s")
_WARM_UP_TOKENS = 16
_UNSTEADY_SHARE, _UNSTEADY_SECONDS = 0.1, 0.5


@dataclass(frozen=True)
class CellResult:
    cell: Cell
    rounds: tuple[tuple[Timing, ...], ...]  # the requests of all streams, which began at once
    draft_acceptance: float | None = None
    client_load: float = 0  # of one core
    copied_share: float | None = None  # of the answers, from their prompts

    def values(self, figure: str) -> list[float]:
        """Return a figure's value in each round that has one."""
        found = (_compute_figures(timings, self.cell)[figure] for timings in self.rounds)
        return [value for value in found if value is not None]

    def average_tokens(self, kind: str) -> float:
        return statistics.fmean(getattr(timing, kind) for timings in self.rounds for timing in timings)

    @property
    def is_unsteady(self) -> bool:
        """Return True if one round was much slower than another, and no draft can explain it."""
        rates = self.values("output_tok_s")
        if not rates or self.draft_acceptance:
            return False
        tokens = self.cell.streams * self.cell.turns * self.average_tokens("output_tokens")
        lost, seconds = 1 - min(rates) / max(rates), tokens / min(rates)
        return lost > _UNSTEADY_SHARE and lost * seconds > _UNSTEADY_SECONDS

    def row(self, ceiling: float | None) -> dict[str, Any]:
        """Return the cell's row of the results: its sizes, and each figure's mean and spread."""
        row = self.cell.sizes
        for figure in FIGURES:
            values = self.values(figure)
            row |= {figure: statistics.fmean(values) if values else None, f"{figure}_sd": noise.measure_spread(values)}
        alone = row["decode_tok_s"] if self.cell.streams == 1 else None
        row |= {"ceiling_share": alone / ceiling if alone and ceiling else None}
        row |= {"draft_acceptance": self.draft_acceptance}
        row |= {f"counted_{kind}": self.average_tokens(kind) for kind in ("prompt_tokens", "output_tokens")}
        waits = self.values("later_ttft_s")
        row |= {"later_ttft_s": statistics.fmean(waits) if waits else None, "copied_share": self.copied_share}
        return {name: round(value, 4) if isinstance(value, float) else value for name, value in row.items()}


def sweep_cells(
    endpoint: Endpoint,
    sweep: Sweep,
    on_step: Callable[[str], None],
    pool: int | None = None,
    seed: int = 0,
    *,
    waits: bool = True,
) -> Iterator[CellResult | Finding]:
    """Measure each cell of a sweep, and yield results and findings as they come, so a failure loses none.

    `pool` is the KV pool in tokens, if known. The `seed` decides the texts, so a server must not be measured
    twice with the same. Unless the server `waits` for room in its pool, a cell that would overflow it is skipped.
    """
    writer = replace(prompts.calibrate_writer(endpoint, sweep.corpus), openings=random.Random(seed))
    context, pool = endpoint.fetch_context(), pool or endpoint.fetch_metrics().pool_tokens
    deck = traffic.Deck(sweep.corpus, seed)
    for cell in sweep.cells:
        if context and cell.length > context:
            message = f"Skipped {cell}: it needs {cell.length:,} tokens, and the context is {context:,}."
            yield Finding("warning", "beyond-context", message, "Ask for fewer tokens, or serve a longer --context.")
            continue
        if pool and cell.pool_tokens > pool:
            message = f"{cell} needs {cell.pool_tokens:,} tokens of KV, and the pool holds {pool:,}."
            result_is = "Its figures include waiting and recomputing." if waits else "It would fail, and is skipped."
            fix = f"{result_is} Use fewer --streams, less --depth or more --memory."
            yield Finding("warning", "beyond-pool", message, fix)
            if not waits:
                continue
        on_step(str(cell))
        result = _measure_cell(writer, cell, sweep, deck)
        if result.is_unsteady and sweep.warmup:  # engines compile some kernels when a batch first needs them
            on_step(f"{cell}, again: the rounds were unsteady")
            result = _measure_cell(writer, cell, sweep, deck)
        yield result
        yield from find_doubts(result)


def _measure_cell(writer: prompts.Writer, cell: Cell, sweep: Sweep, deck: traffic.Deck) -> CellResult:
    endpoint = writer.endpoint
    written = traffic.write_rounds(writer, cell, -sweep.warmup, deck)
    rounds = list(itertools.islice(written, sweep.warmup + sweep.repeats))
    if cell.depth:
        prefixes = dict.fromkeys(session.prefix for session in rounds[0])
        send_at_once(endpoint, [Session(prefix, (Turn("", 1),)) for prefix in prefixes])
    for sessions in rounds[: sweep.warmup]:
        send_at_once(endpoint, [session.shorten(_WARM_UP_TOKENS) for session in sessions])
    return measure_rounds(endpoint, cell, rounds[sweep.warmup :])


def measure_rounds(endpoint: Endpoint, cell: Cell, rounds: Sequence[Sequence[Session]]) -> CellResult:
    before, began, spent = endpoint.fetch_metrics(), time.perf_counter(), time.process_time()
    timings = tuple(send_at_once(endpoint, sessions) for sessions in rounds)
    client_load = (time.process_time() - spent) / (time.perf_counter() - began)
    asked = (turn.text for sessions in rounds for session in sessions for turn in session.turns)
    copied = traffic.measure_copied_share(zip(asked, (t.answer for each in timings for t in each), strict=True))
    return CellResult(cell, timings, endpoint.fetch_metrics().measure_acceptance(before), client_load, copied)


def send_at_once(endpoint: Endpoint, sessions: Sequence[Session]) -> tuple[Timing, ...]:
    """Send all the sessions at once, and return their timings in the order of the sessions and their turns."""
    timings: list[list[Timing]] = [[] for _ in sessions]
    errors: list[SparkserveError] = []
    gate = threading.Barrier(len(sessions))

    def ask(session: Session, kept: list[Timing]) -> None:
        gate.wait()
        try:
            kept += session.send(endpoint)
        except SparkserveError as error:
            errors.append(error)

    # Daemons, so that Ctrl-C does not wait for the answers.
    threads = [threading.Thread(target=ask, args=each, daemon=True) for each in zip(sessions, timings, strict=True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return tuple(itertools.chain(*timings))


def _compute_figures(timings: Sequence[Timing], cell: Cell) -> dict[str, float | None]:
    def rate(tokens: float, seconds: float) -> float | None:
        return tokens / seconds if tokens > 0 and seconds > 0 else None

    def count_cached(timing: Timing) -> int:
        """Return a request's cached tokens as the server says, or else all that it has seen before."""
        return (timing.history_tokens or cell.depth) if timing.cached_tokens is None else timing.cached_tokens

    later = [each.first - each.sent for each in timings if each.history_tokens]
    began, ended = min(each.sent for each in timings), max(each.last for each in timings)
    waited = sum(each.first - each.sent for each in timings)
    read = sum(each.prompt_tokens - count_cached(each) for each in timings)
    decoded = sum(each.output_tokens - each.first_tokens for each in timings)
    return {
        "ttft_s": waited / len(timings),
        "later_ttft_s": statistics.fmean(later) if later else None,
        "prefill_tok_s": rate(read, waited),
        # With several turns there is no time in which the streams only read.
        "prefill_total_tok_s": rate(read, max(each.first for each in timings) - began) if cell.turns == 1 else None,
        "decode_tok_s": rate(decoded, sum(each.last - each.first for each in timings)),
        "decode_total_tok_s": rate(decoded, ended - min(each.first for each in timings)),
        "output_tok_s": rate(sum(each.output_tokens for each in timings), ended - began),
    }


def find_doubts(result: CellResult) -> Iterator[Finding]:
    """Yield a warning for each reason to distrust a result."""
    cell, written = result.cell, result.average_tokens("output_tokens")
    if written < (0.5 if cell.workload == "batch" else 0.9) * cell.output_tokens:
        message = f"With {cell}, the answers ended after {written:.0f} tokens: the server does not honour ignore_eos."
        yield Finding("warning", "short-answers", message, "Compare it only with answers of a like length.")
    if result.is_unsteady:
        rates = result.values("output_tok_s")
        message = f"With {cell}, the rounds gave from {min(rates):,.0f} to {max(rates):,.0f} tok/s."
        fix = "The server may still be compiling kernels, or have other work. Measure again."
        yield Finding("warning", "unsteady", message, fix)
    if result.client_load > 0.8:
        message = f"With {cell}, the client used {result.client_load:.0%} of a core, so the server may be faster."
        yield Finding("warning", "client-bound", message, "Use fewer --streams.")
    if result.draft_acceptance and plan_vs_log.is_dead(result.draft_acceptance):
        yield plan_vs_log.explain_dead_draft(result.draft_acceptance)
