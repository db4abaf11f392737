"""The one way from plans to ready servers. `up`, `bench`, `tune` and the Python API all take it."""

import contextlib
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

from sparkserve.core.errors import SparkserveError
from sparkserve.core.events import Expected, Planned, Reporter, report_findings, report_steps
from sparkserve.core.finding import Finding
from sparkserve.core.planned import PlannedModel
from sparkserve.core.units import size
from sparkserve.diagnosis.causes import Failure
from sparkserve.placement import keys, nodes, pages, sites
from sparkserve.resolve import lineup, plans
from sparkserve.runtime import api_key, doctor, launch, privacy, supervisor
from sparkserve.runtime.keeper import memory_guard
from sparkserve.runtime.launch import Launch
from sparkserve.runtime.spare import Spare
from sparkserve.runtime.supervisor import EngineProcess
from sparkserve.sharing import together
from sparkserve.startup import (
    borrowing,
    free_memory,
    parser_trial,
    provide,
    read_ahead,
    readiness,
    retry,
    start_times,
    usage,
)
from sparkserve.startup.readiness import Readiness
from sparkserve.startup.rehearsal import Rehearsal


@dataclass(frozen=True)
class StartOptions:
    """The options of a start that do not change the plan."""

    timeout: float | None = None
    force: bool = False
    verify: bool = True
    detach: bool = False  # the caller means to leave the servers running
    install: bool = False  # install a missing engine without asking
    retries: int = 2
    learn: bool = True  # keep what the start showed, and how long it took, for later ones
    gateway: str | None = None  # the URL of the gateway that the servers stand behind
    spare: Spare | None = None  # it becomes the engine if it suits
    next_model: PlannedModel | None = None  # the one that the next spare is made for


@dataclass(frozen=True)
class ReadyServer:
    model: PlannedModel  # as it really started, after any retries
    process: EngineProcess
    readiness: Readiness
    findings: tuple[Finding, ...]  # all but the plan's own
    phases: dict[str, float]  # the seconds that each took


@contextlib.contextmanager
def start(
    models: Sequence[PlannedModel], start_options: StartOptions, reporter: Reporter
) -> Iterator[list[ReadyServer]]:
    """Start models that were each planned alone, so that they run at once. Yields when all are ready.

    Leaving the block stops every server that was not detached. A verdict of no raises DoesNotFit.
    """
    with contextlib.ExitStack() as serving:
        with contextlib.closing(_take_turns(serving, models, start_options, reporter)) as turns:
            ready = [_start_model(serving, model, start_options, reporter) for model in turns]
        yield ready


def hand_over(model: PlannedModel, start_options: StartOptions, reporter: Reporter) -> NoReturn:
    """Prepare as for a start, and then replace this process with the engine."""
    with contextlib.ExitStack() as serving:
        with contextlib.closing(_take_turns(serving, [model], start_options, reporter)) as turns:
            prepared = launch.prepare_launch(next(turns))
        _check_machine(prepared, start_options, reporter)
        if prepared.floor_bytes:
            message = "With --exec there is no memory guard."
            report_findings(reporter, [Finding("warning", "unguarded", message, "Leave out --exec.")])
        if prepared.plan.settings.kv_disk_bytes:
            message = "With --exec no KV is kept, since nothing would hold it to its size."
            report_findings(reporter, [Finding("warning", "kv-not-kept", message, "Leave out --exec.")])
        supervisor.exec_engine(prepared)


