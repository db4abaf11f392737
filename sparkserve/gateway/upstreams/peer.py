"""An entry with `url`: a model, or every model, of another server. It takes nothing of this machine."""

import asyncio
import contextlib
import os
import re
import secrets
import socket
import time
from collections.abc import Callable, Mapping
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct

from sparkserve.core.entry_kinds import PeerEntry
from sparkserve.core.errors import SparkserveError
from sparkserve.core.units import MIB
from sparkserve.engines import routes
from sparkserve.gateway.answers import EVENT_STREAM
from sparkserve.gateway.bodies import Body
from sparkserve.gateway.errors import Refusal
from sparkserve.gateway.history import History
from sparkserve.gateway.proxy import Exchange
from sparkserve.gateway.scheduling.messages import State
from sparkserve.gateway.upstreams.base import EntryStatus, Upstream
from sparkserve.runtime import api_key
from sparkserve.runtime.keeper import log_writer
from sparkserve.store import servers

_VIA = "X-Sparkserve-Via"  # a mark of each entry that a request has passed through
# The beginnings of the headers that are passed on. None can hold a key.
_SENT = ("accept", "anthropic-", "connection", "content-", "openai-beta", "user-agent", "x-request-id")
_COMMENTS = re.compile(rb"(?::[^\n]*\n|\r?\n)*")
_CONNECT_SECONDS, _SILENT_SECONDS, _KEEP_ALIVE_SECONDS = 3, 10, 3
_LIST_SECONDS, _LIST_BYTES = 10, 16 * MIB
_UP_POLL_SECONDS, _DOWN_POLL_SECONDS = 30, 3


class _Listed(Struct):
    """One model of a server's list. All but `id` are there only if the server is a gateway, or vLLM."""

    id: str
    kind: Any = None
    max_model_len: Any = None
    task: Any = None
    parses_tools: Any = None


class _List(Struct):
    data: list[_Listed]


class _Unusable(Exception):
    """One URL cannot answer, and the next may be tried."""


_FAILURES = _Unusable, aiohttp.ClientError, TimeoutError, UnicodeError  # the last is for a name that DNS cannot hold


