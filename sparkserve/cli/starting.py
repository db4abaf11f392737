"""The sequence of a start: check the machine, start, check the answers, and try again where a fix is known."""

import contextlib
from dataclasses import dataclass

from sparkserve.cli import activity, output, plan_view
from sparkserve.core.errors import SparkserveError
from sparkserve.core.finding import Finding
from sparkserve.core.plan import Plan
from sparkserve.core.units import size
from sparkserve.resolve import plans
from sparkserve.resolve.options import Options
from sparkserve.runtime import admission, doctor, exposure, guard, launch, recovery, settle, supervisor, timing
from sparkserve.runtime.diagnosis import Failure
from sparkserve.runtime.recovery import Attempt
from sparkserve.runtime.supervisor import Running
from sparkserve.store import lessons


@dataclass(frozen=True)
class Manner:
    """How to start, as opposed to what."""

    timeout: float | None = None
    force: bool = False
    verify: bool = True
    detach: bool = False


@dataclass(frozen=True)
class Started:
    running: Running
    report: admission.Report
    findings: tuple[Finding, ...]  # all but the plan's own
    phases: dict[str, float]  # the seconds that each took


def turn(plan: Plan) -> contextlib.AbstractContextManager[bool]:
    return settle.turn(plan, lambda: output.progress("Waiting for another server's start."))


def settled(plan: Plan, options: Options) -> Plan:
    """The plan, made again if a stopped engine was still giving memory back."""
    rose = settle.for_plan(plan, options, lambda: output.progress("Waiting for a stopped engine's memory."))
    return plans.again(plan, options) if rose else plan


def preflight(prepared: launch.Launch, manner: Manner) -> list[Finding]:
    """Say what is amiss on this machine for a launch, and refuse one that is sure to fail."""
    available = guard.measure()[0]
    if prepared.floor_bytes and available <= prepared.floor_bytes:
        message = f"Only {size(available)} of memory is available; the guard's floor is {size(prepared.floor_bytes)}."
        raise SparkserveError(message, "Free some memory, or give a lower --min-free.", code="memory-guard")
    found = doctor.for_launch(prepared, manner.detach)
    if not manner.force and (fault := next((each for each in found if each.level == "error"), None)):
        raise SparkserveError(fault.message, f"{fault.fix} To try all the same, add --force.", code=fault.code)
    return _told([*found, *exposure.findings(prepared.plan, prepared.site.host, prepared.key)])


def start(serving: contextlib.ExitStack, plan: Plan, options: Options, manner: Manner) -> Started:
    """Returns once the server is ready. Closing `serving` stops it, unless it was detached."""
    attempt = recovery.first(plan, options)
    findings = [*preflight(launch.prepare(plan, options), manner), *_told(_costs(attempt))]
    retries = 0
    while True:
        try:
            with contextlib.ExitStack() as trying:
                running = trying.enter_context(supervisor.start(attempt.plan, options))
                report, phases = _until_ready(running, manner)
                serving.enter_context(trying.pop_all())
                break
        except Failure as failure:
            if not failure.cause or not failure.cause.retry or retries == recovery.MOST_RETRIES:
                raise
            settled(attempt.plan, options)
            failed, retries = attempt, retries + 1
            if not (better := recovery.after(failed, failure.cause, running.log, options)):
                raise
            attempt = better
            findings += _told([_retrying(failure, failed.plan, better.plan, retries), *_costs(better, failed)])
            output.progress(*plan_view.summary(better.plan))
    with contextlib.suppress(OSError):  # a server that works matters more than the note of it
        recovery.remember(attempt, running.log, options)
    running.mark_ready()
    return Started(running, report, (*findings, *_told(list(report.findings))), phases)


def _until_ready(running: Running, manner: Manner) -> tuple[admission.Report, dict[str, float]]:
    output.progress(*filter(None, [timing.expectation(running.launch.plan)]))
    with activity.steps() as show:
        watch = timing.Stopwatch(running.launch.plan, show)
        running.wait_until_answering(watch, manner.timeout)
        return admission.check(running, manner.verify, watch), watch.record()


def _retrying(failure: Failure, old: Plan, new: Plan, number: int) -> Finding:
    assert failure.cause
    changes = ", ".join(
        f"{name} {'unset' if after is None else after}{'' if before is None else f' (was {before})'}"
        for name, (before, after) in recovery.differences(old, new).items()
    )
    retry = f"Retry {number} of {recovery.MOST_RETRIES}, with {changes}."
    return Finding("warning", "retry", f"The start failed. {failure.cause.why}\n  {failure.cause.evidence}\n{retry}")


def _costs(attempt: Attempt, earlier: Attempt | None = None) -> list[Finding]:
    """A recovery that costs speed is named at every start that uses it, so that it is not forgotten."""
    fix = f"Once the cause is mended, delete {lessons.path_of(attempt.plan.facts)}"
    return [
        Finding("warning", "slower", f"THIS COSTS SPEED: {change.setting} is {change.value}. {change.cost}", fix)
        for change in attempt.lesson.changes
        if change.cost
        and recovery.value_in(attempt.plan, change.setting) == change.value
        and not (earlier and change in earlier.lesson.changes)
    ]


def _told(findings: list[Finding]) -> list[Finding]:
    output.progress(*output.finding_lines(findings))
    return findings
