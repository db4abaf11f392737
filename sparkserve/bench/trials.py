"""Runs one trial within the search's time budget: starts a plan, checks its answers, and measures it."""

import contextlib
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

from sparkserve.bench import fidelity, load, subjects
from sparkserve.bench.sweep import Sweep
from sparkserve.core.errors import SparkserveError
from sparkserve.core.events import Event, Expected, Noticed, Planned, Reporter, report_steps
from sparkserve.core.finding import Finding
from sparkserve.core.planned import PlannedModel
from sparkserve.diagnosis.causes import Failure
from sparkserve.resolve import plans
from sparkserve.resolve.lineup import DoesNotFit
from sparkserve.runtime.spare import Spare
from sparkserve.startup.start import ReadyServer, StartOptions, start
from sparkserve.store.tunings import Trial

_ITS_OWN_FAULT = ("timeout", "no-answer", "no-usage", "no-logprobs")  # unlike a busy port, say


class BudgetSpent(BaseException):
    """Raised when a search's time is up.

    Like Ctrl-C, it passes every handler of errors, and whatever was started is stopped on its way.
    """


class Budget:
    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    @property
    def seconds_left(self) -> float:
        return self._end - time.monotonic()

    @contextlib.contextmanager
    def enforce(self) -> Iterator[None]:
        """Raise BudgetSpent in the block when the time is up. It takes a signal to break into a start or a request."""

        def interrupt(*_: object) -> None:
            raise BudgetSpent

        if (left := self.seconds_left) <= 0:
            raise BudgetSpent
        before = signal.signal(signal.SIGALRM, interrupt)
        try:
            signal.setitimer(signal.ITIMER_REAL, left)
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before)


@dataclass(frozen=True)
class TrialBegan(Event):
    trial: Trial


@dataclass(frozen=True)
class TrialEnded(Event):
    trial: Trial


@dataclass(frozen=True)
class _StepsOnly(Reporter):
    """A reporter that drops a candidate's plan and warnings, which are nearly the baseline's and bury the results."""

    reporter: Reporter

    def report(self, event: Event) -> None:
        if not isinstance(event, Planned | Noticed | Expected):
            self.reporter.report(event)


@dataclass(frozen=True)
class TrialRunner:
    baseline: PlannedModel
    sweep: Sweep
    budget: Budget
    with_fidelity: bool  # the baseline and lossy candidates also read the fixed text
    timeout: float | None  # for a start
    reporter: Reporter
    spare: Spare | None = None

    def measure(self, trial: Trial) -> Trial:
        """Run a trial and return it with its outcome.

        A candidate's failure is its outcome. The baseline's is raised, since nothing could be compared with it.
        """
        self.reporter.report(TrialBegan(trial))
        try:
            done = self._start_and_load(trial)
        except SparkserveError as error:
            if not trial.changes or not (isinstance(error, Failure) or error.code in _ITS_OWN_FAULT):
                raise
            cause = error.cause if isinstance(error, Failure) else None
            detail = f"{cause.code}: {cause.evidence or cause.why}" if cause else error.message
            done = replace(trial, outcome="wrong" if error.code == "gibberish" else "crashed", detail=detail[:300])
        self.reporter.report(TrialEnded(done))
        return done

    def _start_and_load(self, trial: Trial) -> Trial:
        model = plans.replan(self.baseline, inputs=replace(self.baseline.inputs, tuning=trial.changes))
        # A retry would measure other settings than the trial's, and a candidate must not teach later plans.
        start_options = StartOptions(timeout=self.timeout, retries=0, learn=False)
        start_options = subjects.pass_on_spare(replace(start_options, spare=self.spare), self.baseline)
        is_first = not trial.changes and trial.start == 1
        try:
            # In this order, so that the end of the budget cannot break into the stopping of the server.
            with contextlib.ExitStack() as serving, self.budget.enforce():
                reporter = self.reporter if is_first else _StepsOnly(self.reporter)
                (ready,) = serving.enter_context(start([model], start_options, reporter))
                if ready.model.plan.tuned == trial.changes.keys():
                    return self._apply_load(trial, ready)
        except DoesNotFit:
            pass
        message = "The plan no longer fits: less memory is free than when tuning began."
        raise SparkserveError(message, "Stop what else uses the GPU, and run tune again.", code="no-room")

    def _apply_load(self, trial: Trial, ready: ReadyServer) -> Trial:
        """Measure the sweep on a trial's server, and return the trial with its rates."""
        subject = subjects.reach_started("", ready)
        seed = trial.start - 1  # trials that are compared get the same prompts, and a confirmation gets new ones
        try:
            with report_steps(self.reporter) as step:
                found = list(load.sweep_cells(subject.endpoint, self.sweep, step, subject.pool_tokens, seed))
                if self.with_fidelity and (not trial.changes or fidelity.list_lossy(trial.changes)):
                    step("reading fixed text")
                    trial = replace(trial, readings=fidelity.read_passages(subject.endpoint))
        except SparkserveError:
            ready.process.require_alive(after_seconds=2)  # its log says more than a broken connection does
            raise
        doubts = [each for each in found if isinstance(each, Finding)]
        if not (result := next((each for each in found if isinstance(each, load.CellResult)), None)):
            raise SparkserveError(doubts[0].message, doubts[0].fix, code=doubts[0].code)
        subjects.record_rate(ready.model.plan, [result])
        kernels = {setting: used[0] for setting, used in ready.process.log.kernels.items()}  # a draft's come later
        rates, detail = tuple(result.values("output_tok_s")), " ".join(each.message for each in doubts)
        check = ready.readiness.output.verdict
        return replace(trial, outcome="measured", rates=rates, check=check, kernels=kernels, detail=detail)
