"""All that `tune` does: plan the baseline, choose the load, and run the search."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from sparkserve import disk
from sparkserve.bench import candidates, fidelity, subjects
from sparkserve.bench.candidates import Aim
from sparkserve.bench.sweep import MOST_STREAMS, Cell, Sweep, choose_sweep, spread_over_prompts
from sparkserve.bench.trials import Budget, TrialRunner
from sparkserve.bench.tuner import SearchOutcome, Tuner
from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.core.events import Event, Reporter, Waiting
from sparkserve.core.options import Options, Workload
from sparkserve.core.plan import Plan
from sparkserve.core.planned import PlanInputs, PlannedModel
from sparkserve.core.settings import DRAFT_SETTINGS
from sparkserve.diagnosis.causes import Failure
from sparkserve.resolve import entries, plans
from sparkserve.runtime import launch
from sparkserve.runtime.spare import Spare
from sparkserve.startup import borrowing, free_memory, provide
from sparkserve.store import tunings

_THROUGHPUT_STREAMS = 64
_STOP_SECONDS = 10  # of the budget, kept back for stopping the last server


@dataclass(frozen=True)
class TuneOptions:
    goal: str | None  # None leaves it to the workload
    budget: float  # seconds
    load: Mapping[str, Any]  # the fields of the sweep that the user gave
    timeout: float | None = None  # for a start
    lossy: bool = False


@dataclass(frozen=True)
class Offers:
    """What a search would begin with."""

    baseline: Plan
    steps: tuple[tuple[str, Any], ...]
    withheld: tuple[tuple[str, Any], ...]  # lossy ones that were not asked for


@dataclass(frozen=True)
class Tuned:
    goal: str
    cell: Cell
    outcome: SearchOutcome
    offers: Offers
    workload: Workload | None


@dataclass(frozen=True)
class SearchBegan(Event):
    goal: str
    cell: Cell


@dataclass(frozen=True)
class SearchBroke(Event):
    """The trials that finished are kept."""

    baseline_failed: bool


def list_offers(name: str, overrides: Options, tune_options: TuneOptions) -> Offers:
    """Return the settings that `tune` would try first, without starting anything."""
    baseline = _plan_baseline(name, overrides, any_machine=True)
    return _find_offers(baseline, _choose_aim(baseline, tune_options))


def forget_tuning(name: str, overrides: Options) -> str:
    """Delete a model's stored tuning, and return what was deleted, in words.

    Only a --workload that was typed narrows it.
    """
    baseline = _plan_baseline(name, overrides)
    facts, workload = baseline.plan.facts, baseline.options.workload if overrides.workload else None
    tunings.forget(facts, workload)
    return f"{facts.checkpoint.name} with --workload {workload}" if workload else facts.checkpoint.name


def tune_model(name: str, overrides: Options, tune_options: TuneOptions, reporter: Reporter) -> Tuned | Offers:
    """Search for faster settings for a model. With nothing to try, start nothing and return the empty offers."""
    baseline = free_memory.replan_if_memory_freed(borrowing.plan_as_borrower(_plan_baseline(name, overrides)), reporter)
    subjects.require_measurable(baseline, reporter)
    aim = _choose_aim(baseline, tune_options)
    if not (offers := _find_offers(baseline, aim)).steps:
        return offers
    launch.choose_site(baseline)  # a taken name or port should not wait for a download
    if provide.provide_model(baseline, reporter, install=False, force=False):
        baseline = plans.replan(baseline)
    sweep = _choose_sweep(baseline, aim, tune_options, offers)
    reporter.report(SearchBegan(aim.goal, sweep.cells[0]))
    try:
        with (
            disk.hold_lock(tunings.locate_file(baseline.plan.facts), lambda: reporter.report(Waiting("tune"))),
            borrowing.borrow_memory([baseline], reporter, for_tuning=True),
            Spare() as spare,
        ):
            baseline = borrowing.plan_with_loan(baseline, reporter)
            budget = Budget(tune_options.budget - min(_STOP_SECONDS, tune_options.budget / 4))
            runner = TrialRunner(baseline, sweep, budget, aim.lossy, tune_options.timeout, reporter, spare)
            outcome = Tuner(baseline, aim, sweep, budget, runner.measure).run()
    except (SparkserveError, KeyboardInterrupt) as error:
        reporter.report(SearchBroke(baseline_failed=isinstance(error, Failure)))
        raise
    return Tuned(aim.goal, sweep.cells[0], outcome, offers, baseline.options.workload)


def _plan_baseline(name: str, overrides: Options, *, any_machine: bool = False) -> PlannedModel:
    name, options = entries.resolve_model(name, overrides)
    if options.hardware and not any_machine:
        raise InputError("tune measures this machine, so --hardware goes only with --dry-run.", "Leave it out.")
    return plans.plan_model(name, replace(options, keep_kv="off"), PlanInputs(tuning={}))  # trials repeat prompts


def _choose_aim(baseline: PlannedModel, tune_options: TuneOptions) -> Aim:
    return Aim(
        tune_options.goal or ("throughput" if baseline.options.workload == "batch" else "latency"), tune_options.lossy
    )


def _find_offers(baseline: PlannedModel, aim: Aim) -> Offers:
    found = [step for step, _ in candidates.list_next_steps(baseline, {}, replace(aim, lossy=True), {})]
    steps = [step for position, step in enumerate(found) if step not in found[:position]]
    withheld = [step for step in steps if not aim.lossy and fidelity.list_lossy(dict([step]))]
    return Offers(baseline.plan, tuple(step for step in steps if step not in withheld), tuple(withheld))


def _choose_sweep(baseline: PlannedModel, aim: Aim, tune_options: TuneOptions, offers: Offers) -> Sweep:
    settings = baseline.plan.effective
    many = min(baseline.options.users or _THROUGHPUT_STREAMS, settings.sequences or _THROUGHPUT_STREAMS, MOST_STREAMS)
    sweep = choose_sweep(
        baseline.options.workload, {"streams": (1 if aim.goal == "latency" else many,), **tune_options.load}
    )
    has_drafts = settings.speculation or any(setting in DRAFT_SETTINGS for setting, _ in offers.steps)
    if has_drafts and not tune_options.load.keys() & {"repeats", "output_tokens"}:
        sweep = spread_over_prompts(sweep)
    if (length := sweep.cells[0].length) > (settings.context or length):
        message = f"A request takes {length:,} tokens, and the context is {settings.context:,}."
        raise InputError(
            message, "Give fewer --prompt-tokens or --output-tokens, or less --depth.", code="beyond-context"
        )
    return sweep
