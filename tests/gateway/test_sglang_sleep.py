"""SGLang sleeps, and wakes as the model that it was."""

import socket
from dataclasses import replace
from pathlib import Path

import pytest

from sparkserve.core.checkpoint import Quantization
from sparkserve.engines.sglang.sleep import find_sleep_method
from sparkserve.resolve import plans
from sparkserve.runtime import api_key
from sparkserve.store import servers
from support import engines, gateways
from support.projects import make_options

SWAPPED = ["started", "/release_memory_occupation", "/resume_memory_occupation"]


@pytest.fixture(scope="module")
def sleepy_engine(tmp_path_factory):
    folder = engines.environment(tmp_path_factory.mktemp("sleepy-sglang"), "sglang", "1.0.1")
    source = Path(gateways.__file__).with_name("sleepy_sglang.py").read_text()
    next(folder.glob("lib/*/site-packages/sglang/launch_server.py")).write_text(source)
    return folder


@pytest.fixture
def plan_for(model):
    options = {"hardware": "h100", "engine": "sglang", "engine_version": "1.0.1"}
    return lambda *args: plans.plan_model(str(model()), make_options(**options, args=args)).plan


def swap(gateway):
    return [gateway.ask(name, route="/v1/responses").status_code for name in "aba"]


@pytest.mark.parametrize("entry", [{}, {"args": ["--api-key", "sesame"]}])
def test_it_sleeps_by_a_key_that_no_command_or_log_shows(serve, events, children, entry):
    assert swap(serve(a=entry, b={})) == [200] * 3
    assert events("a") == SWAPPED
    first = children()[0]
    assert first["admin_key"] not in " ".join(first["argv"])
    assert first["admin_key"] not in servers.locate_log("a").read_text()


def test_a_model_that_wakes_under_another_name_is_started_again(serve, events):
    gateway = serve(a={"env": {"CHILD_RENAME": "1"}}, b={})
    assert swap(gateway) == [200] * 3
    assert events("a") == [*SWAPPED, "started"]


def test_its_warm_up_passes_by_the_proxy(serve, monkeypatch):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{refusing.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "localhost,127.0.0.1")
        assert serve(a={}, b={}).ask("a").status_code == 200


def test_the_users_own_admin_key_is_kept(plan_for, monkeypatch):
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", "exported")
    assert api_key.choose_admin_key(plan_for()) == ("exported", {"--admin-api-key": "exported"})
    assert api_key.choose_admin_key(plan_for("--admin-api-key", "typed")) == ("typed", {})


@pytest.mark.parametrize(
    ("args", "method", "reloads"), [((), None, True), (("--quantization", "fp8"), None, False), ((), "fp8", False)]
)
def test_a_build_that_keeps_the_name_reloads_only_unquantized_weights(plan_for, args, method, reloads):
    plan = plan_for(*args)
    release = replace(plan.facts.release, table=replace(plan.facts.release.table, behaviours=()))
    checkpoint = replace(plan.facts.checkpoint, quantization=Quantization(method))
    plan = replace(plan, facts=replace(plan.facts, release=release, checkpoint=checkpoint))
    assert bool(find_sleep_method(plan, 2)) == reloads
