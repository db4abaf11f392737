"""Shows what the tuner tried, and what it kept."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import click
from msgspec import Struct, structs

from sparkserve.bench import noise
from sparkserve.bench.trials import TrialBegan, TrialEnded
from sparkserve.bench.tuning import Offers, SearchBegan, SearchBroke, Tuned
from sparkserve.cli import output
from sparkserve.cli.output import Result
from sparkserve.cli.views.bench import FIDELITY_COLUMNS, format_fidelity, format_number
from sparkserve.cli.views.terminal import TerminalReporter
from sparkserve.core.events import Event
from sparkserve.core.fidelity import Fidelity
from sparkserve.core.finding import Finding
from sparkserve.store.tunings import Trial


class _Candidate(Struct):
    setting: str
    value: object


class OffersReport(Struct):
    candidates: list[_Candidate]


class _Trial(Struct):
    changes: Mapping[str, object]
    start: int
    outcome: str
    detail: str
    seconds: float
    output_tok_s: float | None
    gain: float | None
    noise: float | None
    fidelity: Fidelity | None


class _Winner(Struct):
    changes: Mapping[str, object]
    goal: str
    gain: float
    noise: float
    fidelity: Fidelity | None


class SearchReport(Struct):
    goal: str
    sizes: Mapping[str, object]
    finished: bool
    trials: list[_Trial]
    winner: _Winner | None
    embeds = ("sizes",)


class TuneReporter(TerminalReporter):
    def report(self, event: Event) -> None:
        match event:
            case SearchBegan(goal, cell):
                output.print_progress(f"Tuning for {goal}: {cell}.")
            case TrialBegan(trial):
                output.print_progress(click.style(f"Trying {_label_trial(trial)}", bold=True))
            case TrialEnded(trial):
                output.print_progress(f"         {_describe_result(trial)}")
            case SearchBroke(baseline_failed=True):
                advice = "sparkserve up tries the known fixes, and tune then uses them."
                output.print_progress(f"The untuned plan failed. {advice}")
            case SearchBroke():
                output.print_progress("Finished trials are kept: run it again to go on.")
            case _:
                super().report(event)


def describe_offers(offers: Offers) -> Result[OffersReport]:
    plan, rows = offers.baseline, offers.steps
    message = f"No other setting is known to try with {plan.facts.engine_label} on {plan.facts.machine.name}."
    nothing = Finding("note", "no-candidates", message, "To add some, write a rule with `try` in profiles/rules.")
    report = OffersReport([_Candidate(setting, value) for setting, value in rows])
    findings = [*([] if rows else [nothing]), *_note_withheld(offers)]
    return Result(report, output.format_table(("SETTING", "VALUE"), rows) if rows else [], findings)


def _note_withheld(offers: Offers) -> Iterator[Finding]:
    if offers.withheld:
        names = ", ".join(_format_changes(dict([step])) for step in offers.withheld)
        message = f"Settings that change the answers are not tried: {names}."
        yield Finding("note", "lossy-withheld", message, "To try them and see what each costs, add --lossy.")


def describe_search(tuned: Tuned) -> Result[SearchReport]:
    outcome, winner = tuned.outcome, tuned.outcome.winner
    baselines = {trial.start: trial for trial in outcome.trials if not trial.changes}
    pairs = [(trial, baselines[trial.start] if trial.changes and trial.rates else None) for trial in outcome.trials]
    rows = [(_label_trial(trial), _format_gain(trial, baseline), _describe_result(trial)) for trial, baseline in pairs]
    best = _Winner(winner.changes, winner.goal, winner.gain, winner.noise, winner.fidelity) if winner else None
    report = SearchReport(
        tuned.goal, tuned.cell.sizes, outcome.finished, [_report_trial(*pair) for pair in pairs], best
    )
    table = [*output.format_table(("TRIAL", "GAIN", "RESULT"), rows), ""] if rows else []
    findings = [*_note_spent_budget(tuned), *_note_withheld(tuned.offers)]
    return Result(report, [*table, *_tabulate_costs(outcome.trials), _describe_winner(tuned)], findings)


def _format_gain(trial: Trial, baseline: Trial | None) -> str:
    if not baseline:
        return ""
    gain, _ = noise.measure_gain(trial.rates, baseline.rates)
    return f"{gain:+.0%}{' (tie)' if noise.ties(trial.rates, baseline.rates) else ''}"


def _report_trial(trial: Trial, baseline: Trial | None) -> _Trial:
    gain, margin = noise.measure_gain(trial.rates, baseline.rates) if baseline else (None, None)
    rate = round(statistics.fmean(trial.rates), 4) if trial.rates else None
    return _Trial(
        trial.changes, trial.start, trial.outcome, trial.detail, trial.seconds, rate, gain, margin, trial.fidelity
    )


def _describe_winner(tuned: Tuned) -> str:
    if not (winner := tuned.outcome.winner):
        return "Nothing has proved faster than the baseline by more than the noise, so the plan stays as it is."
    gain = f"{_format_changes(winner.changes)} is {winner.gain:.0%} faster (noise {winner.noise:.0%})"
    where = f" with --workload {tuned.workload}" if tuned.workload else ""
    cost = f" It changes the answers: {winner.fidelity}." if winner.fidelity else ""
    return f"Tuned for {winner.goal}: {gain}. plan, up and emit use it{where}.{cost}"


def _note_spent_budget(tuned: Tuned) -> Iterator[Finding]:
    if not tuned.outcome.finished:
        leader = tuned.outcome.unconfirmed
        unconfirmed = f" {_format_changes(leader)} leads, and needs a second start." if leader else ""
        fix = "Run it again to go on. The budget must be longer than one start with its measurement."
        yield Finding("note", "budget-spent", f"The budget ended the search.{unconfirmed}", fix)


def _tabulate_costs(trials: Sequence[Trial]) -> list[str]:
    """Return the table of fidelity. Its row for the baseline's second start shows the noise."""
    rows = [
        (
            _label_trial(trial) if trial.changes else "noise: the baseline, again",
            *format_fidelity(structs.asdict(trial.fidelity)),
        )
        for trial in trials
        if trial.fidelity
    ]
    return [*output.format_table(("FIDELITY", *map(str.upper, FIDELITY_COLUMNS)), rows), ""] if rows else []


def _label_trial(trial: Trial) -> str:
    return (_format_changes(trial.changes) or "the baseline") + (", again" if trial.start > 1 else "")


def _describe_result(trial: Trial) -> str:
    figure = f"{format_number(statistics.fmean(trial.rates))} tok/s" if trial.rates else trial.outcome
    return output.sanitize(f"{figure}: {' '.join(trial.detail.split())}" if trial.detail else figure)


def _format_changes(changes: Mapping[str, Any]) -> str:
    return output.sanitize(" ".join(f"{setting}={value}" for setting, value in changes.items()))
