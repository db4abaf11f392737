"""Writes an answer to a client. One that reads slowly is given a buffer, so that it never holds up a model."""

import asyncio
from collections.abc import Callable

from aiohttp import web

from sparkserve.gateway import limits

EVENT_STREAM = "text/event-stream"


class ClientGone(Exception):
    """The client has left, or was dropped for not reading. That is no fault of an engine's."""


class _Response(web.StreamResponse):
    _send_headers_immediately = False  # they go with the first data, which saves a tenth of a request's time


class AnswerWriter:
    def __init__(self, request: web.BaseRequest, reserve: Callable[[int], bool]) -> None:
        """`reserve` sets how many bytes of the budget for lagging clients this one holds."""
        if not request.transport:
            raise ClientGone
        self.response: web.StreamResponse = _Response()
        self._request, self._transport, self._reserve = request, request.transport, reserve

    @property
    def is_stream(self) -> bool:
        return self.response.prepared and self.response.content_type == EVENT_STREAM

    async def write(self, data: bytes) -> None:
        """Send data, after the headers if it is the first. It waits only for a client that is past its buffer."""
        try:
            if not self.response.prepared:
                self._transport.set_write_buffer_limits(high=2 * limits.LAG_BYTES)
                await self.response.prepare(self._request)
            await self.response.write(data)
            lag = self._transport.get_write_buffer_size()
            if lag > limits.LAG_BYTES or not self._reserve(lag):
                async with asyncio.timeout(limits.CATCH_UP_SECONDS):
                    await self.flush()
        except (ConnectionError, TimeoutError):
            self.abort()
            raise ClientGone from None

    async def flush(self) -> None:
        """Wait until the client has taken all that was written."""
        if self._transport.get_write_buffer_size():
            self._transport.set_write_buffer_limits(high=0)
            await self._request.writer.drain()
            self._transport.set_write_buffer_limits(high=2 * limits.LAG_BYTES)

    def abort(self) -> None:
        self._transport.abort()
