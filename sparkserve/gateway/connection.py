"""The gateway's HTTP connections to one engine, and the address at which that engine listens."""

import asyncio
import contextlib
import errno
import ipaddress
import secrets
from dataclasses import replace
from typing import Any, Self

import aiohttp

from sparkserve.core.command import LOOPBACK
from sparkserve.core.errors import SparkserveError
from sparkserve.core.options import Options
from sparkserve.core.planned import PlannedModel
from sparkserve.core.sleep import SleepCall
from sparkserve.engines import routes
from sparkserve.runtime import api_key, ports
from sparkserve.runtime.launch import Launch

_KEEP_ALIVE_SECONDS = 3  # less than the engines' own 5, so that they never close a connection as we use it
_HEALTH_SECONDS = 25
_OWN_TROUBLE = {errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.EADDRNOTAVAIL}


def choose_private_address(model: PlannedModel) -> Options:
    """Return the model's options with a host and port. One that can sleep gets an address that no page can guess."""
    host = str(ipaddress.ip_address("127.1.0.1") + secrets.randbelow(253 << 16)) if model.plan.sleep else LOOPBACK
    return replace(model.options, host=host, port=ports.choose_private_port(host))


def is_own_trouble(error: BaseException) -> bool:
    """Return True if a call failed for lack of something in the gateway, and so says nothing of the engine."""
    return isinstance(error, OSError) and error.errno in _OWN_TROUBLE


class EngineConnection:
    def __init__(self, launch: Launch) -> None:
        self.served_name = launch.site.served_name
        self._launch = launch
        # It adds nothing but the key. An engine's own certificate, if it has one, is for another name.
        self._http = aiohttp.ClientSession(
            launch.url,
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS, ssl=False),
            headers=api_key.build_headers(launch.key),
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
            async with asyncio.timeout(_HEALTH_SECONDS), self.request("GET", routes.HEALTH) as reply:
                return bool(reply.ok)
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
        name, headers = self._launch.name, api_key.build_headers(self._launch.admin_key or self._launch.key)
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
