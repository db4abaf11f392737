"""With a proxy in the environment, none of our own clients sends it what is meant for a model."""

import json
import select
import socket
import sys

import pytest

from sparkserve.bench.endpoint import Endpoint
from sparkserve.bench.evaluation import Harness
from sparkserve.core.errors import SparkserveError
from support import commands, entries, gateways
from support.engines import free_port


@pytest.fixture(autouse=True)
def proxy(isolated, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{listener.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        yield
        assert select.select([listener], [], [], 0)[0] == []


@pytest.fixture
def started(model, child_engine, monkeypatch):
    monkeypatch.setenv("SPARKSERVE_API_KEY", "sesame-1234")
    variables = {"CHILD_CHAT": json.dumps([{"content": "Par"}, {"content": "is."}])}
    entries.write_entries(child_engine, model(), tiny={"port": free_port(), "env": variables})
    return commands.run("up", "tiny", "-d", "--json").json


def test_the_probes_the_chat_and_the_bench(started):
    assert commands.run("chat", "tiny", "A private question").out.strip() == "Paris."
    assert commands.run("ps").code == 0
    assert commands.run("bench", "tiny", "--streams", 1, "--json").json["results"]


def test_the_gateway_and_its_orders(model, tmp_path):
    gateways.write_config(gateways.make_sleepy_engine(tmp_path / "engine"), model(), chat={})
    gateways.Gateway.start()
    assert commands.run("chat", "chat", "A private question").code == 0


def test_the_harness_is_told_to_pass_it_by(started, tmp_path):
    harness = tmp_path / "lm_eval"
    program = "from urllib.request import proxy_bypass\nexit('passes: %s' % proxy_bypass('127.0.0.1'))"
    harness.write_text(f"#!{sys.executable}\n{program}")
    harness.chmod(0o755)
    with pytest.raises(SparkserveError, match="passes: True"):
        Harness(str(harness), ("task",)).run(Endpoint(started["url"], "tiny", "sesame-1234"), None)
