"""Runs a plan once on dummy weights while the real ones download, so that its first start finds its code compiled."""

import contextlib
import fnmatch
import os
import threading
import time
from collections.abc import Callable
from concurrent import futures
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, Self

from sparkserve.core import background
from sparkserve.core.events import Happened, Reporter
from sparkserve.core.plan import Plan
from sparkserve.core.planned import PlannedModel
from sparkserve.diagnosis.causes import Failure
from sparkserve.placement import sites
from sparkserve.resolve import machines, plans
from sparkserve.runtime import launch, privacy, supervisor
from sparkserve.runtime.log_reader import LogReader
from sparkserve.startup import free_memory, readiness, retry
from sparkserve.store import servers

_TIMING_SECONDS = 2  # of the download, before its rate is trusted
_LEAST_SECONDS = 20  # left of the download; in less, an engine does not get as far as compiling
_DUMMY: dict[str, Any] = {"load_format": "dummy", "load_strategy": None, "load_options": None}
_DUMMYS_OWN_CAUSES = (
    *("nan-output", "kernel-crash", "cublas-failed"),  # random numbers may cause these,
    *("damaged-checkpoint", "weights-mismatch", "no-vision-weights", "no-mtp-weights"),  # missing files these,
    *("no-such-model", "not-in-cache", "hub-unreachable"),
    *("state-too-small", "memory-unbalanced", "port-busy", "stale-compile-cache", "ipc-removed"),  # and chance these
)


class _Ended(Exception):
    """Raised in a rehearsal's thread once it is to stop."""


class Rehearsal:
    """Follows one download. Leaving its block stops the engine, and waits until the memory is back.

    Once the download proves long enough, it calls `on_due`, or with none it begins at once.
    """

    def __init__(
        self, model: PlannedModel, reporter: Reporter, retries: int, on_due: Callable[[], object] | None = None
    ) -> None:
        self._model, self._reporter, self._retries = model, reporter, retries
        self._on_due = on_due or self.begin
        self._first_seen: tuple[float, int] | None = None  # a time, and the bytes that were left then
        self._is_due = False
        self._outcome: futures.Future[None] | None = None
        self._stop = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        futures.wait([self._outcome] if self._outcome else [])

    def follow_download(self, bytes_left: int) -> None:
        """Take note of the download's progress, and raise a Failure that the real weights would share."""
        if self._outcome and self._outcome.done():
            self._outcome.result()
        began, at_first = self._first_seen = self._first_seen or (time.monotonic(), bytes_left)
        seconds, arrived = time.monotonic() - began, at_first - bytes_left
        if not self._is_due and seconds >= _TIMING_SECONDS and bytes_left * seconds > _LEAST_SECONDS * arrived:
            self._is_due = True
            self._on_due()

    def begin(self) -> futures.Future[None]:
        """Begin in a thread of its own. The Future is done once the engine is gone."""
        self._outcome = background.start_call(self._run)
        return self._outcome

    def stop(self) -> None:
        self._stop.set()

    def _run(self) -> None:
        try:
            self._rehearse_with_retries()
        except Failure as failure:
            if _is_shared(failure):
                raise _explain_failure(failure, self._model) from None
        except Exception:
            pass  # nothing else is worth a download; the real start will say what is wrong, if anything is

    def _rehearse_with_retries(self) -> None:
        """Rehearse, and after a failure try the fixes that the real start would try."""
        self._require_wanted()
        model = plans.replan(self._model, inputs=replace(self._model.inputs, machine=None, is_private=True))
        # A retry is planned while the failed engine may still hold memory.
        model = replace(model, inputs=replace(model.inputs, machine=model.plan.facts.machine))
        for retries_left in range(self._retries, -1, -1):
            try:
                self._rehearse(model)
                break
            except Failure as failure:
                if not (retries_left and _is_shared(failure)):
                    raise
                cause = retry.find_cause(failure, model, is_last_retry=retries_left == 1)
                log = LogReader(_locate_log(), model.plan.facts.engine)
                if not (better := cause and retry.plan_retry(model, cause, log)):
                    raise
                model = better

    def _rehearse(self, model: PlannedModel) -> None:
        dummy = _make_dummy(model)
        if not _is_harmless(model.plan) or not _is_private(dummy):
            return
        with contextlib.ExitStack() as running:
            with free_memory.take_start_lock(_give_way):
                if servers.list_rehearsals() or not _has_room(model):
                    return
                self._require_wanted()
                running.callback(free_memory.wait_for_release)
                process = running.enter_context(supervisor.run_engine(dummy))
            self._reporter.report(Happened(f"Compiling for {model.name} meanwhile, on dummy weights."))
            process.wait_until_answering(self._require_wanted)
            list(readiness.send_warm_ups(process, self._require_wanted))

    def _require_wanted(self, _phase: str = "") -> None:
        if self._stop.is_set():
            _give_way()


