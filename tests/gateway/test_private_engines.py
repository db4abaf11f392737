"""Only the gateway's own user can reach an engine behind it."""

import asyncio
import socket
import stat
from dataclasses import replace

import httpx
import pytest

from sparkserve.core.planned import PlanInputs
from sparkserve.core.units import MIB
from sparkserve.resolve import plans
from sparkserve.runtime import launch, privacy
from sparkserve.store import servers
from support import gateways
from support.engines import wait_for
from support.projects import make_options

LOAD = "vllm:num_requests_running 2\nvllm:num_requests_waiting 1\n"


@pytest.fixture(autouse=True)
def short_state_folder(isolated, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("s")))
    yield
    gateways.commands.run("down", "--all")


@pytest.fixture
def prepare(model):
    def prepare(**options):
        planned = plans.plan_model(str(model()), make_options(**{"hardware": "h100", "name": "a"} | options))
        return launch.prepare_launch(replace(planned, inputs=PlanInputs(is_private=True)))

    return prepare


def find_engine(cli):
    return next(each for each in cli("ps", "--json").json["servers"] if each["gateway"])


def test_an_engine_listens_on_a_socket_in_a_closed_folder(child_engine, model, cli):
    gateways.write_config(
        child_engine, model(), a={"hardware": "cpu", "memory": "4GiB", "env": {"CHILD_METRICS": LOAD}}
    )
    path = servers.locate_socket("a")
    path.parent.mkdir(parents=True)
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    gateway = gateways.Gateway.start()
    assert gateway.ask("a").status_code == 200
    assert stat.S_IMODE(path.parents[1].stat().st_mode) == 0o700
    shown = find_engine(cli)
    assert (shown["url"], shown["port"], shown["in_flight"]) == (f"http+unix://{path}", 0, 2)
    assert shown["measured_bytes"] > MIB
    assert cli("doctor", "--url", shown["url"]).code == 0
    assert wait_for(lambda: gateway.read_status()["models"][0]["measured_bytes"]) > MIB
    assert cli("restart", "a").code == 0
    assert gateway.ask("a").status_code == 200
    gateway.http.post("/unload", json={"model": "a"})
    assert not path.exists()


def test_a_path_too_long_for_a_socket_gives_a_secret_that_nothing_shows(child_engine, model, cli, children):
    name = "a" * 79
    entry = {"hardware": "cpu", "memory": "4GiB", "args": ["--api-key", "typed"]}
    gateways.write_config(child_engine, model(), **{name: entry})
    assert gateways.Gateway.start().ask(name).status_code == 200
    url, (child,) = find_engine(cli)["url"], children()
    assert httpx.get(f"{url}/v1/models", headers={"Authorization": "Bearer typed"}, trust_env=False).status_code == 401
    shown = [*child["argv"], cli("ps", "--json").out, cli("logs", name).out, cli("restart", name, "--json").out]
    assert "secret-" not in " ".join(shown)


@pytest.mark.parametrize(("ours", "engines"), [(0o002, 0o022), (0o077, 0o077)])
def test_no_other_user_may_write_to_the_sockets_that_an_engine_makes(configure, ours, engines):
    configure(a={})
    gateways.Gateway.start(umask=ours).ask("a")
    assert stat.S_IMODE(servers.locate_socket("a").stat().st_mode) == 0o777 & ~engines


def test_requests_wait_while_the_backlog_is_full(serve):
    gateway = serve(a={"env": {"CHILD_BACKLOG": "1"}})
    assert asyncio.run(gateways.open_streams(gateway.url, "a", 200, "")) == {"whole": 200}


def test_sglang_gets_secrets_in_a_file_in_place_of_typed_keys(prepare):
    prepared = prepare(engine="sglang", engine_version="1.0.1", args=("--api-key", "typed"))
    assert not {"typed", prepared.key} & set(prepared.command.argv)
    assert list(prepared.private_files.values()) == [f"api-key: {prepared.key}\n"]


@pytest.mark.parametrize(
    ("options", "is_open"),
    [
        ({}, False),
        ({"engine": "sglang"}, False),
        ({"engine": "transformers"}, True),
        ({"engine_version": "0.36.0", "args": ("--grpc-port", "9000")}, True),
    ],
)
def test_an_engine_that_cannot_be_closed_is_named(prepare, options, is_open):
    prepared = prepare(**options)
    found = privacy.check_reach(prepared.plan, "a", has_socket=bool(prepared.socket), has_key=bool(prepared.key))
    assert [each.code for each in found] == ["engine-not-private"] * is_open
