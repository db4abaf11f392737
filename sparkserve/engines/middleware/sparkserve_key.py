"""ASGI middleware that makes vLLM ask for its API key on every route but /health.

sparkserve copies this file to where the engine imports it, so it uses only the standard library. Units and scripts
name the module, the class and the variables, which therefore never change.
"""

from __future__ import annotations

import hashlib
import hmac
import os
from collections.abc import Awaitable, Callable
from typing import Any

_REFUSAL = b'{"error":"Unauthorized"}'


class RequireKey:
    """Passes on the requests that hold a key, as a bearer token or in x-api-key. With no key set, it refuses all."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self.app = app

    async def __call__(self, scope: dict[str, Any], receive: object, send: Callable[[Any], Awaitable[None]]) -> None:
        if scope["type"] == "lifespan" or _is_public(scope):
            await self.app(scope, receive, send)
        elif key := _find_valid_key(scope):
            # vLLM's own check comes next, and reads only a bearer token.
            others = [header for header in scope["headers"] if header[0] != b"authorization"]
            scope["headers"] = [*others, (b"authorization", b"Bearer " + key)]
            await self.app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})  # the handshake then gets a 403
        else:
            headers = [(b"content-type", b"application/json"), (b"www-authenticate", b"Bearer")]
            await send({"type": "http.response.start", "status": 401, "headers": headers})
            await send({"type": "http.response.body", "body": _REFUSAL})


def _is_public(scope: dict[str, Any]) -> bool:
    """Return True for a health check, and for a browser's preflight, which vLLM answers without running a route."""
    if scope.get("method") == "OPTIONS":
        return {b"origin", b"access-control-request-method"} <= dict(scope["headers"]).keys()
    health = ("/health", f"{scope.get('root_path') or ''}/health")
    return scope.get("method") in ("GET", "HEAD") and scope["path"] in health


def _find_valid_key(scope: dict[str, Any]) -> bytes | None:
    headers: dict[bytes, bytes] = dict(scope["headers"])
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    offered = (token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""))
    return next((each for each in offered for key in _list_keys(scope) if _are_equal(each, key)), None)


def _list_keys(scope: dict[str, Any]) -> list[bytes]:
    """Return the server's keys. As in vLLM, those of --api-key outrank a variable."""
    typed = getattr(getattr(scope["app"].state, "args", None), "api_key", None)
    keys = typed or [os.environ.get("VLLM_API_KEY") or os.environ.get("SPARKSERVE_API_KEY", "").strip()]
    return [os.fsencode(key) for key in keys if key]


def _are_equal(one: bytes, other: bytes) -> bool:
    """Return True if two keys are equal, in a time that tells nothing of them, not even their length."""
    return hmac.compare_digest(hashlib.sha256(one).digest(), hashlib.sha256(other).digest())
