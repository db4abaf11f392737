"""The middleware that guards vLLM's routes, in a real Starlette app."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import PlainTextResponse
from starlette.routing import Route, WebSocketRoute
from starlette.testclient import TestClient
from starlette.websockets import WebSocketDisconnect

from sparkserve.engines import middleware
from sparkserve.engines.middleware.sparkserve_key import RequireKey


def serve(typed=None, root_path=""):
    async def greet(socket):
        await socket.accept()
        await socket.send_text("hello")

    def echo(request):
        return PlainTextResponse(request.headers.get("authorization"))

    routes = [WebSocketRoute("/{path:path}", greet), Route("/{path:path}", echo, methods=["GET", "POST", "OPTIONS"])]
    app = Starlette(routes=routes, middleware=[Middleware(RequireKey)])
    app.state.args = SimpleNamespace(api_key=typed)
    return TestClient(app, root_path=root_path)


@pytest.mark.parametrize("variable", ["VLLM_API_KEY", "SPARKSERVE_API_KEY"])
@pytest.mark.parametrize("headers", [{"Authorization": "bearer k"}, {"x-api-key": "k", "Authorization": "Bearer no"}])
def test_the_key_reaches_the_engine_as_a_bearer_token(monkeypatch, variable, headers):
    monkeypatch.setenv(variable, "k")
    with serve() as http:
        assert http.post("/invocations", headers=headers).text == "Bearer k"


@pytest.mark.parametrize("offered", ["", "Bearer", "Bearer ", "Basic k", "k", "Bearer kk", b"Bearer \xff"])
@pytest.mark.parametrize("key", ["k", ""])
def test_anything_else_is_refused_even_if_no_key_is_set(monkeypatch, key, offered):
    monkeypatch.setenv("VLLM_API_KEY", key)
    assert serve().get("/metrics", headers={"Authorization": offered, "x-api-key": ""}).status_code == 401


@pytest.mark.parametrize(("offered", "status"), [("one", 200), ("two", 200), ("k", 401)])
def test_typed_keys_outrank_the_variable(monkeypatch, offered, status):
    monkeypatch.setenv("VLLM_API_KEY", "k")
    assert serve(["one", "two"]).get("/load", headers={"x-api-key": offered}).status_code == status


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("GET", "/health", 200),
        ("GET", "/api/health", 200),
        ("GET", "/health_generate", 401),
        ("GET", "/v1/responses/health", 401),
        ("POST", "/health", 401),
        ("OPTIONS", "/metrics", 401),
    ],
)
def test_only_health_is_open(method, path, status):
    assert serve(["k"], root_path="/api").request(method, path).status_code == status


def test_a_websocket_needs_the_key():
    with serve(["k"]).websocket_connect("/v1/realtime", headers={"Authorization": "Bearer k"}) as socket:
        assert socket.receive_text() == "hello"
    with pytest.raises(WebSocketDisconnect), serve(["k"]).websocket_connect("/health"):
        pass


def test_its_copy_is_mended_and_needs_only_the_standard_library():
    middleware.install()
    (middleware.locate_folder() / "sparkserve_key.py").write_text("damaged")
    middleware.install()
    code = f"import sparkserve_key; {middleware.NAME}"
    assert subprocess.run([sys.executable, "-S", "-c", code], cwd=middleware.locate_folder()).returncode == 0
