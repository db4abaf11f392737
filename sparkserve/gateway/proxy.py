"""Passes one request to its model's engine, and the answer back as it comes."""

import asyncio
import time
from dataclasses import dataclass

import aiohttp
from starlette.requests import Request
from starlette.types import Send

from sparkserve.core.errors import SparkserveError
from sparkserve.engines import routes
from sparkserve.gateway.bodies import Body
from sparkserve.gateway.engine import RunningEngine
from sparkserve.gateway.errors import Refusal
from sparkserve.gateway.models import Model

_HOP_HEADERS = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"}
_NOT_SENT = {
    *_HOP_HEADERS,
    "authorization",
    "content-length",
    "content-type",
    "cookie",
    "expect",
    "host",
    "origin",
    "proxy-authorization",
    "x-api-key",
}
_NOT_RETURNED = {name.encode() for name in (*_HOP_HEADERS, "date", "server")}
_ALREADY_DEAD_SECONDS = 1  # a request that fails this soon met a dead engine, and did not kill it
_TAIL_BYTES = 512


@dataclass
class Exchange:
    request: Request
    send: Send
    route: str
    body: Body
    model: Model
    adapter: str | None
    http: aiohttp.ClientSession
    _is_stream: bool | None = None  # known once the answer has begun

    async def run(self) -> None:
        """Until the answer is whole or the client has left. The engine cancels a request whose connection closes."""
        answering, leaving = asyncio.create_task(self._answer()), asyncio.ensure_future(self.request.receive())
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
            leaving.cancel()
        await asyncio.wait([answering])
        if not answering.cancelled():
            answering.result()

    async def _answer(self) -> None:
        self.model.usage.requests += 1
        for may_repeat in (True, False):
            engine, began = await self.model.acquire(), time.monotonic()
            try:
                await self._relay(engine)
                return
            except aiohttp.ClientError as error:
                never_arrived = isinstance(error, aiohttp.ClientConnectorError)
                is_blameless = never_arrived or time.monotonic() - began < _ALREADY_DEAD_SECONDS
            finally:
                self.model.release()
            # Shielded, so that a client that leaves cannot stop the clean-up halfway.
            failure = await asyncio.shield(self._explain_break(engine))
            if self._is_stream is not None or not (is_blameless and may_repeat):
                break
        refusal = Refusal.from_failure(failure, status=502)
        if self._is_stream is None:
            raise refusal
        if self._is_stream:
            await self.send({"type": "http.response.body", "body": refusal.build_event(self.route)})

    async def _relay(self, engine: RunningEngine) -> None:
        data, described = self.body.address_to(self.adapter or engine.served_name)
        headers = {name: value for name, value in self.request.headers.items() if name not in _NOT_SENT}
        url, query = engine.url + self.route, self.request.query_params.multi_items()
        async with self.http.post(url, data=data, params=query, headers=headers | described | engine.headers) as reply:
            # An engine whose core has died goes on answering with errors for a moment.
            if reply.status >= 500 and not await engine.is_healthy(self.http):
                raise aiohttp.ServerConnectionError
            returned = [(n, v) for name, v in reply.raw_headers if (n := name.lower()) not in _NOT_RETURNED]
            # An answer of known length is read first, since no error can be sent once a part of it has gone out.
            whole = await reply.read() if reply.content_length else b""
            self._is_stream = reply.content_type == "text/event-stream"
            await self.send({"type": "http.response.start", "status": reply.status, "headers": returned})
            await self._copy_answer(whole or await reply.content.readany(), reply.content)
        await self.send({"type": "http.response.body"})

    async def _copy_answer(self, piece: bytes, rest: aiohttp.StreamReader) -> None:
        """Counts each event as a token, and corrects that at the end if the answer gives its usage."""
        model, counted, tail = self.model, 0, b""
        while piece:
            await self.send({"type": "http.response.body", "body": piece, "more_body": True})
            events = piece.count(b"data: {") if self._is_stream else 0
            counted, tail = counted + events, (tail + piece[-_TAIL_BYTES:])[-_TAIL_BYTES:]
            model.usage.tokens += events
            model.last_progress = time.monotonic()
            piece = await rest.readany()
        model.usage.tokens += max((routes.read_output_tokens(tail) or 0) - counted, 0)

    async def _explain_break(self, engine: RunningEngine) -> SparkserveError:
        model = self.model
        dropped = SparkserveError(
            f"{model.name} dropped the request.", f"See: sparkserve logs {model.name}", code="no-answer"
        )
        if model.engine is engine and model.state == "ready" and await engine.is_healthy(self.http):
            return dropped
        await engine.wait_for_death()
        await model.condemn(engine, dropped)
        await asyncio.shield(engine.ended)
        return engine.failure or SparkserveError(
            f"{model.name} was stopped.", "Send the request again.", code="stopped"
        )
