"""What passes through the gateway, and what does not."""

import http.client
import json

from prometheus_client.parser import text_string_to_metric_families

from support import checkpoints
from support.engines import wait_for
from support.gateways import build_question

CHAT = "/v1/chat/completions"


def send_raw(gateway, path, headers=None, body=b'{"model": "a"}'):
    """httpx would tidy the path first."""
    connection = http.client.HTTPConnection(gateway.url.removeprefix("http://"), timeout=60)
    connection.request("POST", path, body, headers or {})
    return connection.getresponse().status


def test_names_and_bodies(serve, cli, tmp_path):
    shapes = {"A": [8, 64], "B": [64, 8]}
    tensors = {
        f"base_model.model.model.layers.0.self_attn.q_proj.lora_{part}.weight": ("F32", shape)
        for part, shape in shapes.items()
    }
    adapter = checkpoints.write_with(
        tmp_path / "sql", {"peft_type": "LORA", "r": 8, "target_modules": ["q_proj"]}, tensors
    )
    (adapter / "config.json").rename(adapter / "adapter_config.json")
    next(adapter.glob("*.safetensors")).rename(adapter / "adapter_model.safetensors")
    hearing = checkpoints.write(tmp_path / "hearing", audio_token_id=1)
    gateway = serve(a={"model": str(hearing), "aliases": ["gpt-4"], "lora": {"sql": str(adapter)}})
    assert [each["id"] for each in gateway.http.get("/v1/models").json()["data"]] == ["a", "gpt-4", "sql"]
    assert [gateway.ask(name).json()["model"] for name in ("a", "gpt-4", "sql")] == ["a", "a", "sql"]
    odd = '{ "seed": 12345678901234567890123, "model":"a",  "x": 1.10, "y": "\\ud83d é" }'
    assert gateway.http.post(CHAT, content=odd).json()["body"] == odd
    renamed = gateway.http.post(CHAT, content=odd.replace('"a"', '"gpt-4"')).json()["body"]
    assert json.loads(renamed) == json.loads(odd)
    sound = bytes(range(256))
    for name in ("a", "gpt-4"):
        form = gateway.http.post("/v1/audio/transcriptions", files={"file": ("a.wav", sound)}, data={"model": name})
        assert form.json() == {"model": b"a".hex(), "file": sound.hex()}
    assert "private question" not in cli("logs", "gateway").out + gateway.http.get("/status").text


def test_only_listed_routes_reach_an_engine_and_it_stays_on_loopback(serve, children, events):
    gateway = serve(a={"host": "0.0.0.0", "args": ["--host=0.0.0.0"]})
    assert send_raw(gateway, "//v1/./chat/completions/") == 200
    hidden = [
        "/sleep",
        "/collective_rpc",
        "/invocations",
        "/v1/../invocations",
        "/v1/%2e%2e/sleep",
        f"{CHAT}/../../../sleep",
        "/v1/load_lora_adapter",
    ]
    assert ({send_raw(gateway, path) for path in hidden}, events()) == ({404}, ["started"])
    assert children()[0]["host"] == "127.0.0.1"


def test_bad_requests_start_nothing(serve, events):
    gateway = serve(chat={})
    bodies = [b"", b"[]", b"{}", b'{"model": 7}', b'{"model": "\xff"}', b'{"a":' + b"[" * 100_000]
    assert {gateway.http.post(CHAT, content=body).status_code for body in bodies} == {400}
    assert (
        gateway.http.post(
            CHAT, content=b"junk", headers={"Content-Type": "multipart/form-data; boundary=x"}
        ).status_code
        == 400
    )
    assert "Did you mean chat?" in gateway.ask("chta").json()["error"]["message"]
    assert gateway.ask("chta", route="/v1/messages").json()["error"]["type"] == "not_found_error"
    assert send_raw(gateway, CHAT, {"Content-Length": str(2**30)}) == 413
    assert gateway.http.post(CHAT, content=(b" " * 2**20 for _ in range(65))).status_code == 413
    assert events() == []


def test_the_key_guards_all_but_health_and_the_empty_page(serve, monkeypatch):
    monkeypatch.setenv("SPARKSERVE_API_KEY", "sesame")
    gateway = serve(a={})
    pages = {
        route: gateway.http.get(route).status_code for route in ("/health", "/", "/status", "/metrics", "/v1/models")
    }
    assert pages == dict.fromkeys(pages, 401) | {"/health": 200, "/": 200}
    wrong, right = {"Authorization": "Bearer open"}, [{"Authorization": "Bearer sesame"}, {"X-Api-Key": "sesame"}]
    assert [send_raw(gateway, CHAT, headers) for headers in (wrong, *right)] == [401, 200, 200]
    assert gateway.http.get("/status", auth=("", "sesame")).status_code == 200
    from_a_page = {"json": {"model": "a"}, "auth": ("", "sesame"), "headers": {"Origin": "https://other.example"}}
    assert gateway.http.post("/unload", **from_a_page).status_code == 403


def test_another_sites_page_can_start_nothing(serve, events):
    gateway = serve(a={})
    rebound = {"Host": "other.example:8000", "Origin": "http://other.example:8000"}
    foreign = [
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
        rebound,
    ]
    assert {send_raw(gateway, route, headers) for headers in foreign for route in (CHAT, "/load")} == {403}
    assert (gateway.http.get("/status", headers={"Host": rebound["Host"]}).status_code, events()) == (403, [])
    for route in ("/v1/models", "/metrics"):
        assert gateway.http.get(route, headers={"Host": rebound["Host"]}).status_code == 403
        assert gateway.http.get(route, headers={"Host": "host.docker.internal:8000"}).status_code == 200
    assert send_raw(gateway, "/load", {"Origin": gateway.url}) == send_raw(gateway, CHAT, {"Host": "spark.lan"}) == 200


def test_tokens_come_as_they_are_made_and_leaving_cancels(serve, events):
    gateway = serve(a={})
    with gateway.http.stream("POST", CHAT, json=build_question("a", "slow:6", stream=True)) as reply:
        lines = reply.iter_lines()
        assert "The" in next(lines)
        assert gateway.read_status()["models"][0]["in_flight"] == 1
    wait_for(lambda: "cancelled" in events())
    assert gateway.read_status()["models"][0]["in_flight"] == 0


def test_metrics_keep_an_odd_name_whole(serve):
    name = 'a"b\\<i>'
    gateway = serve(**{name: {}})
    gateway.ask(name)
    families = text_string_to_metric_families(gateway.http.get("/metrics").text)
    samples = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
    assert (samples["sparkserve_model_tokens_total", name], samples["sparkserve_model_state", name, "ready"]) == (7, 1)
