"""All that `bench` does: reach or start each model in turn, and measure it."""

import contextlib
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from sparkserve.bench import fidelity, load, subjects
from sparkserve.bench.evaluation import Harness
from sparkserve.bench.subjects import Subject
from sparkserve.bench.sweep import Sweep
from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.core.events import Reporter, report_steps
from sparkserve.core.fidelity import PassageScores
from sparkserve.core.finding import Finding
from sparkserve.core.options import Options, Workload, spell_flag
from sparkserve.core.planned import PlannedModel
from sparkserve.resolve import entries, plans
from sparkserve.runtime.spare import Spare
from sparkserve.startup import borrowing, gateway_entries
from sparkserve.startup.gateway_entries import GatewayEntry
from sparkserve.startup.start import StartOptions, start
from sparkserve.store import servers

_SHRINKING = ("quantization", "quantization_options", "kv_cache_dtype")
_Target = Subject | GatewayEntry | PlannedModel  # it is up, is the gateway's to load, or is to be started


@dataclass
class Measurements:
    """All that a run has measured. A failure or an interruption loses nothing that was measured before it."""

    sweep: Sweep
    subjects: list[Subject] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    error: SparkserveError | None = None  # the latest
    interrupted: bool = False
    baseline: str | None = None  # the subject that fidelity is measured against
    second_readings: tuple[PassageScores, ...] = ()  # the baseline's, which show the noise
    restarted: bool = False  # they come from a second start, and not from the same server


@dataclass(frozen=True)
class Bench:
    """Runs one sweep on each of several models or servers."""

    sweep: Sweep
    harness: Harness | None
    start_options: StartOptions
    reporter: Reporter
    with_fidelity: bool = False
    # Every model gets the same texts, and a server that stays up gets new ones at the next run.
    _seed: int = field(default_factory=lambda: random.getrandbits(64))

    def measure_url(self, url: str, overrides: Options) -> Measurements:
        if self.with_fidelity:
            raise _explain_missing_baseline()
        subject = subjects.reach_url(url, overrides.name)
        result = Measurements(self.sweep, findings=_warn_of_unused(subject.name, replace(overrides, name=None)))
        return self._measure_each({subject.name: subject}, result)

    def measure_models(self, names: Sequence[str], overrides: Options) -> Measurements:
        """Measure each named model. One that is up is measured as it runs; any other is started, then stopped."""
        result = Measurements(self.sweep)
        # All are planned first, so that a slip in the last name does not wait for the first model.
        found: dict[str, _Target] = {}
        needs_baseline = self.with_fidelity and len(set(names)) == 1
        for name in names:
            server = servers.find_running(name, overrides.project)
            if server and not server.gateway:
                found[name] = subjects.reach_running(name, server, overrides.project)
                result.findings += _warn_of_unused(name, overrides)
            elif not needs_baseline and (entry := gateway_entries.find_entry(name, replace(overrides, workload=None))):
                found[name] = entry
            else:
                found[name] = model = borrowing.plan_as_borrower(
                    plans.plan_model(*entries.resolve_model(name, replace(overrides, keep_kv="off")))  # prompts recur
                )
                subjects.require_measurable(model, self.reporter, force=self.start_options.force)
        if self.with_fidelity:
            for name, each in found.items():
                if plan := None if isinstance(each, GatewayEntry) else each.plan:
                    fidelity.require_scores(name, plan)
        if needs_baseline:
            baseline = _plan_without_loss(found[names[0]])
            subjects.require_measurable(baseline, self.reporter, force=self.start_options.force)
            found = {f"{names[0]} (baseline)": baseline, **found}
        with Spare() as spare:
            return replace(self, start_options=replace(self.start_options, spare=spare))._measure_each(found, result)

    def _measure_each(self, found: Mapping[str, _Target], result: Measurements) -> Measurements:
        result.baseline = next(iter(found)) if self.with_fidelity else None
        order = [*found.values(), *([found[result.baseline]] if result.baseline else [])]
        try:
            for position, (name, each) in enumerate(found.items(), 1):
                following = next((later for later in order[position:] if isinstance(later, PlannedModel)), None)
                with _keep_error(name, result), self._reach_subject(name, each, result.findings, following) as subject:
                    result.subjects.append(subject)
                    result.findings += self._measure_subject(subject, started=isinstance(each, PlannedModel))
            if self.with_fidelity:
                self._measure_noise(*next(iter(found.items())), result)
        except KeyboardInterrupt:
            result.findings.append(Finding("error", "interrupted", "Interrupted; these are the results so far."))
            result.interrupted = True
        return result

    def _measure_noise(self, name: str, baseline: _Target, result: Measurements) -> None:
        """Read the fixed text on the baseline a second time, to show the noise.

        Two like starts differ too, and a variant's change means something only beside theirs.
        """
        read = [subject.name for subject in result.subjects if subject.readings]
        if name in read and len(read) > 1:
            with _keep_error(name, result), self._reach_subject(name, baseline, []) as again:
                result.second_readings = fidelity.read_passages(again.endpoint)
                result.restarted = isinstance(baseline, PlannedModel)

    @contextlib.contextmanager
    def _reach_subject(
        self, name: str, found: _Target, findings: list[Finding], following: PlannedModel | None = None
    ) -> Iterator[Subject]:
        """Yield a subject that answers, starting its model for the block if it is not up."""
        if isinstance(found, Subject):
            yield found
            return
        if isinstance(found, GatewayEntry):
            yield subjects.reach_entry(name, found, self.reporter)
            return
        with start([plans.replan(found)], subjects.pass_on_spare(self.start_options, following), self.reporter) as (
            ready,
        ):
            findings += [_name_finding(name, finding) for finding in ready.readiness.findings]
            yield subjects.reach_started(name, ready)

    def _measure_subject(self, subject: Subject, started: bool) -> Iterator[Finding]:
        repeats_text = any(cell.depth or cell.is_conversation for cell in self.sweep.cells)
        if repeats_text and subject.plan and subject.plan.effective.prefix_caching is False:
            message = f"{subject.name} has no prefix cache, so at depth its prefill figures are too low."
            yield Finding("warning", "no-prefix-cache", message, "Read the time to first token instead.")
        with report_steps(self.reporter) as step:
            pool, waits = subject.pool_tokens, subject.waits_for_pool
            for each in load.sweep_cells(subject.endpoint, self.sweep, step, pool, self._seed, waits=waits):
                if isinstance(each, Finding):
                    yield _name_finding(subject.name, each)
                else:
                    subject.results.append(each)
            if started and subject.plan:
                subjects.record_rate(subject.plan, subject.results)
            if self.with_fidelity:
                step("reading fixed text")
                subject.readings = fidelity.read_passages(subject.endpoint)
            if self.harness:
                step(f"scoring {', '.join(self.harness.tasks)}")
                subject.scores += self.harness.run(subject.endpoint, subject.tokenizer)


