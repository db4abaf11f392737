"""The test model through real vLLM, with the client that users have."""

import pytest

from support.commands import TEST_MODEL, run

pytestmark = pytest.mark.cpu_engine

QUESTION = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "max_tokens": 12}


@pytest.fixture
def chat(cpu_server, key):
    import openai

    client = openai.OpenAI(base_url=f"{cpu_server['url']}/v1", api_key=key)
    return lambda **more: client.chat.completions.create(model=TEST_MODEL, temperature=0, **QUESTION, **more)


def test_answers(chat):
    assert "Paris" in chat().choices[0].message.content


def test_streams(chat):
    pieces = [chunk.choices[0].delta.content or "" for chunk in chat(stream=True)]
    assert len(pieces) > 3
    assert "Paris" in "".join(pieces)


def test_kv_pool_is_the_one_predicted(cpu_server):
    predicted = cpu_server["memory"]["max_concurrency"] * cpu_server["context"]
    assert cpu_server["observed"]["kv_tokens"] == pytest.approx(predicted, rel=0.01)


def test_is_listed_and_has_a_log(cpu_server):
    env = cpu_server["environment"]
    (server,) = run("ps", "--json", env=env).json["servers"]
    assert (server["served_name"], server["state"]) == (TEST_MODEL, "ready")
    assert "Application startup complete" in run("logs", env=env).out
