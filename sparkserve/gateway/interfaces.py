"""Forwards a program's own interface whole, on a port of its own, so that its pages cannot act as the gateway's."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Callable
from typing import Any

import aiohttp
from aiohttp import web
from yarl import URL

from sparkserve.core.errors import SparkserveError
from sparkserve.gateway import access, limits
from sparkserve.gateway.answers import AnswerWriter, ClientGone
from sparkserve.gateway.dispatcher import Dispatcher
from sparkserve.gateway.errors import Refusal
from sparkserve.gateway.listener import Listener, open_socket
from sparkserve.gateway.proxy import HOP_HEADERS
from sparkserve.gateway.scheduling.messages import Requested

_NOT_SENT = {*HOP_HEADERS, "authorization", "proxy-authorization", "x-api-key", "expect", "content-encoding"}
_CONNECTIONS = 128  # for each interface
_POLL_SECONDS = 0.25
_QUIET_SECONDS = 30  # after which an open WebSocket or stream no longer keeps its program loaded

Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


class Interfaces:
    def __init__(
        self, dispatcher: Dispatcher, gatekeeper: access.Gatekeeper, host: str, tls: ssl.SSLContext | None
    ) -> None:
        self._dispatcher, self._gatekeeper, self._host, self._tls = dispatcher, gatekeeper, host, tls
        self._lag = limits.Quota(limits.ALL_LAG_BYTES)
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        )

    async def follow_config(self) -> None:
        """Keep a port open for each program that has an `interface_port`."""
        serving: dict[tuple[str, int], asyncio.Task[None]] = {}
        async with self._http, asyncio.TaskGroup() as tasks:
            while True:
                shares = self._dispatcher.division.programs.values()
                wanted = {(each.name, each.entry.interface_port) for each in shares if each.entry.interface_port}
                for gone in serving.keys() - wanted:
                    serving.pop(gone).cancel()
                serving |= {new: tasks.create_task(self._serve(*new)) for new in wanted - serving.keys()}
                await asyncio.sleep(_POLL_SECONDS)

    async def _serve(self, name: str, port: int) -> None:
        listener = Listener(lambda request: self._respond(name, request), _CONNECTIONS)
        with await self._wait_for_port(name, port) as listening:
            try:
                await listener.accept_forever(listening, self._tls)
            finally:
                listener.pre_shutdown()
                await listener.shutdown(0.1)

    async def _wait_for_port(self, name: str, port: int) -> socket.socket:
        is_told = False
        while True:
            try:
                return open_socket(self._host, port)
            except OSError as error:
                if not is_told:
                    is_told = True
                    message = f"Its interface cannot listen on port {port}: {error.strerror}."
                    failure = SparkserveError(message, "Free it, or change interface_port.", code="port-busy")
                    self._dispatcher.history.note_failure(name, failure)
            await asyncio.sleep(1)

    async def _respond(self, name: str, request: web.BaseRequest) -> web.StreamResponse:
        try:
            access.require_interface(self._gatekeeper.admit(request, access.AccessRule.VIEW), name)
            if _is_background(request) and self._dispatcher.get_state(name) != "ready":
                raise Refusal(503, "stopped", f"{name} is not loaded. Reload its page to load it.")
            return await self._forward(name, request)
        except Refusal as refusal:
            return web.Response(status=refusal.status, text=refusal.message, headers=refusal.build_headers())
        except (ClientGone, ConnectionError):
            return web.Response(status=499)

    async def _forward(self, name: str, request: web.BaseRequest) -> web.StreamResponse:
        is_socket = request.headers.get("upgrade", "").lower() == "websocket"
        async with contextlib.AsyncExitStack() as stack:
            activity = stack.enter_context(contextlib.closing(_Activity(name, self._dispatcher)))
            async with self._dispatcher.hold(lambda ticket: Requested(ticket, name)):
                run, path = self._dispatcher.engines[name], request.rel_url.raw_path_qs
                url = URL(f"{run.connection.url}/{path.removeprefix('/')}", encoded=True)
                try:
                    opening = self._open_socket(url, request) if is_socket else self._send_request(url, request)
                    theirs = await stack.enter_async_context(opening)
                except aiohttp.WSServerHandshakeError as error:
                    raise Refusal(max(error.status, 400), "no-answer", f"{name} refused the WebSocket.") from None
                except aiohttp.ClientError:
                    raise Refusal(502, "no-answer", f"{name} did not answer. See: sparkserve logs {name}") from None
                activity.note()
            if isinstance(theirs, aiohttp.ClientResponse):
                return await self._relay(theirs, request, activity.note)
            return await _join_sockets(theirs, request, activity.note)

    def _send_request(self, url: URL, request: web.BaseRequest) -> contextlib.AbstractAsyncContextManager[Any]:
        body = request.content if request.body_exists else None
        return self._http.request(request.method, url, data=body, headers=_copy_headers(request), allow_redirects=False)

    def _open_socket(self, url: URL, request: web.BaseRequest) -> contextlib.AbstractAsyncContextManager[Any]:
        offered = request.headers.get("sec-websocket-protocol", "").replace(",", " ").split()
        return self._http.ws_connect(
            url, headers=_copy_headers(request), protocols=offered, max_msg_size=limits.BODY_BYTES
        )

    async def _relay(
        self, reply: aiohttp.ClientResponse, request: web.BaseRequest, on_piece: Callable[[], None]
    ) -> web.StreamResponse:
        with self._lag.lease() as hold_lag:
            answer = AnswerWriter(request, hold_lag)
            answer.response.set_status(reply.status)
            answer.response.headers.extend(
                (n, value) for n, value in reply.headers.items() if n.lower() not in HOP_HEADERS
            )
            await answer.write(b"")
            try:
                async for piece in reply.content.iter_any():
                    on_piece()
                    await answer.write(piece)
            except aiohttp.ClientError:
                answer.abort()
                raise ClientGone from None
            await answer.flush()
            return answer.response


class _Activity:
    """Keeps a program loaded while data flows on an open connection, as a render's progress does."""

    def __init__(self, name: str, dispatcher: Dispatcher) -> None:
        self._name, self._dispatcher = name, dispatcher
        self._has_flowed = asyncio.Event()
        self._holding: asyncio.Task[None] | None = None

    def close(self) -> None:
        if self._holding:
            self._holding.cancel()

    def note(self) -> None:
        self._has_flowed.set()
        if (not self._holding or self._holding.done()) and self._dispatcher.admits_at_once(self._name, None):
            self._holding = asyncio.create_task(self._hold_until_quiet())

    async def _hold_until_quiet(self) -> None:
        with contextlib.suppress(Refusal, TimeoutError):
            async with self._dispatcher.hold(lambda ticket: Requested(ticket, self._name)):
                while True:
                    self._has_flowed.clear()
                    await asyncio.wait_for(self._has_flowed.wait(), _QUIET_SECONDS)


