"""Clients that bring too much, or read too little."""

import asyncio
import gzip
import http.client
import json
import resource

import pytest

from sparkserve.gateway import limits
from support.engines import wait_for
from support.gateways import build_question, open_streams, send_without_reading

CHAT = "/v1/chat/completions"


@pytest.mark.parametrize(("hard_limit", "outcomes"), [(4096, {"whole"}), (400, {"whole", "gateway-busy"})])
def test_more_streams_than_open_files_end_whole_or_refused(serve, events, hard_limit, outcomes):
    hard_limit = min(hard_limit, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    gateway = serve(a={}, open_files=(400, hard_limit))
    gateway.ask("a")
    assert set(asyncio.run(open_streams(gateway.url, "a", 300, "slow:3"))) == outcomes
    assert gateway.ask("a").is_success
    assert events() == ["started"]


def test_a_client_that_does_not_read_holds_up_no_swap_and_still_gets_its_answer(serve):
    gateway = serve(a={}, b={})
    gateway.ask("a")
    stalled = send_without_reading(gateway.url, "a", "flood:20")
    wait_for(lambda: gateway.read_status()["models"][0]["requests"] == 2)
    assert gateway.ask("b").json()["engine"] == "b"
    assert stalled.getresponse().read().endswith(b"[DONE]\n\n")


def test_a_client_that_lags_past_its_buffer_is_dropped(serve, events):
    gateway = serve(a={}, b={})
    gateway.ask("a")
    stalled = send_without_reading(gateway.url, "a", "flood:60")
    wait_for(lambda: gateway.read_status()["models"][0]["requests"] == 2)
    assert gateway.ask("b").json()["engine"] == "b"
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        stalled.getresponse().read()
    assert gateway.read_status()["models"][0]["failures"] == 0


def test_large_bodies_are_refused_past_their_budget_and_small_ones_still_pass(serve):
    gateway, connections = serve(a={}), []
    for _ in range(4):
        connections.append(http.client.HTTPConnection(gateway.url.removeprefix("http://"), timeout=60))
        connections[-1].request("POST", CHAT, headers={"Content-Length": str(limits.BODY_BYTES)})
    refused = connections[-1].getresponse()
    assert (refused.status, refused.headers["Retry-After"]) == (503, "2")
    assert gateway.ask("a").is_success
    for connection in connections:
        connection.close()
    assert wait_for(lambda: gateway.ask("a", padding="x" * 50_000_000).is_success)


def test_a_compressed_body_is_unpacked_within_the_limit(serve):
    gateway, packed = serve(a={"aliases": ["other"]}), {"Content-Encoding": "gzip"}
    question = json.dumps(build_question("other", padding="x" * 3_000_000)).encode()
    assert gateway.http.post(CHAT, content=gzip.compress(question), headers=packed).json()["model"] == "a"
    assert gateway.http.post(CHAT, content=gzip.compress(b" " * 2**27, 1), headers=packed).status_code == 413
    assert gateway.http.post(CHAT, content=b"not gzip", headers=packed).status_code == 400
