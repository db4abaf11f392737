"""The gateway's routes. A path that is not listed here or in `engines.routes` reaches no engine."""

import posixpath
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from aiohttp import web

from sparkserve.core.units import plural
from sparkserve.engines import routes
from sparkserve.gateway import bodies, limits, presets, status, tasks
from sparkserve.gateway.access import AccessRule, Caller, Gatekeeper
from sparkserve.gateway.answers import AnswerWriter, ClientGone
from sparkserve.gateway.dispatcher import Dispatcher
from sparkserve.gateway.errors import Refusal
from sparkserve.gateway.lending import Lender
from sparkserve.gateway.meter import MemoryMeter
from sparkserve.gateway.page import files, logs
from sparkserve.gateway.page.background import BackgroundOrders
from sparkserve.gateway.proxy import Exchange
from sparkserve.gateway.roster import Roster
from sparkserve.gateway.upstreams.base import Upstream
from sparkserve.gateway.usage import report
from sparkserve.gateway.usage.meter import RequestMeter
from sparkserve.gateway.usage.recorder import Recorder
from sparkserve.runtime.orders import LOAD, LOANS, RESTART, STATUS, UNLOAD, WHOAMI

USAGE = "/usage"

Handler = Callable[[web.BaseRequest, str, Caller], Awaitable[web.StreamResponse]]  # the text is the route


