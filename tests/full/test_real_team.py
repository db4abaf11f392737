"""Two keys and two presets on real vLLM, through the makers' own clients: the usage is the engine's own count."""

import contextlib
import re
from pathlib import Path

import pytest
import tomlkit

from sparkserve import disk
from sparkserve.runtime.probe.client import Client
from sparkserve.store import servers
from support.commands import TEST_MODEL, run
from support.gateways import Gateway

pytestmark = pytest.mark.full

PROMPT = "Tell me all about the purple walrus of Zanzibar. " * 20
QUESTION = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 9}


def read_engine_counts(name):
    """Gives the tokens in and out by the engine's own metrics, which the gateway's counts do not come from."""
    server = servers.require_running(name)
    with contextlib.closing(Client(server.url, server.secret)) as client:
        page = client.send("/metrics", 60).text
    found = (re.findall(rf"^vllm:{kind}_tokens_total.* (\S+)$", page, re.M) for kind in ("prompt", "generation"))
    return [round(sum(map(float, each))) for each in found]


def use_openai(url, key):
    import openai

    client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=900)
    assert client.chat.completions.create(model="brief", **QUESTION).usage.completion_tokens == 2
    assert client.chat.completions.create(model="long", **QUESTION).usage.completion_tokens == 13
    assert all(
        each.choices and not each.usage
        for each in client.chat.completions.create(model="chat", stream=True, **QUESTION)
    )
    asked = client.chat.completions.create(
        model="chat", stream=True, stream_options={"include_usage": True}, **QUESTION
    )
    assert list(asked)[-1].usage
    client.completions.create(model="chat", prompt=PROMPT, max_tokens=4)
    assert all(
        each.choices for each in client.completions.create(model="chat", prompt=PROMPT, max_tokens=4, stream=True)
    )
    client.responses.create(model="chat", input=PROMPT, max_output_tokens=16)
    list(client.responses.create(model="chat", input=PROMPT, max_output_tokens=16, stream=True))


def use_anthropic(url, key):
    import anthropic

    client = anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, timeout=900)
    assert client.messages.create(model="brief", **QUESTION).usage.output_tokens == 2
    with client.messages.stream(model="chat", **QUESTION) as stream:
        assert "".join(stream.text_stream)


def read_usage():
    return {each["key"]: each for each in run("usage", "--json").json["usage"]}


def test_usage_is_the_engines_own_count_for_each_key_and_outlives_a_restart(real_engines):
    config = {
        "defaults": {"engine_path": str(real_engines / "vllm-cpu")},
        "models": {"chat": {"model": TEST_MODEL, "context": "1K"}},
        "presets": {
            "brief": {"model": "chat", "set": {"max_tokens": 2}},
            "long": {"model": "chat", "set": {"max_tokens": 13, "ignore_eos": True}},
        },
    }
    Path("sparkserve.toml").write_text(tomlkit.dumps(config))
    keys = {name: run("key", "add", name).out.strip() for name in ("ann", "bob")}
    gateway, counted = Gateway.start(), {}
    assert run("up", "chat", "-d", seconds=900).code == 0
    for name, use in (("ann", use_openai), ("bob", use_anthropic)):
        before = read_engine_counts("chat")
        use(gateway.url, keys[name])
        counted[name] = [now - then for now, then in zip(read_engine_counts("chat"), before, strict=True)]
    assert sorted(each.name for each in servers.list_running()) == ["chat", "gateway"]

    sums = read_usage()
    assert {name: [each["input_tokens"], each["output_tokens"]] for name, each in sums.items()} == counted
    assert all(0 < each["cached_tokens"] < each["input_tokens"] for each in sums.values())
    assert run("restart", "gateway", seconds=300).code == 0
    assert read_usage() == sums
    assert len(gateway.using(keys["bob"]).http.get("/usage").json()["recent"]) == 2

    folders = Path(), disk.locate_state_folder(), disk.locate_cache_folder(), disk.locate_config_folder()
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    secrets = [each.encode() for each in ("purple walrus", *keys.values())]
    assert [path for path in files if any(each in path.read_bytes() for each in secrets)] == []
    print(sums)
