"""Accepts connections, and never more than the gateway has open files for. The others wait in the kernel's queue."""

import asyncio
import contextlib
import ipaddress
import logging
import socket
import ssl
import time
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from sparkserve.gateway import limits

_KEEP_ALIVE_SECONDS = 75
_CROWDED_KEEP_ALIVE_SECONDS = 5
_HEADER_BYTES = 2**16
_HANDSHAKE_SECONDS = 10
_TLS_HELLO = b"\x16"  # the first byte of a handshake


def open_socket(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listening = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, limits.STALL_SECONDS * 1000)
    listening.setblocking(False)
    return listening


def is_own_address(peer: tuple[Any, ...] | None, own: tuple[Any, ...] | None) -> bool:
    """Return True if a connection between these two addresses comes from this machine."""
    return bool(peer and own and (peer[0] == own[0] or ipaddress.ip_address(peer[0]).is_loopback))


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
        self._handshakes: set[asyncio.Task[None]] = set()
        self._has_closed_one = asyncio.Event()

    async def accept_forever(self, listening: socket.socket, tls: ssl.SSLContext | None = None) -> None:
        loop = asyncio.get_running_loop()
        while True:
            while len(self._idle_since) + len(self._handshakes) >= self._most_connections:
                await self._make_room()
            try:
                connection, _ = await loop.sock_accept(listening)
                if tls:
                    self._handshakes.add(task := loop.create_task(self._shake_hands(connection, tls)))
                    task.add_done_callback(self._handshakes.remove)
                else:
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

    async def _shake_hands(self, connection: socket.socket, tls: ssl.SSLContext) -> None:
        """Take up a connection with TLS. This machine may do without, since a certificate seldom names 127.0.0.1."""
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(_HANDSHAKE_SECONDS):
                is_own = is_own_address(connection.getpeername(), connection.getsockname())
                is_plain = is_own and await _peek(connection) != _TLS_HELLO
                await loop.connect_accepted_socket(self, connection, ssl=None if is_plain else tls)
        except OSError:
            connection.close()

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


async def _peek(connection: socket.socket) -> bytes:
    """Wait for a connection's first byte, and return it without taking it."""
    loop, has_data = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection, has_data.set)
    try:
        await has_data.wait()
    finally:
        loop.remove_reader(connection)
    return connection.recv(1, socket.MSG_PEEK)