def _give_way() -> NoReturn:
    raise _Ended


def _locate_log() -> Path:
    return servers.locate_log(servers.REHEARSAL_NAME)


def _make_dummy(model: PlannedModel) -> PlannedModel:
    """Return the model with dummy weights, under a name and at an address that no client knows.

    It is not planned again. The planner would choose otherwise for dummy weights, and compile caches are keyed by
    nearly every setting and variable, though not by the loader.
    """
    plan = sites.drop_host_and_port(model.plan)
    engine, given = plan.facts.engine, plan.given
    arguments = engine.rewrite(given, _DUMMY, plan.facts.release.table)
    given = replace(given, arguments=tuple(arguments), settings=replace(given.settings, **_DUMMY))
    switches = engine.traits.rehearsal.switched_off if engine.traits.rehearsal else ()
    env = {**plan.env, **{name: "0" for name in switches if name in plan.env or name in os.environ}}
    plan = replace(plan, given=given, settings=replace(plan.settings, **_DUMMY), env=env)
    options = replace(model.options, name=servers.REHEARSAL_NAME, aliases=(), host=None, port=None)
    return replace(model, plan=plan, options=options)


def _is_harmless(plan: Plan) -> bool:
    """Return True if a start without the weights would compile the real start's code, and leave nothing else."""
    limits, checkpoint = plan.facts.engine.traits.rehearsal, plan.facts.checkpoint
    return bool(
        limits
        and plan.settings.load_format != "dummy"
        and (plan.settings.nodes or 1) == 1
        and checkpoint.quantization.method not in limits.methods_in_headers
        and not any(fnmatch.filter(checkpoint.snapshot.files, pattern) for pattern in limits.telling_files)
        and not any(argument.flag in limits.storing_flags for argument in plan.given.arguments)
    )


def _is_private(dummy: PlannedModel) -> bool:
    prepared = launch.prepare_launch(dummy)
    return not any(privacy.check_reach(dummy.plan, "", has_socket=bool(prepared.socket), has_key=bool(prepared.key)))


def _has_room(model: PlannedModel) -> bool:
    """Return True if the plan fits the memory that is free now, whatever others have promised to free."""
    share = model.inputs.share and replace(model.inputs.share, free_bytes=None)
    machine = machines.describe_machine(model.options, replace(model.inputs, share=share, machine=None))
    return model.plan.verdict != "no" and model.plan.memory.used_bytes <= machine.free_bytes


def _is_shared(failure: Failure) -> bool:
    """Return True if real weights would surely fail in the same way.

    Lack of memory is not sure: making dummy weights takes some, and so does compiling, which is then done.
    """
    cause = failure.cause
    is_known = cause and cause.kind == "cause" and cause.code not in _DUMMYS_OWN_CAUSES
    return bool(cause and is_known and "dummy" not in cause.evidence and not retry.is_out_of_memory(failure))


def _explain_failure(failure: Failure, model: PlannedModel) -> Failure:
    assert failure.cause
    headline = (
        f"{model.name} failed a trial start on dummy weights, as it would on real ones. "
        "The download is stopped, and resumes at the next start or with `sparkserve pull`:"
    )
    return Failure(headline, [failure.cause], _locate_log(), code=failure.code)
