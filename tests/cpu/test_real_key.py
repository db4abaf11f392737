"""With a key, real vLLM answers no route without it, health aside."""

import re
from pathlib import Path

import httpx
import pytest

from sparkserve.bench import subjects
from support.commands import TEST_MODEL

pytestmark = pytest.mark.cpu_engine


@pytest.fixture
def http(cpu_server):
    with httpx.Client(base_url=cpu_server["url"], trust_env=False, timeout=120) as client:
        yield client


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer wrong", "x-api-key": "wrong"}])
def test_every_route_but_health_asks_for_the_key(http, key, headers):
    paths = http.get("/openapi.json", headers={"Authorization": f"Bearer {key}"}).json()["paths"]
    assert {"/invocations", "/tokenize", "/v1/chat/completions"} < paths.keys()
    routes = [(method, re.sub(r"\{.*?\}", "x", path)) for path, methods in paths.items() for method in methods]
    routes += [("get", path) for path in ("/metrics", "/metrics/", "/docs", "/openapi.json")]
    statuses = {route: http.request(*route, headers=headers).status_code for route in routes}
    print(len(statuses), "routes")
    assert {route: status for route, status in statuses.items() if status != 401} == {("get", "/health"): 200}


@pytest.mark.parametrize("route", ["/invocations", "/v1/messages"])
def test_anthropics_header_opens_a_route(http, key, route):
    body = {"model": TEST_MODEL, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
    assert http.post(route, json=body, headers={"x-api-key": key}).status_code == 200


def test_a_browsers_preflight_reaches_vllms_own_answer(http):
    reply = http.options("/v1/models", headers={"Origin": "http://localhost", "Access-Control-Request-Method": "GET"})
    assert "GET" in reply.headers["access-control-allow-methods"]


def test_bench_reads_the_metrics(cpu_server):
    assert subjects.reach_url(cpu_server["url"], None).endpoint.fetch_metrics().pool_tokens


def test_the_key_is_in_none_of_the_servers_files(cpu_server, key):

    home = Path(cpu_server["environment"]["XDG_CACHE_HOME"]).parent
    assert [path for path in home.rglob("*") if path.is_file() and key.encode() in path.read_bytes()] == []
