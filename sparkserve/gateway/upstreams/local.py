"""An entry whose server the gateway runs, and whose requests wait for the scheduler to admit them."""

import abc
import contextlib
import time
from typing import Any

import aiohttp

from sparkserve.core.errors import SparkserveError
from sparkserve.gateway.connection import is_own_trouble
from sparkserve.gateway.dispatcher import Dispatcher
from sparkserve.gateway.errors import Refusal
from sparkserve.gateway.history import History
from sparkserve.gateway.proxy import Exchange
from sparkserve.gateway.runs import EngineSetup, Run, Send
from sparkserve.gateway.scheduling.messages import Requested, Spec, UnloadOrdered
from sparkserve.gateway.upstreams.base import EntryStatus, Upstream

_AT_ONCE_SECONDS = 1


class LocalUpstream(Upstream):
    def __init__(self, spec: Spec, dispatcher: Dispatcher) -> None:
        self.name, self.spec, self._dispatcher = spec.name, spec, dispatcher

    @abc.abstractmethod
    def create_run(self, setup: EngineSetup, history: History, send: Send) -> Run: ...

    async def deliver(self, exchange: Exchange, *, may_repeat: bool = True) -> None:
        async with contextlib.AsyncExitStack() as admission:
            with exchange.comment_while_waiting():
                holding = self._dispatcher.hold(lambda ticket: Requested(ticket, self.name, key=exchange.caller.turn))
                await admission.enter_async_context(holding)
            engine, began = self._dispatcher.engines[self.name], time.monotonic()
            try:
                return await _relay(exchange, engine)
            except aiohttp.ClientError as error:
                if is_own_trouble(error):
                    message = f"The gateway could not open a connection: {error}. Try again shortly."
                    raise Refusal(503, "gateway-busy", message, retry_seconds=1) from None
                never_arrived = isinstance(error, aiohttp.ClientConnectorError)
                failed_at_once = time.monotonic() - began < _AT_ONCE_SECONDS and not exchange.answer.response.prepared
        failure = await engine.explain_break()
        # A request that may be what crashed the engine would crash the next one too.
        if not may_repeat or not (never_arrived or (failed_at_once and engine.was_killed)):
            raise Refusal.from_failure(failure, status=502)
        return await self.deliver(exchange, may_repeat=False)

    async def load(self) -> None:
        async with self._dispatcher.hold(lambda ticket: Requested(ticket, self.name, ends_backoff=True)):
            pass

    async def unload(self, *, restarts: bool) -> None:
        async with self._dispatcher.hold(lambda ticket: UnloadOrdered(ticket, self.name, restarts)):
            pass

    def describe_model(self, inner_name: str | None) -> dict[str, Any]:
        return {"state": self._dispatcher.get_state(self.name)}

    def describe_status(self) -> EntryStatus:
        if not (model := self._dispatcher.scheduler.models.get(self.name)):  # the gateway is stopping
            return EntryStatus(state="stopped")
        starting = self._dispatcher.engines[self.name] if model.state in ("downloading", "starting") else None
        return EntryStatus(
            state=model.state,
            phase=starting.phase if starting else "",
            progress=starting.progress.describe() if starting else None,
            draining=model.draining_since is not None and model.state == "ready",
            resident=model.spec.resident,
            ttl=model.spec.ttl,
            gpus=model.footprint.gpus,
            memory_bytes=model.held_bytes,
            in_flight=len(model.in_flight),
            queued=len(model.waiting),
            last_failure=self._describe_failure(model.failure) if model.failure else None,
            retry_seconds=round(max(model.retry_at - time.monotonic(), 0)),
        )

    def _describe_failure(self, error: SparkserveError) -> dict[str, Any]:
        run = self._dispatcher.history.failures[self.name]
        return error.finding().as_json() | {"at": run.at, "is_mended": run.is_mended, "has_log": bool(run.log)}


async def _relay(exchange: Exchange, engine: Run) -> None:
    connection = engine.connection
    parts = exchange.address_to(exchange.inner_name or connection.served_name, stays_connected=engine.stays_connected)
    sending = connection.request("POST", exchange.route, **parts)
    with engine.watchdog.watch_request():
        async with sending as reply:
            # An engine whose core has died goes on answering with errors for a moment.
            if reply.status >= 500 and not await connection.is_healthy():
                raise aiohttp.ServerConnectionError
            await exchange.relay(reply, engine.watchdog.note_progress)
