"""Makes SGLang refuse other sites' pages, where its CORS middleware would let in any.

The engine's Python runs this file as it starts, because its folder is first on PYTHONPATH. SGLang has no other place
to add a check. It imports nothing of sparkserve.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.machinery
import importlib.util
import runpy
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

_FOLDER = Path(__file__).parent


def guard_cors() -> None:
    cors = importlib.import_module("starlette.middleware.cors").CORSMiddleware
    answer, guard = cors.__call__, runpy.run_path(str(_FOLDER / "origin_guard.py"))

    async def judge(self: Any, scope: dict[str, Any], receive: object, send: Callable[[Any], Awaitable[None]]) -> None:
        headers = dict(scope.get("headers", ()))
        if not (self.allow_all_origins and guard["is_foreign"](headers.get(b"origin", b""), headers.get(b"host", b""))):
            await answer(self, scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})  # the handshake then gets a 403
        else:
            await send(
                {"type": "http.response.start", "status": 403, "headers": [(b"content-type", b"application/json")]}
            )
            await send({"type": "http.response.body", "body": guard["ERROR"]})

    cors.__call__ = judge


def run_hidden_customization() -> None:
    """Run the sitecustomize that this one hides, such as an image's own."""
    later = sys.path[sys.path.index(str(_FOLDER)) + 1 :]
    if (spec := importlib.machinery.PathFinder.find_spec("sitecustomize", later)) and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    try:
        run_hidden_customization()  # first, since it may extend the path
    finally:
        with contextlib.suppress(ImportError):  # the engine's tools may run another Python
            guard_cors()
