"""Passes one request to its model's server, and the answer back as it comes."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any

import aiohttp
from aiohttp import web

from sparkserve.core.units import MIB
from sparkserve.engines import routes
from sparkserve.gateway.access import Caller
from sparkserve.gateway.answers import EVENT_STREAM, AnswerWriter, ClientGone
from sparkserve.gateway.bodies import Body
from sparkserve.gateway.dispatcher import Dispatcher
from sparkserve.gateway.errors import Refusal
from sparkserve.gateway.keyring import Keyring
from sparkserve.gateway.usage.meter import RequestMeter

HOP_HEADERS = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"}
_NOT_SENT = {
    *HOP_HEADERS,
    *("authorization", "cookie", "proxy-authorization", "x-api-key"),
    *("accept-encoding", "content-encoding", "content-length", "content-type", "expect", "host", "origin"),
}
_NOT_RETURNED = {*HOP_HEADERS, "date", "server", "set-cookie"}
_SILENT_SECONDS, _COMMENT_SECONDS = 10, 5  # before a waiting stream's first comment, and between the later ones
_WHOLE_BYTES = 8 * MIB  # a shorter answer is read whole, since no error can be sent once a part of it has gone out
_RECHECK_SECONDS = 0.1  # after a longer wait, a request's key is checked again


@dataclass
class Exchange:
    request: web.BaseRequest
    route: str
    body: Body
    model: str
    inner_name: str | None  # what its server calls it, if not the entry's usual name, as with an adapter
    answer: AnswerWriter
    dispatcher: Dispatcher
    caller: Caller
    keyring: Keyring
    meter: RequestMeter

    async def run(self, deliver: Callable[["Exchange"], Awaitable[None]]) -> None:
        """Answer the request. A failure is raised as a Refusal, unless a stream has begun and can carry it."""
        self.dispatcher.history.request_counts[self.model] += 1
        try:
            await deliver(self)
        except Refusal as refusal:
            if not self.answer.response.prepared:
                raise
            self.meter.row.status = refusal.status
            if not self.answer.is_stream:
                self.answer.abort()
                raise ClientGone from None
            await self.answer.write(b"\n" + refusal.build_event(self.route))  # the blank line ends a cut event
        await self.answer.flush()

    @contextlib.contextmanager
    def comment_while_waiting(self) -> Iterator[None]:
        """Keep a stream's client and the proxies before it from timing out, with lines that they pass over."""

        async def comment() -> None:
            await asyncio.sleep(_SILENT_SECONDS)
            with contextlib.suppress(ClientGone):
                while True:
                    doing = " ".join(self.dispatcher.describe_wait(self.model).split())
                    await self.write_comment(f": {doing}\n\n".encode(errors="replace"))
                    await asyncio.sleep(_COMMENT_SECONDS)

        is_waiting = not self.dispatcher.admits_at_once(self.model, self.caller.turn) and self.body.is_stream
        task = asyncio.create_task(comment()) if is_waiting else None
        try:
            yield
        finally:
            if task:
                task.cancel()

    async def write_comment(self, lines: bytes) -> None:
        if not self.answer.response.prepared:
            self.answer.response.headers.update({"Content-Type": EVENT_STREAM, "X-Accel-Buffering": "no"})
        await self.answer.write(lines)

    def address_to(self, name: str, *, stays_connected: bool = False) -> dict[str, Any]:
        """End the wait, and return the arguments for sending the request to a server that knows the model by `name`."""
        if self.meter.end_wait() > _RECHECK_SECONDS:
            self.keyring.require_current(self.caller.key)
        data, described = self.body.address_to(name)
        headers = {name: value for name, value in self.request.headers.items() if name.lower() not in _NOT_SENT}
        if self.body.is_stream and not stays_connected:  # if it hung up unannounced, the next request would be lost
            headers["Connection"] = "close"
        return {"data": data, "params": self.request.query, "headers": headers | described}

    async def relay(
        self, reply: aiohttp.ClientResponse, on_piece: Callable[[], None] = lambda: None, first: bytes = b""
    ) -> None:
        """Pass a server's answer to the client as it comes, and count its tokens. `first` was read of it already."""
        await self._take_headers(reply)
        is_stream = reply.content_type == EVENT_STREAM
        async for piece in _read_pieces(reply, first):
            on_piece()
            await self.answer.write(self.meter.take_piece(piece, is_stream))
            if is_stream and routes.ends_stream(piece):  # a client may leave at once, and has had it all
                self.meter.row.status = reply.status
        self.meter.row.status = reply.status

    async def _take_headers(self, reply: aiohttp.ClientResponse) -> None:
        """Give the client the engine's status and headers. After comments, an engine's refusal becomes an event."""
        response = self.answer.response
        if not response.prepared:
            response.set_status(reply.status)
            response.headers.extend((n, value) for n, value in reply.headers.items() if n.lower() not in _NOT_RETURNED)
        elif reply.content_type != EVENT_STREAM:
            raise Refusal(max(reply.status, 400), "engine-refused", _read_complaint(await reply.text(errors="replace")))


async def _read_pieces(reply: aiohttp.ClientResponse, first: bytes) -> AsyncIterator[bytes]:
    """Yield an answer as it comes. A stream comes in whole lines, so that an error event can follow any piece."""
    if reply.content_length is not None and reply.content_length <= _WHOLE_BYTES:
        yield first + await reply.read()
        return
    rest, is_stream = b"", reply.content_type == EVENT_STREAM
    while piece := first or await reply.content.readany():
        piece, first = rest + piece, b""
        end = piece.rfind(b"\n") + 1 if is_stream and len(piece) < _WHOLE_BYTES else len(piece)
        piece, rest = piece[:end], piece[end:]
        yield piece
    if rest:
        yield rest


def _read_complaint(text: str) -> str:
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        document = json.loads(text)
        return str(document.get("error", document)["message"])
    return text[:1000]
