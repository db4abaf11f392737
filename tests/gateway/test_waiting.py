"""Requests that wait for a load, starts that are cancelled, and requests that no load would help."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai
import pytest

from support.engines import is_alive, wait_for
from support.gateways import build_question

CHAT = "/v1/chat/completions"
ENDLESS = {"env": {"CHILD_DELAY": "600"}}


def test_a_waiting_stream_gets_comments_and_a_later_failure_raises_in_each_client(serve, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    slow = {"memory": "10GiB", "env": {"CHILD_DELAY": "11"}}
    gateway = serve(slow=slow, broken={"memory": "10GiB", "env": {"CHILD_FAIL": "1"}})
    ours = {"api_key": "none", "max_retries": 0}
    gpt, claude = openai.OpenAI(base_url=f"{gateway.url}/v1", **ours), anthropic.Anthropic(base_url=gateway.url, **ours)
    question = {"messages": [{"role": "user", "content": "?"}], "stream": True}
    with ThreadPoolExecutor(6) as pool:
        raw = pool.submit(gateway.ask, "slow", stream=True)
        wait_for(lambda: gateway.read_states()["slow"] == "starting")
        whole = pool.submit(lambda: list(gpt.chat.completions.create(model="slow", **question)))
        memory = "out of memory"
        failing = {
            pool.submit(lambda: list(gpt.chat.completions.create(model="slow", user="refuse", **question))): "too long",
            pool.submit(lambda: list(gpt.chat.completions.create(model="broken", **question))): memory,
            pool.submit(lambda: list(gpt.responses.create(model="broken", input="?", stream=True))): memory,
            pool.submit(lambda: list(claude.messages.create(model="broken", max_tokens=1, **question))): memory,
        }
    assert raw.result().text.startswith(": slow is starting: loading weights\n\n")
    assert "Paris" in "".join(chunk.choices[0].delta.content for chunk in whole.result())
    for future, cause in failing.items():
        with pytest.raises((openai.APIError, anthropic.APIError), match=cause):
            future.result()


def test_an_unload_cancels_a_start(serve, children):
    gateway = serve(a=ENDLESS)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(gateway.ask, "a")
        (child,) = wait_for(children)
        assert gateway.http.post("/unload", json={"model": "a"}).json()["state"] == "stopped"
    assert waiting.result().json()["error"]["code"] == "stopped"
    assert not is_alive(child["pid"])


def test_a_start_whose_client_has_left_is_cancelled_for_another_model(serve, children):
    gateway = serve(a=ENDLESS, b={})
    with contextlib.suppress(httpx.TimeoutException):
        gateway.http.post(CHAT, json=build_question("a"), timeout=1)
    (child,) = wait_for(children)
    assert gateway.ask("b").is_success
    assert not is_alive(child["pid"])
    assert gateway.read_status()["models"][0]["failures"] == 0


@pytest.mark.parametrize(("said", "state"), [("Capturing CUDA graphs", "ready"), ("Loading safetensors", "asleep")])
def test_a_wake_goes_beside_a_start_unless_that_is_measuring_memory(serve, said, state):
    slow = {"memory": "10GiB", "env": {"CHILD_DELAY": "600", "CHILD_SAY": said}}
    gateway = serve(sleeper={"memory": "10GiB"}, slow=slow)
    for route in ("/load", "/unload"):
        gateway.http.post(route, json={"model": "sleeper"})
    with contextlib.suppress(httpx.TimeoutException):
        gateway.http.post("/load", json={"model": "slow"}, timeout=0.5)
    wait_for(lambda: gateway.read_status()["models"][1]["phase"] in ("capturing CUDA graphs", "loading weights"))
    with contextlib.suppress(httpx.TimeoutException):
        gateway.http.post(CHAT, json=build_question("sleeper"), timeout=60 if state == "ready" else 1)
    assert gateway.read_states() == {"sleeper": state, "slow": "starting"}


def test_a_request_that_the_engine_would_refuse_starts_nothing(serve, events):
    gateway = serve(chat={}, vectors={"task": "embed"})
    wrong = gateway.ask("vectors")
    assert wrong.status_code == 400
    assert "It has /v1/embeddings" in wrong.json()["error"]["message"]
    stored = gateway.ask("chat", route="/v1/responses", previous_response_id="resp_1")
    for reply in (stored, gateway.http.get("/v1/responses/resp_1")):
        assert reply.json()["error"]["code"] == "no-stored-responses"
    assert events() == []


def test_an_engine_whose_store_is_on_gets_its_stored_responses(serve):
    gateway = serve(chat={"env": {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}})
    reply = gateway.ask("chat", route="/v1/responses", previous_response_id="resp_1")
    assert json.loads(reply.json()["body"])["previous_response_id"] == "resp_1"
