"""One run of a model's engine: its download, its start, its sleeps and its wakes."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

from sparkserve.core import events
from sparkserve.core.background import run_in_thread
from sparkserve.core.errors import SparkserveError
from sparkserve.core.planned import PlannedModel
from sparkserve.core.sleep import SleepCall
from sparkserve.core.units import size
from sparkserve.gateway import entries
from sparkserve.gateway.connection import EngineConnection
from sparkserve.gateway.history import History
from sparkserve.gateway.runs import DYING_SECONDS, EngineSetup, Run, Send
from sparkserve.gateway.scheduling import messages
from sparkserve.resolve import plans
from sparkserve.runtime import exits, kept_kv
from sparkserve.runtime.cluster import ssh
from sparkserve.runtime.keeper.messages import STOP_QUICKLY
from sparkserve.runtime.supervisor import EngineProcess
from sparkserve.sharing import allotting, room, swap_costs
from sparkserve.sharing.allotments import Allotment
from sparkserve.startup import cluster, origins, provide, wake_check
from sparkserve.startup.rehearsal import Rehearsal
from sparkserve.startup.start import start
from sparkserve.store import servers


class EngineRun(Run, events.Reporter):
    allotment: Allotment
    _process: EngineProcess
    _rehearsal: Rehearsal | None = None

    _stop_order = STOP_QUICKLY  # its requests are over by then

    def __init__(self, allotment: Allotment, setup: EngineSetup, history: History, send: Send) -> None:
        super().__init__(allotment.name, setup, history, send)
        self.allotment, self._is_profiling = allotment, False
        self.stays_connected = allotment.model.plan.facts.engine.traits.abilities.stays_connected

    async def download(self) -> None:
        outcome = await self._work_in_thread(self._download)
        self._send(
            messages.Ended(self.name, outcome) if outcome or self._is_stopping else messages.Downloaded(self.name)
        )

    async def rehearse(self) -> None:
        assert self._rehearsal
        with contextlib.suppress(SparkserveError):  # the download ends with it
            await asyncio.wrap_future(self._rehearsal.begin())
        self._send(messages.Rehearsed())

    def end_rehearsal(self) -> None:
        if self._rehearsal:
            self._rehearsal.stop()

    async def sleep(self) -> None:
        assert self.allotment.model.plan.sleep
        async with self.watchdog.pause():
            if await self._try_calls(self.allotment.model.plan.sleep.sleep, "asleep"):
                self._send(messages.Asleep(self.name))

    async def wake(self) -> None:
        assert self.allotment.model.plan.sleep
        if await self._try_calls(self.allotment.model.plan.sleep.wake, "ready"):
            self._send(messages.Ready(self.name))

    def report(self, event: events.Event) -> None:
        """Follow a start or a download, from its thread. Raises there once it is to be stopped."""
        self._has_launched |= isinstance(event, events.Planned)
        if not isinstance(event, events.Finished):
            self._raise_if_stopping()
        self.progress.follow(event)
        match event:
            case events.StepBegan(name) | events.TransferBegan(name):
                self.phase = name
                if self._has_launched and self._is_profiling != self._profiles_during(name):
                    self._is_profiling = not self._is_profiling
                    self._loop.call_soon_threadsafe(self._send, messages.Profiling(self.name, self._is_profiling))
            case events.Noticed(findings) | events.Planned(findings=findings):
                self._history.note_findings(self.name, findings)
            case events.Happened(sentence):
                self._history.note(sentence)

    def _profiles_during(self, step: str) -> bool:
        """Return True if, in this step of its start, the engine takes any change in the free memory for its own."""
        plan = self.allotment.model.plan
        phases = plan.facts.engine.traits.log.profiling_phases
        is_measuring = phases is None or step.endswith(phases)
        return is_measuring and bool(plan.facts.machine.gpus) and not plan.settings.kv_cache_bytes

    def _download(self) -> None:
        def ask_to_rehearse() -> None:
            self._loop.call_soon_threadsafe(self._send, messages.RehearsalDue(self.name))

        def follow(bytes_left: int) -> None:
            self._raise_if_stopping()
            rehearsal.follow_download(bytes_left)

        model = entries.keep_lock_readable(self.allotment).model
        self._rehearsal = Rehearsal(model, self, self._setup.start_options.retries, ask_to_rehearse)
        with self._rehearsal as rehearsal:
            provide.provide_model(model, self, install=False, force=False, meanwhile=follow)

    def _start(self, granted_bytes: int) -> None:
        allotment = allotting.shrink_allotment(entries.keep_lock_readable(self.allotment), granted_bytes)
        model, start_options = allotment.model, replace(self._setup.start_options, gateway=self._setup.gateway_url)
        model = plans.replan(model, inputs=replace(model.inputs, machine=None))
        if model.options.hosts:
            allotment, model = self._place_on_hosts(replace(allotment, model=model))
        with contextlib.ExitStack() as stack:
            (ready,) = stack.enter_context(start([model], start_options, self))
            ready.process.amend_record(options=origins.digest_options(allotment.alone, behind_gateway=True))
            checks_wakes = ready.model.plan.sleep and start_options.verify
            self._sample = wake_check.take_sample(ready.process) if checks_wakes else None
            self.allotment = replace(allotment, model=ready.model)
            self._process, self._serving = ready.process, stack.pop_all()

    def _place_on_hosts(self, allotment: Allotment) -> tuple[Allotment, PlannedModel]:
        """Look at the other nodes, shrink the model to what the fullest leaves, and copy its files there."""
        model, self.phase = allotment.model, "preparing the other nodes"
        found = cluster.find_nodes(model, ssh.order_hosts(",".join(model.options.hosts)), self)
        fullest = min(found[1:], key=lambda node: node.free_bytes)
        left = room.measure_engine_room(model.plan.facts.machine, fullest.free_bytes)
        try:
            allotment = allotting.shrink_allotment(allotment, left)
        except SparkserveError as error:
            message = f"The node {fullest.host} has only {size(fullest.free_bytes)} free. {error.message}"
            raise SparkserveError(message, f"Unload what runs on {fullest.host}.", code=error.code) from None
        return allotment, cluster.provide_on_nodes(allotment.model, found, self._setup.start_options, self)

    def _connect(self) -> EngineConnection:
        return EngineConnection(self._process.server, self._process.launch.key, self._process.launch.admin_key)

    def _can_sleep(self) -> bool:
        return bool(self.allotment.model.plan.sleep)

    def _add_logged_cause(self, fault: SparkserveError) -> SparkserveError:
        return exits.add_logged_cause(fault, self._process.server, self.allotment.model.plan.facts.engine)

    async def _try_calls(self, calls: Sequence[SleepCall], state: Literal["ready", "asleep"]) -> bool:
        """Put the engine to sleep or wake it, and return True if that worked. A failure goes to the scheduler."""
        # A first sleep takes about twenty times as long as later ones, and a reload may have to read the disk.
        cost = swap_costs.estimate_cost(self.allotment)
        seconds = self._setup.hang_seconds + 30 * (cost.leave_seconds + cost.return_seconds)
        try:
            for call in calls:
                await self.connection.call(call, seconds)
            if state == "ready" and self.allotment.level == 2:  # it has read its weights again
                await self._probe(lambda: kept_kv.require_same_weights(self._process.launch))
            if state == "ready" and self._setup.start_options.verify:
                await self._probe(lambda: wake_check.require_same_answer(self._process, self._sample, seconds))
        except SparkserveError as error:
            if await self.connection.is_healthy() and not self._ended.done():
                self._send(messages.SleepFailed(self.name, error))
            else:
                await self._condemn(error, grace_seconds=DYING_SECONDS)
            return False
        record = self._process.server
        held = self.allotment.asleep_bytes if state == "asleep" else record.memory_bytes
        with contextlib.suppress(OSError):  # only `ps` reads it
            servers.update(replace(record, state=state, memory_bytes=held))
        return not self._ended.done()

    async def _answers_probe(self, seconds: float) -> bool:
        with contextlib.suppress(SparkserveError):
            await self._probe(lambda: wake_check.take_sample(self._process, seconds))
            return True
        return False

    async def _probe(self, check: Callable[[], object]) -> None:
        try:
            await run_in_thread(check)
        except (OSError, RuntimeError, ValueError) as error:  # if it dies, its client is closed under the check
            raise self._explain(f"could not be checked: {error}", "no-answer") from None