class App:
    def __init__(
        self, roster: Roster, dispatcher: Dispatcher, gatekeeper: Gatekeeper, recorder: Recorder, most_requests: int
    ) -> None:
        self._roster, self._dispatcher, self._gatekeeper, self._recorder = roster, dispatcher, gatekeeper, recorder
        self._meter, self._lender = MemoryMeter(), Lender(dispatcher)
        self._background = BackgroundOrders(dispatcher.history)
        self._requests = limits.Quota(most_requests)
        self._bodies = limits.Quota(limits.ALL_BODIES_BYTES)
        self._lag = limits.Quota(limits.ALL_LAG_BYTES)
        self._open_requests: Counter[str] = Counter()  # by key
        self._routes = self.list_routes()

    def list_routes(self) -> dict[tuple[str, str], tuple[AccessRule, Handler]]:
        """Return each route with its rule. One that ends in a slash stands for all those below it."""
        return {
            ("GET", routes.HEALTH): (AccessRule.OPEN, self._show_health),
            **{("GET", route): (AccessRule.OPEN, files.send_file) for route in (files.PAGE, files.FILES)},
            ("GET", routes.MODELS): (AccessRule.USE, self._list_models),
            ("GET", f"{routes.MODELS}/"): (AccessRule.USE, self._show_model),
            **{("POST", route): (AccessRule.USE, self._forward) for route in routes.FORWARDED},
            **{
                (verb, f"{routes.RESPONSES}/"): (AccessRule.USE, self._refuse_stored)
                for verb in ("GET", "POST", "DELETE")
            },
            ("GET", WHOAMI): (AccessRule.VIEW, self._show_caller),
            ("GET", USAGE): (AccessRule.VIEW, self._show_usage),
            ("GET", routes.METRICS): (AccessRule.WATCH, self._show_metrics),
            ("GET", STATUS): (AccessRule.MANAGE, self._show_status),
            ("GET", logs.LOGS): (AccessRule.MANAGE, self._show_log),
            ("GET", LOANS): (AccessRule.MANAGE, self._lender.show_terms),
            ("POST", LOANS): (AccessRule.MANAGE, self._lender.lend),
            **{("POST", route): (AccessRule.MANAGE, self._obey) for route in (LOAD, UNLOAD, RESTART)},
        }

    async def respond(self, request: web.BaseRequest) -> web.StreamResponse:
        route = posixpath.normpath("/" + request.path.lstrip("/"))
        try:
            rule, handler = self._find_route(request.method, route)
            response = await handler(request, route, self._gatekeeper.admit(request, rule))
        except Refusal as refusal:
            body, headers = refusal.build_body(route), refusal.build_headers()
            if "x-requested-with" in request.headers:  # a page that has a sign-in of its own
                headers.pop("WWW-Authenticate", None)
            response = web.Response(status=refusal.status, body=body, headers=headers, content_type="application/json")
            if refusal.code == "gateway-busy":
                response.force_close()
        except (ClientGone, ConnectionError):
            return web.Response(status=499)
        if not response.prepared:
            response.headers.update(self._gatekeeper.build_origin_headers(request.headers))
        return response

    def _find_route(self, method: str, route: str) -> tuple[AccessRule, Handler]:
        method = "GET" if method == "HEAD" else method
        if found := self._routes.get((method, route)):
            return found
        for depth in (3, 2):
            if found := self._routes.get((method, "/".join(route.split("/")[:depth]) + "/")):
                return found
        return (
            (AccessRule.OPEN, self._answer_preflight) if method == "OPTIONS" else (AccessRule.USE, self._refuse_route)
        )

    async def _forward(self, request: web.BaseRequest, route: str, caller: Caller) -> web.StreamResponse:
        """Pass a request to its model, and record it however it ends."""
        meter = RequestMeter(caller.key.name, route)
        self._open_requests[caller.key.name] += 1
        try:
            return await self._exchange(request, route, caller, meter)
        except Refusal as refusal:
            meter.row.status = refusal.status
            raise
        finally:
            self._open_requests[caller.key.name] -= 1
            self._recorder.record(meter.finish())

    async def _exchange(
        self, request: web.BaseRequest, route: str, caller: Caller, meter: RequestMeter
    ) -> web.StreamResponse:
        with (
            self._requests.lease(caller.turn) as take_place,
            self._bodies.lease(caller.turn) as hold_body,
            self._lag.lease(caller.turn) as hold_lag,
        ):
            self._require_place(take_place, caller)
            body = await bodies.read_body(request, hold_body)
            upstream, inner_name = self._find_model(body, caller)
            if self._roster.presets and (preset := self._roster.presets.get(body.read_field("model"))):
                body = presets.apply_preset(preset, route, body)
            body = meter.ask_for_usage(body, upstream.name)
            upstream.require_route(route, body)
            answer = AnswerWriter(request, hold_lag)
            answer.response.headers.update(self._gatekeeper.build_origin_headers(request.headers))
            about = self._dispatcher, caller, self._gatekeeper.keyring, meter
            await Exchange(request, route, body, upstream.name, inner_name, answer, *about).run(upstream.deliver)
            return answer.response

    async def _obey(self, request: web.BaseRequest, route: str, caller: Caller) -> web.Response:
        """Load, unload or restart a model, and answer once that is done, unless the sender prefers not to wait."""
        with self._bodies.lease() as hold_body:
            upstream, inner_name = self._find_model(await bodies.read_body(request, hold_body), caller)

        async def obey() -> None:
            if route != LOAD:
                await upstream.unload(restarts=route == RESTART)
            if route != UNLOAD:
                await upstream.load()

        if "respond-async" in request.headers.get("prefer", ""):
            self._background.begin(upstream.name, route, obey)
            return web.json_response({"model": upstream.name}, status=202)
        await obey()
        return web.json_response({"model": upstream.name, "state": upstream.describe_model(inner_name)["state"]})

    def _require_place(self, take_place: Callable[[int], bool], caller: Caller) -> None:
        if (key := caller.key).at_once and self._open_requests[key.name] > key.at_once:
            message = f"The key {key.name} may have {plural(key.at_once, 'request')} at once. Try again shortly."
            raise Refusal(429, "key-busy", message, retry_seconds=1)
        if not take_place(1):
            message = (
                f"The gateway holds its limit of {self._requests.limit} requests, which follows from `ulimit -Hn`, or "
                "this key its share of them. Try again shortly."
            )
            raise Refusal(503, "gateway-busy", message, retry_seconds=1)

    def _find_model(self, body: bodies.Body, caller: Caller) -> tuple[Upstream, str | None]:
        if not (name := body.read_field("model")) or not isinstance(name, str):
            raise Refusal(400, "no-model", f"The request names no model. GET {routes.MODELS} lists them.")
        self._require_model(name, caller)
        return self._roster.find_model(name)

    def _require_model(self, name: str, caller: Caller) -> None:
        if not self._may_use(name, caller):
            message = f"The key {caller.key.name} may use only {', '.join(caller.key.models)}."
            raise Refusal(403, "model-not-allowed", message)

    def _may_use(self, name: str, caller: Caller) -> bool:
        return not caller.key.models or any(self._roster.covers(granted, name) for granted in caller.key.models)

    async def _answer_preflight(self, request: web.BaseRequest, *_: object) -> web.Response:
        return self._gatekeeper.answer_preflight(request)

    async def _refuse_route(self, request: web.BaseRequest, route: str, _: Caller) -> web.Response:
        raise Refusal(404, "no-such-route", f"The gateway does not serve {request.method} {route[:200]}.")

    async def _refuse_stored(self, *_: object) -> web.Response:
        raise tasks.explain_no_store(404)

    async def _show_health(self, *_: object) -> web.Response:
        return web.json_response({"status": "ok"})

    async def _list_models(self, _: web.BaseRequest, __: str, caller: Caller) -> web.Response:
        data = [self._describe_name(name) for name in self._roster.names if self._may_use(name, caller)]
        return web.json_response({"object": "list", "data": data, "has_more": False})

    async def _show_model(self, _: web.BaseRequest, route: str, caller: Caller) -> web.Response:
        self._require_model(name := route.removeprefix(f"{routes.MODELS}/"), caller)
        return web.json_response(self._describe_name(name))

    async def _show_caller(self, _: web.BaseRequest, __: str, caller: Caller) -> web.Response:
        own = {name: getattr(caller.key, name) for name in ("name", "models", "interfaces", "at_once", "expires")}
        return web.json_response(own | {"admin": caller.may_manage})

    async def _show_usage(self, request: web.BaseRequest, _: str, caller: Caller) -> web.Response:
        await self._recorder.flush()
        return web.Response(body=await report.describe_usage(caller, request.query), content_type="application/json")

    async def _show_log(self, request: web.BaseRequest, *_: object) -> web.Response:
        name = self._roster.find_model(request.query["model"])[0].name if "model" in request.query else None
        return logs.read_piece(name, request.query, self._dispatcher.history)

    async def _show_status(self, *_: object) -> web.Response:
        described = status.describe_gateway(self._roster, self._dispatcher, self._recorder, await self._meter.read())
        loans, refusals = msgspec.to_builtins(self._lender.loans), self._background.describe_refusals()
        return web.json_response(described | {"loans": loans, "refused_orders": refusals})

    async def _show_metrics(self, *_: object) -> web.Response:
        described = status.describe_gateway(self._roster, self._dispatcher, self._recorder, {})
        page = status.format_metrics(described, self._recorder.tallies)
        return web.Response(body=page, headers={"Content-Type": "text/plain; version=0.0.4"})

    def _describe_name(self, name: str) -> dict[str, Any]:
        """Describe a name that requests may use, with the fields of both OpenAI's API and Anthropic's."""
        upstream, inner_name = self._roster.find_model(name)
        unknown = dict.fromkeys(("max_model_len", "folder", "task", "workload", "parses_tools"))
        ours = {"root": upstream.name, "kind": upstream.kind, **unknown, **upstream.describe_model(inner_name)}
        anthropic = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
        return {"id": name, "object": "model", "created": 0, "owned_by": "sparkserve", **anthropic, **ours}