def find_workload(names: Sequence[str], overrides: Options) -> Workload | None:
    """Return the workload whose traffic every model gets: --workload, or else the first entry's that has one."""
    known = entries.list_names(overrides.project)
    of_entries = (entries.resolve_model(name, overrides)[1].workload for name in names if name in known)
    return overrides.workload or next(filter(None, of_entries), None)


def _plan_without_loss(variant: _Target) -> PlannedModel:
    """Plan the same model without the options and flags that shrink its weights or its KV cache."""
    if not isinstance(variant, PlannedModel):
        raise _explain_missing_baseline()
    plan, facts = variant.plan, variant.plan.facts
    lossy = {name: None for name in _SHRINKING if getattr(plan.given.settings, name)}
    if not lossy and variant.options.quantize in (None, "off") and not fidelity.list_lossy(dict.fromkeys(plan.tuned)):
        raise _explain_missing_baseline()
    words = tuple(word for each in facts.engine.rewrite(plan.given, lossy, facts.release.table) for word in each.words)
    options = replace(variant.options, quantize=None, args=words)
    return plans.replan(variant, options=options, inputs=replace(variant.inputs, tuning={}))


def _explain_missing_baseline() -> InputError:
    fix = "Name two models, the baseline first. Or name one that is not up, and give --quantize."
    return InputError("--fidelity has no baseline to compare with.", fix, code="no-baseline")


@contextlib.contextmanager
def _keep_error(name: str, result: Measurements) -> Iterator[None]:
    """Record an error that the block raises as a finding, and go on."""
    try:
        yield
    except SparkserveError as error:
        result.findings.append(error.finding(f"{name}: "))
        result.error = error


def _name_finding(name: str, finding: Finding) -> Finding:
    return replace(finding, message=f"{name}: {finding.message}")


def _warn_of_unused(name: str, overrides: Options) -> list[Finding]:
    unused = [key for key in overrides.given if key != "workload"]  # which chose the traffic
    given = ["-- FLAGS" if key == "args" else spell_flag(key) for key in unused]
    message = f"{name} is measured as it runs, so {', '.join(given)} did not apply to it."
    return [Finding("warning", "options-ignored", message, "Stop it first to measure it with them.")] if given else []