def _take_turns(
    serving: contextlib.ExitStack, alone: Sequence[PlannedModel], start_options: StartOptions, reporter: Reporter
) -> Generator[PlannedModel, None, None]:
    """Provide for the models, then yield each one's final plan when it is its turn. No other start runs meanwhile.

    Beside a gateway they borrow its memory, until `serving` is closed and their servers have ended.
    """
    for model in alone:
        nodes.require_placed(model)
    if not start_options.gateway:
        alone = [borrowing.plan_as_borrower(model) for model in alone]
    alone = [free_memory.replan_if_memory_freed(model, reporter) for model in _separate_ports(alone)]
    models = together.divide_memory(alone)
    lineup.require_fit(models, force=start_options.force)
    for model in models:  # a taken name or port should not wait for a download
        launch.choose_site(model)
    fetched = [_provide_while_rehearsing(model, start_options, reporter) for model in models]
    if borrows := borrowing.needs_loan(models[0]):
        # Not under the lock, since the loan may wait for a start of the gateway's, which needs the lock too.
        serving.enter_context(borrowing.borrow_memory(models, reporter))
        alone = [borrowing.plan_with_loan(model, reporter) for model in alone]
    with free_memory.hold_start_lock(models[0].plan, reporter) as waited:
        if waited or borrows or any(fetched):
            models = together.divide_memory([plans.replan(model) for model in alone])
            lineup.require_fit(models, force=start_options.force)
        for position, model in enumerate(models):
            if position:
                model = together.replan_in_turn(model)
                lineup.require_fit([model], force=start_options.force)
            reporter.report(Planned(model.plan, model.plan.findings))
            yield model


def _provide_while_rehearsing(model: PlannedModel, start_options: StartOptions, reporter: Reporter) -> bool:
    install, force = start_options.install, start_options.force
    with Rehearsal(model, reporter, start_options.retries) as rehearsal:
        meanwhile = None if force else rehearsal.follow_download  # a forced start is not to be stopped by a trial
        return provide.provide_model(model, reporter, install=install, force=force, meanwhile=meanwhile)


def _separate_ports(models: Sequence[PlannedModel]) -> list[PlannedModel]:
    """Give the later models the next ports, where several want the same one, as through [defaults]."""
    ports = sites.assign_ports([model.options.port for model in models])
    return [
        replace(model, options=replace(model.options, port=port)) if model.options.port else model
        for model, port in zip(models, ports, strict=True)
    ]


def _start_model(
    serving: contextlib.ExitStack, model: PlannedModel, start_options: StartOptions, reporter: Reporter
) -> ReadyServer:
    """Start one model, and keep what the start showed. Closing `serving` stops the server."""
    findings = _check_machine(launch.prepare_launch(model), start_options, reporter)
    findings += report_findings(reporter, retry.list_costs(model))
    ready = _start_with_working_parsers(serving, model, start_options, reporter)
    if start_options.learn:
        with contextlib.suppress(OSError):  # a server that works matters more than the notes of it
            retry.remember_lesson(ready.model, ready.process.log)
            start_times.record_start(ready.model.plan, ready.phases)
    ready.process.mark_ready()
    _make_next_spare(start_options)
    return replace(ready, findings=(*findings, *ready.findings, *report_findings(reporter, ready.readiness.findings)))


def _start_with_working_parsers(
    serving: contextlib.ExitStack, model: PlannedModel, start_options: StartOptions, reporter: Reporter
) -> ReadyServer:
    """Start the model, again if its answers call for other parsers, and once more as it was if those do no better."""
    with contextlib.ExitStack() as running:
        first = _start_with_retries(running, model, start_options, reporter)
        model, parsed = first.model, first.readiness.parsed
        if not start_options.retries or not (trial := parser_trial.plan_trial(model, parsed)):
            serving.enter_context(running.pop_all())
            return first
        findings = first.findings + report_findings(reporter, [parser_trial.explain_trial(model, trial, parsed)])
    free_memory.wait_for_memory(model, reporter)
    reporter.report(Planned(trial.plan))
    with contextlib.suppress(Failure), contextlib.ExitStack() as running:
        second = _start_with_retries(running, trial, replace(start_options, retries=0), reporter)
        if parser_trial.is_better(second.readiness.parsed, parsed):
            serving.enter_context(running.pop_all())
            return replace(second, findings=findings)
    findings += report_findings(reporter, [parser_trial.explain_return(model, trial)])
    free_memory.wait_for_memory(model, reporter)
    model = parser_trial.plan_return(model, trial)
    reporter.report(Planned(model.plan))
    last = _start_with_retries(serving, model, start_options, reporter)
    return replace(last, findings=findings + last.findings)