class PeerUpstream(Upstream):
    kind = "url"

    def __init__(self, entry: PeerEntry, history: History, on_new_names: Callable[[], None]) -> None:
        self.name, self.entry = entry.name, entry
        self._history, self._on_new_names = history, on_new_names
        self._mark = secrets.token_hex(8)
        self._listed: dict[str, _Listed] = {}  # kept while it is down, so that its names get a 502 and not a 404
        self._has_answered = False
        self._failure: SparkserveError | None = None
        self._failed_at = 0.0
        self._in_flight = 0
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS, socket_factory=_open_socket),
            timeout=aiohttp.ClientTimeout(connect=_CONNECT_SECONDS),
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept-Encoding",),
        )
        self._is_retired = asyncio.Event()
        self._watching = asyncio.create_task(self._watch())

    def retire(self) -> None:
        """Close its connections once its requests have ended."""
        self._is_retired.set()

    def list_names(self) -> Mapping[str, str | None]:
        return {} if self.entry.all_models else dict.fromkeys(self.entry.names)

    def list_found_names(self) -> Mapping[str, str | None]:
        prefixes = (f"{self.name}/", "") if self.entry.all_models else ()
        return {prefix + name: name for prefix in prefixes for name in self._listed}

    def match_name(self, name: str) -> str | None:
        is_its = self.entry.all_models and name.startswith(f"{self.name}/")
        return name.removeprefix(f"{self.name}/") if is_its else None

    def require_route(self, route: str, body: Body) -> None:
        """Accept every route, since only the other server knows which it has."""

    async def deliver(self, exchange: Exchange) -> None:
        if self._mark in exchange.request.headers.get(_VIA, ""):
            message = f"The url of {self.name} leads back to {self.name}. Point it at the server that runs the model."
            raise Refusal(508, "peer-loop", message)
        self._in_flight += 1
        try:
            await self._try_urls(exchange)
        finally:
            self._in_flight -= 1

    async def load(self) -> None:
        raise Refusal(400, "not-local", f"{self.name} runs at {self.entry.urls[0]}. Load or unload it there.")

    async def unload(self, *, restarts: bool) -> None:
        await self.load()

    def describe_model(self, inner_name: str | None) -> dict[str, Any]:
        listed = self._listed.get(inner_name or self.entry.remote_name or self.name) or _Listed("")
        context = listed.max_model_len if isinstance(listed.max_model_len, int) else None
        return {
            "state": self._state,
            "max_model_len": context,
            "task": listed.task,
            "parses_tools": listed.parses_tools,
        }

    def describe_status(self) -> EntryStatus:
        return EntryStatus(
            state=self._state,
            url=self.entry.urls[0],
            context=self.describe_model(None)["max_model_len"],
            in_flight=self._in_flight,
            last_failure=self._failure.finding().as_json() | {"at": self._failed_at} if self._failure else None,
        )

    @property
    def _state(self) -> State:
        return "failed" if self._failure else "ready" if self._has_answered else "starting"

    async def _try_urls(self, exchange: Exchange) -> None:
        reasons = []
        for number, url in enumerate(self.entry.urls, 1):
            try:
                return await self._ask(url, exchange, has_next=number < len(self.entry.urls))
            except _FAILURES as error:
                reasons.append(f"{url} {_describe_error(error)}")
        raise Refusal.from_failure(self._note_down(reasons), status=502)

    async def _ask(self, url: str, exchange: Exchange, *, has_next: bool) -> None:
        sending = exchange.address_to(exchange.inner_name or self.entry.remote_name or self.name)
        headers = {name: value for name, value in sending["headers"].items() if name.lower().startswith(_SENT)}
        via = f"{exchange.request.headers.get(_VIA, '')} {self._mark}".strip()
        sending["headers"] = headers | self._build_key_headers() | {_VIA: via}
        async with self._http.post(url + exchange.route, allow_redirects=False, **sending) as reply:
            self._require_usable(reply, has_next=has_next)
            first = await _pass_comments(reply, exchange) if has_next and reply.content_type == EVENT_STREAM else b""
            self._note_up()
            try:
                await exchange.relay(reply, first=first)
            except _FAILURES:
                raise Refusal.from_failure(self._note_down([f"{url} broke off its answer"]), status=502) from None

    def _build_key_headers(self) -> dict[str, str]:
        if not (variable := self.entry.key_variable):
            return {}
        if not (key := os.environ.get(variable, "").strip()) or not (key.isascii() and key.isprintable()):
            raise _Unusable(f"was not asked, since {variable} holds no key where the gateway runs")
        return api_key.build_headers(key)

    def _require_usable(self, reply: aiohttp.ClientResponse, *, has_next: bool) -> None:
        """Raise for an answer that is about this gateway and not about the request, or that another URL may better."""
        if reply.status == 401:
            variable = self.entry.key_variable
            raise _Unusable(f"refused the key in {variable}" if variable else "wants a key: set key_variable")
        if 300 <= reply.status < 400:
            raise _Unusable("answered with a redirect, which is not followed")
        if has_next and (reply.status >= 500 or reply.status in (404, 429)):
            raise _Unusable(f"answered {reply.status}")

    async def _watch(self) -> None:
        """Keep its state and its list of models fresh until it is retired, and then close its connections."""
        async with self._http:
            asked_at = -float("inf")
            while not self._is_retired.is_set():
                if self._failure or time.monotonic() - asked_at > _UP_POLL_SECONDS:
                    asked_at = time.monotonic()
                    await self._read_models()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._is_retired.wait(), _DOWN_POLL_SECONDS)
            while self._in_flight:
                await asyncio.sleep(1)

    async def _read_models(self) -> None:
        reasons = []
        for url in self.entry.urls:
            try:
                listed = await self._list_models(url)
            except _FAILURES as error:
                reasons.append(f"{url} {_describe_error(error)}")
                continue
            # Its own peers are left out, or two gateways that take in each other would list names without end.
            own = (each for each in listed if each.kind != "url" or not self.entry.all_models)
            self._listed = {each.id: each for each in own if each.id.isprintable() and 0 < len(each.id) <= 200}
            self._on_new_names()
            self._note_up()
            return
        self._note_down(reasons)

    async def _list_models(self, url: str) -> list[_Listed]:
        asking = self._http.get(url + routes.MODELS, headers=self._build_key_headers(), allow_redirects=False)
        async with asyncio.timeout(_LIST_SECONDS), asking as reply:
            self._require_usable(reply, has_next=False)
            data = bytearray()
            while len(data) < _LIST_BYTES and (piece := await reply.content.readany()):
                data += piece
        with contextlib.suppress(ValueError, RecursionError):
            return msgspec.json.decode(data, type=_List).data
        if self.entry.all_models or reply.status >= 500:
            raise _Unusable(f"answered {reply.status} with no list of models")
        return []  # a server need not have the route

    def _note_up(self) -> None:
        if self._failure or not self._has_answered:
            self._write_log(f"{self.name} answers.")
        self._has_answered, self._failure = True, None

    def _note_down(self, reasons: list[str]) -> SparkserveError:
        message, fix = f"{self.name} cannot be used: {'; '.join(reasons)}.", "It is served again as soon as it answers."
        if not self._failure:
            self._failed_at = time.time()
            self._history.failure_counts[self.name] += 1
            self._write_log(message)
        self._failure = SparkserveError(message, fix, code="peer-down")
        return self._failure

    def _write_log(self, sentence: str) -> None:
        self._history.note(sentence)
        path, is_first = servers.locate_log(self.name), not (self._has_answered or self._failure)
        with contextlib.suppress(OSError):
            if is_first:
                os.close(log_writer.begin_log(path))
            with path.open("a") as log:
                log.write(f"{time.strftime('%F %T')} {sentence}\n")


async def _pass_comments(reply: aiohttp.ClientResponse, exchange: Exchange) -> bytes:
    """Pass on the comments with which a stream waits, and return what follows. Raise if that is no answer."""
    rest = b""
    while b"\n" not in rest and len(rest) < MIB:
        if not (piece := await reply.content.readany()):
            raise _Unusable("ended its stream with no answer")
        comments = _COMMENTS.match(rest := rest + piece)
        assert comments
        if comments[0]:
            await exchange.write_comment(comments[0])
        rest = rest[comments.end() :]
    if rest.startswith(b"event: error"):
        raise _Unusable("answered with an error")
    return rest


def _describe_error(error: Exception) -> str:
    match error:
        case _Unusable():
            return str(error)
        case aiohttp.ClientConnectorCertificateError():
            return f"has a certificate that is not trusted ({getattr(error.certificate_error, 'verify_message', '')})"
        case aiohttp.ClientConnectorError(errno=int(number)) if number > 1:
            return f"cannot be reached ({os.strerror(number)})"
        case aiohttp.ClientConnectorError():
            return f"cannot be reached ({error.strerror})"
    return "does not answer" if isinstance(error, TimeoutError) else "dropped the connection"


def _open_socket(address: Any) -> socket.socket:
    """Return a socket that fails soon after its link is cut, however long the server may think in silence."""
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    made.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 2)
    made.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 2)
    made.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _SILENT_SECONDS * 1000)
    return made
