"""One trial: start a plan, check its answers, and measure it."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from sparkserve import disk
from sparkserve.bench import candidates, load, subjects
from sparkserve.bench.load import Workload
from sparkserve.core.errors import SparkserveError
from sparkserve.core.finding import Finding
from sparkserve.core.plan import Plan
from sparkserve.resolve import tuned
from sparkserve.resolve.options import Options
from sparkserve.runtime import admission, settle, supervisor
from sparkserve.runtime.diagnosis import Failure
from sparkserve.store.tunings import Trial

_KERNELS = ("attention_backend", "gemm_backend", "moe_backend")
_ITS_OWN_FAULT = ("timeout", "no-answer", "no-usage")  # unlike a busy port, say


def measure(
    trial: Trial,
    baseline: Plan,
    options: Options,
    workload: Workload,
    timeout: float | None,
    show: Callable[[str], None],
) -> Trial:
    """A candidate's failure is its result. The baseline's is an error, since nothing can be held against it."""
    try:
        return _measured(trial, baseline, options, workload, timeout, show)
    except SparkserveError as error:
        if not trial.changes or not (isinstance(error, Failure) or error.code in _ITS_OWN_FAULT):
            raise
        cause = error.cause if isinstance(error, Failure) else None
        detail = f"{cause.code}: {cause.evidence or cause.why}" if cause else error.message
        return replace(trial, outcome="wrong" if "gibberish" in error.code else "crashed", detail=detail[:300])


def _measured(
    trial: Trial,
    baseline: Plan,
    options: Options,
    workload: Workload,
    timeout: float | None,
    show: Callable[[str], None],
) -> Trial:
    with contextlib.ExitStack() as serving:
        with disk.locked("starting") if baseline.facts.machine.gpus else contextlib.nullcontext():
            settle.for_plan(baseline, options, lambda: show("waiting for the last engine's memory"))
            plan = candidates.planned(baseline, trial.changes, options)
            if plan.verdict == "no" or tuned.in_force(plan) != trial.changes.keys():
                message = "The plan no longer fits: less memory is free than when tuning began."
                raise SparkserveError(message, "Stop what else uses the GPU, and run tune again.", code="no-room")
            running = serving.enter_context(supervisor.start(plan, options))
            running.wait_until_answering(show, timeout)
        show("checking its answers")
        checked = admission.check(running, ask=True).output
        subject = subjects.started("", running)
        try:
            found = list(load.sweep(subject.endpoint, workload, show, subject.pool_tokens))
        except SparkserveError:
            running.require_alive(after_seconds=2)  # its log says more than a broken connection does
            raise
        kernels = {name: running.log.figures[name] for name in _KERNELS if name in running.log.figures}
    doubts = [each for each in found if isinstance(each, Finding)]
    result = next((each for each in found if isinstance(each, load.Result)), None)
    if not result:
        raise SparkserveError(doubts[0].message, doubts[0].fix, code=doubts[0].code)
    rates, detail = tuple(result.values("output_tok_s")), " ".join(each.message for each in doubts)
    return replace(trial, outcome="measured", rates=rates, check=checked.verdict, kernels=kernels, detail=detail)