def _start_with_retries(
    serving: contextlib.ExitStack, model: PlannedModel, start_options: StartOptions, reporter: Reporter
) -> ReadyServer:
    """Start the model, and after a failure again with each fix that is known for its cause."""
    findings: tuple[Finding, ...] = ()
    retries, spare = 0, start_options.spare
    while True:
        is_spare = False
        try:
            with contextlib.ExitStack() as trying:
                process = trying.enter_context(supervisor.run_engine(model, spare))
                is_spare = process.was_spare
                if not model.plan.facts.machine.shares_host_memory:  # there it would count against the engine's pool
                    _make_next_spare(start_options)
                if start_options.gateway:
                    process.amend_record(gateway=start_options.gateway)
                with usage.record_usage(model, process), read_ahead.read_ahead(model.plan):
                    checked, phases = _wait_until_ready(process, start_options, reporter)
                if start_options.spare and not spare and not retries:  # only the spare's start failed
                    start_options.spare.close()
                serving.enter_context(trying.pop_all())
                return ReadyServer(model, process, checked, findings, phases)
        except Failure as failure:
            if is_spare and not retry.is_out_of_memory(failure):  # only a plain start may be blamed, or teach a lesson
                spare = None
                findings += report_findings(reporter, [retry.explain_plain_start(failure)])
                free_memory.wait_for_memory(model, reporter)
                continue
            cause = retry.find_cause(failure, model, is_last_retry=retries + 1 == start_options.retries)
            if not cause or retries == start_options.retries:
                raise
            free_memory.wait_for_memory(model, reporter)
            failed, retries = model, retries + 1
            if not (better := retry.plan_retry(failed, cause, process.log)):
                raise
            model = better
            notice = retry.explain_retry(cause, failed, better, retries, start_options.retries)
            findings += report_findings(reporter, [notice, *retry.list_costs(better, since=failed)])
            reporter.report(Planned(better.plan))


def _make_next_spare(start_options: StartOptions) -> None:
    if start_options.spare and start_options.next_model:
        start_options.spare.make(start_options.next_model)


def _check_machine(prepared: Launch, start_options: StartOptions, reporter: Reporter) -> tuple[Finding, ...]:
    """Say what is amiss on this machine for a launch, and refuse one that is sure to fail."""
    available = memory_guard.measure_memory()[0]
    if prepared.floor_bytes and available <= prepared.floor_bytes:
        message = f"Only {size(available)} of memory is available; the guard's floor is {size(prepared.floor_bytes)}."
        raise SparkserveError(message, "Free some memory, or give a lower --min-free.", code="memory-guard")
    plan, key = prepared.plan, prepared.key
    if prepared.is_private:
        exposure = [*privacy.check_reach(plan, prepared.name, has_socket=bool(prepared.socket), has_key=bool(key))]
    else:
        exposure = api_key.check_exposure(plan, prepared.site.host, key)
        fix = f"Set {keys.KEY_VARIABLE}, or put the model behind the gateway with `sparkserve add` and `serve`."
        exposure += [] if key else pages.check_key_needed(plan, prepared.image, "error", fix)
    return provide.refuse_errors(
        [*doctor.check_launch(prepared, start_options.detach), *exposure], reporter, force=start_options.force
    )


def _wait_until_ready(
    process: EngineProcess, start_options: StartOptions, reporter: Reporter
) -> tuple[Readiness, dict[str, float]]:
    if sentence := start_times.describe_expectation(process.launch.plan):
        reporter.report(Expected(sentence))
    with report_steps(reporter) as step:
        watch = start_times.Stopwatch(step)
        with retry.blame_stall(process, is_users_limit=bool(start_options.timeout)):
            process.wait_until_answering(watch, start_options.timeout)
        return readiness.check_readiness(process, start_options.verify, watch), watch.read_phases()