def _is_background(request: web.BaseRequest) -> bool:
    """Return True for an open page's polling or reconnecting, which must not evict another model."""
    headers = request.headers
    is_from_page = "origin" in headers or "referer" in headers
    return request.method in ("GET", "HEAD") and is_from_page and "text/html" not in headers.get("accept", "")


def _copy_headers(request: web.BaseRequest) -> list[tuple[str, str]]:
    """Return the headers for the program. Host stays, for its links and its own check of the origin."""
    dropped = {*_NOT_SENT, *(["content-length"] if "content-encoding" in request.headers else [])}  # it was unpacked
    pairs = ((name, value) for name, value in request.headers.items() if name.lower() not in dropped)
    return [(name, value) for name, value in pairs if not name.lower().startswith("sec-websocket-")]


async def _join_sockets(
    theirs: aiohttp.ClientWebSocketResponse, request: web.BaseRequest, on_message: Callable[[], None]
) -> web.WebSocketResponse:
    async def copy(source: Socket, target: Socket) -> None:
        with contextlib.suppress(ConnectionError):
            async for message in source:
                on_message()
                if message.type is aiohttp.WSMsgType.TEXT:
                    await target.send_str(message.data)
                elif message.type is aiohttp.WSMsgType.BINARY:
                    await target.send_bytes(message.data)
        code = source.close_code or 0
        await target.close(code=code if code >= 1000 and code not in (1005, 1006) else aiohttp.WSCloseCode.GOING_AWAY)

    ours = web.WebSocketResponse(protocols=[theirs.protocol] if theirs.protocol else (), max_msg_size=limits.BODY_BYTES)
    await ours.prepare(request)
    await asyncio.gather(copy(ours, theirs), copy(theirs, ours))
    return ours
