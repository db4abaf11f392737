"""The gateway's routes. A path that is not listed here or in `engines.routes` reaches no engine."""

import posixpath
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from aiohttp import web

from sparkserve.catalog import folders
from sparkserve.engines import routes
from sparkserve.gateway import access, bodies, limits, presets, status, tasks
from sparkserve.gateway.answers import AnswerWriter, ClientGone
from sparkserve.gateway.dispatcher import Dispatcher
from sparkserve.gateway.errors import Refusal
from sparkserve.gateway.lending import Lender
from sparkserve.gateway.meter import MemoryMeter
from sparkserve.gateway.proxy import Exchange
from sparkserve.gateway.roster import Roster
from sparkserve.gateway.upstreams.base import Upstream
from sparkserve.runtime.orders import LOAD, LOANS, RESTART, STATUS, UNLOAD

PAGE = "/"
_PAGE_POLICY = (
    "default-src 'none'; connect-src 'self'; img-src data:; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "frame-ancestors 'none'"
)

Handler = Callable[[web.BaseRequest, str], Awaitable[web.StreamResponse]]  # from a request and its route


class App:
    def __init__(self, roster: Roster, dispatcher: Dispatcher, key: str | None, most_requests: int) -> None:
        self._roster, self._dispatcher, self._key = roster, dispatcher, key
        self._meter, self._lender = MemoryMeter(), Lender(dispatcher)
        self._requests = limits.Quota(most_requests)
        self._bodies = limits.Quota(limits.ALL_BODIES_BYTES)
        self._lag = limits.Quota(limits.ALL_LAG_BYTES)
        # A route that ends in a slash stands for all those below it.
        self.routes: dict[tuple[str, str], Handler] = {
            ("GET", routes.HEALTH): self._show_health,
            ("GET", routes.MODELS): self._list_models,
            ("GET", f"{routes.MODELS}/"): self._show_model,
            ("GET", PAGE): self._show_page,
            ("GET", STATUS): self._show_status,
            ("GET", routes.METRICS): self._show_metrics,
            ("GET", LOANS): self._lender.show_terms,
            ("POST", LOANS): self._lender.lend,
            **{("POST", route): self._obey for route in (LOAD, UNLOAD, RESTART)},
            **{("POST", route): self._forward for route in routes.FORWARDED},
            **{(method, f"{routes.RESPONSES}/"): self._refuse_stored for method in ("GET", "POST", "DELETE")},
        }

    async def respond(self, request: web.BaseRequest) -> web.StreamResponse:
        route = posixpath.normpath("/" + request.path.lstrip("/"))
        try:
            if route != routes.HEALTH:
                access.require_access(
                    request.headers, request.method, self._key, is_private=route in (PAGE, STATUS, LOANS)
                )
            return await self._find_handler(request.method, route)(request, route)
        except Refusal as refusal:
            body, headers = refusal.build_body(route), refusal.build_headers()
            response = web.Response(status=refusal.status, body=body, headers=headers, content_type="application/json")
            if refusal.code == "gateway-busy":
                response.force_close()
            return response
        except (ClientGone, ConnectionError):
            return web.Response(status=499)

    def _find_handler(self, method: str, route: str) -> Handler:
        method = "GET" if method == "HEAD" else method
        for key in (route, "/".join(route.split("/")[:3]) + "/"):
            if handler := self.routes.get((method, key)):
                return handler
        raise Refusal(404, "no-such-route", f"The gateway does not serve {method} {route[:200]}.")

    async def _forward(self, request: web.BaseRequest, route: str) -> web.StreamResponse:
        with self._requests.lease() as take_place, self._bodies.lease() as hold_body, self._lag.lease() as hold_lag:
            self._require_place(take_place)
            body = await bodies.read_body(request, hold_body)
            upstream, inner_name = self._find_model(body)
            if self._roster.presets and (preset := self._roster.presets.get(body.read_field("model"))):
                body = presets.apply_preset(preset, route, body)
            upstream.require_route(route, body)
            answer = AnswerWriter(request, hold_lag)
            await Exchange(request, route, body, upstream.name, inner_name, answer, self._dispatcher).run(
                upstream.deliver
            )
            return answer.response

    async def _obey(self, request: web.BaseRequest, route: str) -> web.Response:
        """Load, unload or restart a model, and answer once that is done."""
        with self._bodies.lease() as hold_body:
            upstream, inner_name = self._find_model(await bodies.read_body(request, hold_body))
        if route != LOAD:
            await upstream.unload(restarts=route == RESTART)
        if route != UNLOAD:
            await upstream.load()
        return web.json_response({"model": upstream.name, "state": upstream.describe_model(inner_name)["state"]})

    def _require_place(self, take_place: Callable[[int], bool]) -> None:
        if not take_place(1):
            message = (
                f"The gateway holds its limit of {self._requests.limit} requests, which follows from `ulimit -Hn`. "
                "Try again shortly."
            )
            raise Refusal(503, "gateway-busy", message, retry_seconds=1)

    def _find_model(self, body: bodies.Body) -> tuple[Upstream, str | None]:
        if not (name := body.read_field("model")) or not isinstance(name, str):
            raise Refusal(400, "no-model", f"The request names no model. GET {routes.MODELS} lists them.")
        return self._roster.find_model(name)

    async def _refuse_stored(self, _: web.BaseRequest, __: str) -> web.Response:
        raise tasks.explain_no_store(404)

    async def _show_health(self, _: web.BaseRequest, __: str) -> web.Response:
        return web.json_response({"status": "ok"})

    async def _list_models(self, _: web.BaseRequest, __: str) -> web.Response:
        data = [self._describe_name(name) for name in self._roster.names]
        return web.json_response({"object": "list", "data": data, "has_more": False})

    async def _show_model(self, _: web.BaseRequest, route: str) -> web.Response:
        return web.json_response(self._describe_name(route.removeprefix(f"{routes.MODELS}/")))

    async def _show_page(self, _: web.BaseRequest, __: str) -> web.Response:
        page = (folders.locate_shipped("templates") / "status.html").read_text(encoding="utf-8")
        return web.Response(text=page, content_type="text/html", headers={"Content-Security-Policy": _PAGE_POLICY})

    async def _show_status(self, _: web.BaseRequest, __: str) -> web.Response:
        described = status.describe_gateway(self._roster, self._dispatcher, await self._meter.read())
        return web.json_response(described | {"loans": msgspec.to_builtins(self._lender.loans)})

    async def _show_metrics(self, _: web.BaseRequest, __: str) -> web.Response:
        page = status.format_metrics(status.describe_gateway(self._roster, self._dispatcher, {}))
        return web.Response(body=page, headers={"Content-Type": "text/plain; version=0.0.4"})

    def _describe_name(self, name: str) -> dict[str, Any]:
        """Describe a name that requests may use, with the fields of both OpenAI's API and Anthropic's."""
        upstream, inner_name = self._roster.find_model(name)
        unknown = dict.fromkeys(("max_model_len", "folder", "task", "workload", "parses_tools"))
        ours = {"root": upstream.name, "kind": upstream.kind, **unknown, **upstream.describe_model(inner_name)}
        anthropic = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
        return {"id": name, "object": "model", "created": 0, "owned_by": "sparkserve", **anthropic, **ours}
