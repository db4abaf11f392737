"""Accepts connections, and never more than the gateway has open files for. The others wait in the kernel's queue."""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from sparkserve.gateway import limits

_KEEP_ALIVE_SECONDS = 75
_CROWDED_KEEP_ALIVE_SECONDS = 5
_HEADER_BYTES = 2**16


def open_socket(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listening = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, limits.STALL_SECONDS * 1000)
    listening.setblocking(False)
    return listening


class Listener(web.Server):
    def __init__(self, respond: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]], connections: int) -> None:
        silent = logging.Logger(__name__, logging.CRITICAL)  # aiohttp's own messages quote what a client sent
        super().__init__(
            self._handle,
            handler_cancellation=True,
            access_log=None,
            logger=silent,
            keepalive_timeout=_KEEP_ALIVE_SECONDS,
            max_field_size=_HEADER_BYTES,
        )
        self._respond = respond
        self._most_connections = connections
        self._idle_since: dict[Any, float | None] = {}  # by connection; None during a request
        self._has_closed_one = asyncio.Event()

    async def accept_forever(self, listening: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        while True:
            while len(self._idle_since) >= self._most_connections:
                await self._make_room()
            try:
                connection, _ = await loop.sock_accept(listening)
                await loop.connect_accepted_socket(self, connection)
            except OSError:  # the client has gone already, or the whole machine is out of files
                await asyncio.sleep(0.1)

    def connection_made(self, handler: Any, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        self._idle_since[handler] = time.monotonic()

    def connection_lost(self, handler: Any, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        self._idle_since.pop(handler, None)
        self._has_closed_one.set()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.protocol in self._idle_since:
            self._idle_since[request.protocol] = None
        try:
            return await self._respond(request)
        finally:
            if request.protocol in self._idle_since:
                self._idle_since[request.protocol] = time.monotonic()

    async def _make_room(self) -> None:
        """Close the connections that have long been idle, and wait a moment for any to close."""
        for handler, since in self._idle_since.items():
            if since and time.monotonic() - since > _CROWDED_KEEP_ALIVE_SECONDS:
                handler.force_close()
        self._has_closed_one.clear()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._has_closed_one.wait(), 1)
