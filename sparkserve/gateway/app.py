"""The gateway's routes. A path that is not listed here or in `engines.routes.FORWARDED` reaches no engine."""

import asyncio
import posixpath
from dataclasses import dataclass
from typing import Any, Literal

from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.types import Receive, Scope, Send

from sparkserve.catalog import folders
from sparkserve.engines import routes
from sparkserve.gateway import access, bodies, status
from sparkserve.gateway.errors import Refusal
from sparkserve.gateway.models import Model, Surroundings
from sparkserve.gateway.orders import LOAD, RESTART, UNLOAD
from sparkserve.gateway.proxy import Exchange
from sparkserve.gateway.roster import Roster

PAGE, STATUS = "/", "/status"
_PAGE_POLICY = (
    "default-src 'none'; connect-src 'self'; img-src data:; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "frame-ancestors 'none'"
)


@dataclass(frozen=True)
class App:
    roster: Roster
    around: Surroundings
    key: str | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, route = Request(scope, receive), posixpath.normpath("/" + scope["path"].lstrip("/"))
        try:
            if route != routes.HEALTH:
                access.require_access(request.headers, request.method, self.key, is_private=route in (PAGE, STATUS))
            response = await self._respond(request, route, send)
        except Refusal as refusal:
            response = refusal.build_response(route)
        except ClientDisconnect:
            return
        if response:
            await response(scope, receive, send)

    async def _respond(self, request: Request, route: str, send: Send) -> Response | None:
        if request.method in ("GET", "HEAD") and (response := self._show(route)):
            return response
        if request.method != "POST" or route not in (*routes.FORWARDED, LOAD, UNLOAD, RESTART):
            raise Refusal(404, "no-such-route", f"The gateway does not serve {request.method} {route[:200]}.")
        body = await bodies.read_body(request)
        model, adapter = self.roster.find_model(body.model)
        if route in (LOAD, UNLOAD, RESTART):
            if route != LOAD:
                await self._unload(model, "stop" if route == RESTART else "unload")
            if route != UNLOAD:
                await self._load(model)
            return JSONResponse({"model": model.name, "state": model.state})
        await Exchange(request, send, route, body, model, adapter, self.around.http).run()
        return None

    def _show(self, route: str) -> Response | None:
        if route == routes.HEALTH:
            return JSONResponse({"status": "ok"})
        if route == routes.MODELS:
            return JSONResponse(
                {"object": "list", "data": list(map(self._describe_name, self.roster.names)), "has_more": False}
            )
        if route.startswith(f"{routes.MODELS}/"):
            return JSONResponse(self._describe_name(route.removeprefix(f"{routes.MODELS}/")))
        if route == PAGE:
            page = (folders.locate_shipped("templates") / "status.html").read_bytes()
            return HTMLResponse(page, headers={"Content-Security-Policy": _PAGE_POLICY})
        if route == STATUS:
            return JSONResponse(status.describe_gateway(self.roster, self.around.history))
        if route == routes.METRICS:
            page = status.format_metrics(status.describe_gateway(self.roster, self.around.history))
            return Response(page, media_type="text/plain; version=0.0.4")
        return None

    def _describe_name(self, name: str) -> dict[str, Any]:
        """With the fields of both OpenAI's API and Anthropic's."""
        model, _ = self.roster.find_model(name)
        plan = model.seat.model.plan
        ours = {
            "max_model_len": plan.effective.context,
            "root": model.name,
            "state": model.state,
            "folder": str(plan.facts.checkpoint.snapshot.folder),
            "task": plan.facts.checkpoint.task,
            "workload": model.seat.alone.options.workload,
            "parses_tools": bool(plan.effective.tool_parser),
        }
        anthropic = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
        return {"id": name, "object": "model", "created": 0, "owned_by": "sparkserve", **anthropic, **ours}

    async def _load(self, model: Model) -> None:
        model.retry_at = 0  # the owner may have mended the cause
        await model.acquire()
        model.release()

    async def _unload(self, model: Model, order: Literal["unload", "stop"]) -> None:
        if model.order != "stop":
            model.order = order
        model.preloads = False
        self.around.on_change()
        while model.order or model.state in ("sleeping", "stopping"):
            await asyncio.sleep(0.02)
