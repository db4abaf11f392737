"""Shows what the tuner tried, and what it kept."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import click
from msgspec import structs

from sparkserve.bench import noise
from sparkserve.bench.trials import TrialBegan, TrialEnded
from sparkserve.bench.tuning import Offers, SearchBegan, SearchBroke, Tuned
from sparkserve.cli import output
from sparkserve.cli.terminal import TerminalReporter
from sparkserve.cli.views.bench import FIDELITY_COLUMNS, format_fidelity, format_number
from sparkserve.core.events import Event
from sparkserve.core.fidelity import Fidelity
from sparkserve.core.finding import Finding
from sparkserve.store.tunings import Trial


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


def show_tuning(result: Tuned | Offers) -> None:
    if isinstance(result, Offers):
        _show_offers(result)
    else:
        _show_search(result)


def _show_offers(offers: Offers) -> None:
    plan, rows = offers.baseline, offers.steps
    message = f"No other setting is known to try with {plan.facts.engine_label} on {plan.facts.machine.name}."
    nothing = Finding("note", "no-candidates", message, "A rule with `try` in your profiles/rules folder adds some.")
    fields = {"candidates": [{"setting": setting, "value": value} for setting, value in rows]}
    findings = [*([] if rows else [nothing]), *_note_withheld(offers)]
    output.print_result(fields, output.format_table(("SETTING", "VALUE"), rows) if rows else [], findings)


def _note_withheld(offers: Offers) -> Iterator[Finding]:
    if offers.withheld:
        names = ", ".join(_format_changes(dict([step])) for step in offers.withheld)
        message = f"Settings that change the answers are not tried: {names}."
        yield Finding("note", "lossy-withheld", message, "To try them and see what each costs, add --lossy.")


def _show_search(tuned: Tuned) -> None:
    outcome, winner = tuned.outcome, tuned.outcome.winner
    baselines = {trial.start: trial for trial in outcome.trials if not trial.changes}
    pairs = [(trial, baselines[trial.start] if trial.changes and trial.rates else None) for trial in outcome.trials]
    rows = [(_label_trial(trial), _format_gain(trial, baseline), _describe_result(trial)) for trial, baseline in pairs]
    fields = {"goal": tuned.goal, **tuned.cell.sizes, "finished": outcome.finished}
    fields["trials"] = [_encode_trial(trial, baseline) for trial, baseline in pairs]
    fields["winner"] = winner and {
        **{name: getattr(winner, name) for name in ("changes", "goal", "gain", "noise")},
        "fidelity": _as_json(winner.fidelity),
    }
    table = [*output.format_table(("TRIAL", "GAIN", "RESULT"), rows), ""] if rows else []
    findings = [*_note_spent_budget(tuned), *_note_withheld(tuned.offers)]
    output.print_result(fields, [*table, *_tabulate_costs(outcome.trials), _describe_winner(tuned)], findings)


def _format_gain(trial: Trial, baseline: Trial | None) -> str:
    if not baseline:
        return ""
    gain, _ = noise.measure_gain(trial.rates, baseline.rates)
    return f"{gain:+.0%}{' (tie)' if noise.ties(trial.rates, baseline.rates) else ''}"


def _encode_trial(trial: Trial, baseline: Trial | None) -> dict[str, Any]:
    gain, margin = noise.measure_gain(trial.rates, baseline.rates) if baseline else (None, None)
    rate = round(statistics.fmean(trial.rates), 4) if trial.rates else None
    kept = {name: getattr(trial, name) for name in ("changes", "start", "outcome", "detail", "seconds")}
    return kept | {"output_tok_s": rate, "gain": gain, "noise": margin, "fidelity": _as_json(trial.fidelity)}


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
    """The baseline's second start shows how much two like starts differ."""
    rows = [
        (_label_trial(trial) if trial.changes else "noise: the baseline, again", *format_fidelity(figures))
        for trial in trials
        if (figures := _as_json(trial.fidelity))
    ]
    return [*output.format_table(("FIDELITY", *map(str.upper, FIDELITY_COLUMNS)), rows), ""] if rows else []


def _as_json(fidelity: Fidelity | None) -> dict[str, Any] | None:
    return structs.asdict(fidelity) if fidelity else None


def _label_trial(trial: Trial) -> str:
    return (_format_changes(trial.changes) or "the baseline") + (", again" if trial.start > 1 else "")


def _describe_result(trial: Trial) -> str:
    figure = f"{format_number(statistics.fmean(trial.rates))} tok/s" if trial.rates else trial.outcome
    return output.sanitize(f"{figure}: {' '.join(trial.detail.split())}" if trial.detail else figure)


def _format_changes(changes: Mapping[str, Any]) -> str:
    return output.sanitize(" ".join(f"{setting}={value}" for setting, value in changes.items()))
