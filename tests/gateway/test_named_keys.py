"""Named keys: who may use which route and model, and the owner's own commands beside them."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest

from sparkserve import disk
from sparkserve.engines import routes
from sparkserve.gateway import limits
from sparkserve.gateway.app import App
from sparkserve.store import gateway_keys
from support import commands
from support.engines import wait_for
from support.gateways import Gateway, add_key

# Who gets past the door with no key, a revoked one, an ordinary one and an admin's. A new route must be added here.
EVERYONE, ANY_KEY, ADMINS = ("in", "in", "in", "in"), (401, 401, "in", "in"), (401, 401, 403, "in")
EXPECTED = {
    **{("GET", route): EVERYONE for route in ("/health", "/", "/page/")},
    **{("GET", route): ANY_KEY for route in ("/whoami", "/usage", "/v1/models", "/v1/models/")},
    **{("POST", route): ANY_KEY for route in routes.FORWARDED},
    **{(method, "/v1/responses/"): ANY_KEY for method in ("GET", "POST", "DELETE")},
    **{("GET", route): ADMINS for route in ("/status", "/logs", "/metrics", "/loans")},
    **{("POST", route): ADMINS for route in ("/load", "/unload", "/restart", "/loans")},
}
ELSEWHERE = {"X-Forwarded-For": "192.0.2.7"}


def knock(gateway, method, route, headers=None):
    path = route if route == "/" or not route.endswith("/") else f"{route}a"
    status = gateway.http.request(method, path, content="{}" if method == "POST" else None, headers=headers).status_code
    return status if status in (401, 403) else "in"


def test_every_route_has_a_rule_that_is_tested():
    assert App.list_routes(Mock()).keys() == EXPECTED.keys()


def test_each_route_with_no_key_a_revoked_one_an_ordinary_one_and_an_admins(serve):
    gateway = serve(a={})
    assert knock(gateway, "GET", "/status") == "in"
    managing = {route for route in EXPECTED if knock(gateway, *route, ELSEWHERE) == 403}
    assert managing == {route for route, who in EXPECTED.items() if who == ADMINS} - {("GET", "/metrics")}
    callers = [gateway, *(gateway.using(add_key(name, admin=name != "ann")) for name in ("gone", "ann", "root"))]
    assert knock(callers[1], "GET", "/status") == "in"
    gateway_keys.remove_key("gone")
    assert {route: tuple(knock(each, *route) for each in callers) for route in EXPECTED} == EXPECTED


def test_the_commands_keep_only_a_private_hash(cli):
    secret = cli("key", "add", "ann", "--model", "a", "--at-once", "2", "--expires", "30d").out.strip()
    stored = gateway_keys.locate_file()
    assert secret.startswith("sk-") and secret not in stored.read_text() + cli("key", "list").out
    assert stored.stat().st_mode & 0o777 == 0o600
    (listed,) = cli("key", "list", "--json").json["keys"]
    assert (listed["models"], listed["at_once"], round((listed["expires"] - time.time()) / 86400)) == (["a"], 2, 30)
    assert "already" in cli("key", "add", "ann").err
    assert "Did you mean ann" in cli("key", "rm", "anne").err
    assert cli("key", "rm", "ann", "--json").json["keys"] == []


@pytest.mark.parametrize(
    "words", ["=cmd", "owner", "a --expires 2001-01-01", "a --expires nand", "a --expires 1e99d", "a --admin --model b"]
)
def test_a_bad_key_is_refused_and_closes_nothing(cli, words):
    assert cli("key", "add", *words.split()).code == 2
    assert not gateway_keys.is_closed()


def test_the_gateway_stays_closed_whatever_becomes_of_the_file(serve, cli):
    secret = add_key("ann")
    gateway, stored = serve(a={}), gateway_keys.locate_file()
    whole = stored.read_text()
    for text in ("", whole[:-9], "{}", json.dumps(json.loads(whole) | {"version": 99})):
        stored.write_text(text)
        assert [knock(each, "GET", "/v1/models") for each in (gateway, gateway.using(secret))] == [401, 401]
        assert (cli("key", "add", "bob").code, stored.read_text()) == (2, text)
    stored.write_text(whole)
    assert knock(gateway.using(secret), "GET", "/v1/models") == "in"
    gateway_keys.remove_key("ann")
    assert knock(gateway, "GET", "/v1/models") == 401
    stored.unlink()
    assert knock(gateway, "GET", "/v1/models") == 401


def test_a_keys_limits_on_models_requests_and_time(serve, events):
    gateway = serve(a={"aliases": ["gpt-4"]}, b={"aliases": ["secret"]})
    ann = gateway.using(add_key("ann", models=("gpt-4",), at_once=1))
    assert [each["id"] for each in ann.http.get("/v1/models").json()["data"]] == ["a", "gpt-4"]
    assert [ann.ask(name).status_code for name in ("a", "gpt-4", "b", "secret")] == [200, 200, 403, 403]
    assert (ann.http.get("/v1/models/b").status_code, events("b")) == (403, [])
    with ThreadPoolExecutor() as pool:
        assert sorted(each.status_code for each in pool.map(ann.ask, "aa", ["slow:1"] * 2)) == [200, 429]
    assert "has expired" in gateway.using(add_key("old", expires=time.time())).ask("a").text


def test_a_limit_on_models_holds_through_presets(configure):
    configure(a={}, b={})
    with Path("sparkserve.toml").open("a") as file:
        file.write("".join(f'[presets.{name}-cold]\nmodel = "{name}"\nset = {{ seed = 1 }}\n' for name in "ab"))
    gateway = Gateway.start()
    callers = [gateway.using(add_key(name, models=(name,))) for name in ("a", "a-cold")]
    statuses = [[each.ask(name).status_code for name in ("a", "a-cold", "b-cold")] for each in callers]
    assert statuses == [[200, 200, 403], [403, 200, 403]]


def test_a_flood_is_overtaken_and_its_backlog_ends_with_its_key(serve):
    gateway = serve(a={"args": ["--max-num-seqs", "1"]})
    ann, bob, root = (gateway.using(add_key(name, admin=name == "root")) for name in ("ann", "bob", "root"))
    bob.ask("a")
    with ThreadPoolExecutor(30) as pool:
        flood = [pool.submit(ann.ask, "a", "slow:0.5") for _ in range(30)]
        wait_for(lambda: root.read_status()["models"][0]["requests"] == 31)
        assert bob.ask("a").is_success
        gateway_keys.remove_key("ann")
    assert [each.result().status_code for each in flood].count(401) > 15


def test_no_key_can_take_all_of_a_quota():
    quota = limits.Quota(100)
    with quota.lease("ann") as first, quota.lease("ann") as second, quota.lease("bob") as other:
        assert (first(50), second(1), other(25)) == (True, False, True)
    with quota.lease() as alone:
        assert alone(100)


def test_the_owners_commands_need_nothing_exported(serve, cli):
    add_key("ann")
    gateway = serve(a={})
    assert "Paris" in commands.run("chat", "a", "Hello").out
    assert next(each for each in cli("ps", "--json").json["servers"] if each["is_gateway"])["in_flight"] == 0
    assert [cli(*words).code for words in (("restart", "a"), ("up", "a", "-d"), ("restart", "gateway"))] == [0, 0, 0]
    holder = commands.spawn("serve", "--hold", "a")
    wait_for(lambda: gateway.using(gateway_keys.derive_owner_key()).read_states()["a"] == "ready")
    holder.terminate()
    assert commands.finish(holder, 60).code == 0
    agent = gateway.using(cli("key", "agent").out.strip())
    assert [knock(agent, "GET", route) for route in ("/v1/models", "/status")] == ["in", 403]
    assert knock(agent, "GET", "/v1/models", ELSEWHERE) == 401
    files = b"".join(path.read_bytes() for path in disk.locate_state_folder().rglob("*") if path.is_file())
    assert gateway_keys.derive_owner_key().encode() not in files
