"""The gateway's HTTP connections to one engine."""

import asyncio
import contextlib
import errno
import functools
import os
import socket
import ssl
from collections.abc import Callable
from typing import Any, Self

import aiohttp
from aiohttp.client_proto import ResponseHandler

from sparkserve.core.command import split_socket_url
from sparkserve.core.errors import SparkserveError
from sparkserve.core.sleep import SleepCall
from sparkserve.engines import routes
from sparkserve.runtime import api_key
from sparkserve.store.servers import ServerRecord

_KEEP_ALIVE_SECONDS = 3  # less than the engines' own 5, so that they never close a connection as we use it
_HEALTH_SECONDS = 25
_BACKLOG_POLL_SECONDS = 0.01
_OWN_TROUBLE = {errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.EADDRNOTAVAIL}


def is_own_trouble(error: BaseException) -> bool:
    """Return True if a call failed for lack of something in the gateway, and so says nothing of the engine."""
    return isinstance(error, OSError) and error.errno in _OWN_TROUBLE


class _SocketConnector(aiohttp.UnixConnector):
    """Connects to a unix socket, and waits while its backlog is full.

    The kernel then refuses at once, which asyncio takes for a connection that is under way, and then for one that is
    made. Its first write fails, as if the engine had dropped the request.
    """

    def __init__(self, path: str) -> None:
        super().__init__(path, limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS)
        self._turn = asyncio.Lock()  # so that only the first in line polls

    async def _create_connection(self, req: aiohttp.ClientRequest, traces: Any, timeout: Any) -> ResponseHandler:
        tls: dict[str, Any] = {"ssl": _accept_any_certificate(), "server_hostname": ""} if req.is_ssl() else {}
        try:
            async with self._turn:
                connected = await self._connect_socket()
            return (await self._loop.create_unix_connection(self._factory, sock=connected, **tls))[1]
        except OSError as error:
            raise aiohttp.ClientConnectorError(req.connection_key, error) from error

    async def _connect_socket(self) -> socket.socket:
        with contextlib.ExitStack() as on_failure:
            ours = on_failure.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK))
            while (code := ours.connect_ex(self.path)) == errno.EAGAIN:
                await asyncio.sleep(_BACKLOG_POLL_SECONDS)
            if code:
                raise OSError(code, os.strerror(code))
            on_failure.pop_all()
            return ours


@functools.cache
def _accept_any_certificate() -> ssl.SSLContext:
    """Return the TLS settings for an engine that has a certificate, which is for another name."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _make_connector(path: str | None) -> aiohttp.BaseConnector:
    if path:
        return _SocketConnector(path)
    return aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS, ssl=_accept_any_certificate())


class EngineConnection:
    def __init__(
        self,
        server: ServerRecord,
        key: str | None = None,
        admin_key: str | None = None,
        health: str = routes.HEALTH,
        accepts: Callable[[int], bool] = lambda status: status < 400,
    ) -> None:
        """`accepts` tells which statuses of the `health` path mean that the server is well."""
        self.url, self.served_name = server.url, server.served_name
        self._name, self._admin_key, self._health, self._accepts = server.name, admin_key or key, health, accepts
        url, path = split_socket_url(server.url)
        # It adds nothing but the key.
        self._http = aiohttp.ClientSession(
            url,
            connector=_make_connector(path),
            headers=api_key.build_headers(key),
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept-Encoding", "User-Agent"),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.close()

    def request(self, method: str, route: str, **more: Any) -> contextlib.AbstractAsyncContextManager[Any]:
        if self._http.closed:
            raise aiohttp.ServerDisconnectedError
        return self._http.request(method, route, allow_redirects=False, **more)

    async def is_healthy(self) -> bool:
        try:
            async with asyncio.timeout(_HEALTH_SECONDS), self.request("GET", self._health) as reply:
                return self._accepts(reply.status)
        except (aiohttp.ClientError, TimeoutError) as error:
            return is_own_trouble(error)

    async def read_work(self, seconds: float) -> list[str]:
        """Return figures that change while the engine gets work done, or none if it has no metrics."""
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(seconds), self.request("GET", routes.METRICS) as reply:
                return routes.list_work_metrics(await reply.text(errors="replace"))
        return []

    async def call(self, call: SleepCall, seconds: float) -> None:
        """Make one of the calls that put an engine to sleep or wake it."""
        name, headers = self._name, api_key.build_headers(self._admin_key)
        try:
            async with (
                asyncio.timeout(seconds),
                self.request("POST", call.route, json=call.body, headers=headers) as reply,
            ):
                reply.raise_for_status()
                await reply.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            message = f"{name} failed on {call.route} ({getattr(error, 'status', type(error).__name__)})."
            fix = f"Read its log with: sparkserve logs {name}. To stop it instead, set sleep_level = 0."
            raise SparkserveError(message, fix, code="sleep-failed") from None
