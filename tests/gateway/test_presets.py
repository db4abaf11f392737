"""A preset is one more name for a loaded engine, under which a request's fields are changed."""

import json
from pathlib import Path

import pytest

from sparkserve.core.presets import Preset
from sparkserve.engines import routes
from sparkserve.gateway import bodies
from sparkserve.gateway.presets import apply_preset
from support import gateways
from support.engines import wait_for

KWARGS = "chat_template_kwargs"
MESSAGES = routes.ANTHROPIC[0]


def send(text, route=routes.CHAT, **preset):
    body = apply_preset(Preset("m", **preset), route, bodies.split_json(bytearray(text.encode())))
    return body.address_to("m")[0].decode()


def add_presets(text):
    with Path("sparkserve.toml").open("a") as file:
        file.write(f"\n{text}\n")


@pytest.mark.parametrize(
    ("preset", "given", "sent"),
    [
        ({"set": {"top_k": 1}}, {"top_k": 2}, {"top_k": 1}),
        ({"default": {"top_k": 1}}, {"top_k": 0}, {"top_k": 0}),
        ({"default": {"top_k": 1}}, {"top_k": None}, {"top_k": 1}),
        ({"drop": ("top_k", "absent")}, {"top_k": 2}, {}),
        ({"drop": ("top_k",), "default": {"top_k": 1}}, {"top_k": 2}, {"top_k": 1}),
        ({"set": {KWARGS: {"a": False}}}, {KWARGS: {"a": True, "b": 1}}, {KWARGS: {"a": False, "b": 1}}),
        ({"set": {KWARGS: {"a": False}}}, {KWARGS: "text"}, {KWARGS: {"a": False}}),
        ({"default": {KWARGS: {"a": 1, "b": {"c": 2}}}}, {KWARGS: {"a": 0}}, {KWARGS: {"a": 0, "b": {"c": 2}}}),
        ({"drop": (f"{KWARGS}.a", "n.a")}, {KWARGS: {"a": 1}, "n": 1}, {KWARGS: {}, "n": 1}),
        ({"set": {"thinking": {"type": "off"}}}, {"thinking": {"type": "on", "n": 9}}, {"thinking": {"type": "off"}}),
        ({"set": {"stop": ["a"]}}, {"stop": ["b"]}, {"stop": ["a"]}),
        ({"set": {"max_tokens": 5}}, {"max_completion_tokens": 99}, {"max_completion_tokens": 5}),
    ],
)
def test_fields(preset, given, sent):
    assert json.loads(send(json.dumps({"model": "m", **given}), **preset)) == {"model": "m", **sent}


@pytest.mark.parametrize(
    ("route", "sent"),
    [
        (routes.RESPONSES, {"max_output_tokens": 5, "reasoning": {"effort": "low"}, "stop": "x"}),
        (MESSAGES, {"max_tokens": 5, "output_config": {"effort": "low"}, "stop_sequences": ["x"]}),
    ],
)
def test_each_api_gets_its_own_names(route, sent):
    values = {"max_tokens": 5, "reasoning_effort": "low", "stop": "x"}
    assert json.loads(send('{"model":"m"}', route, set=values)) == {"model": "m", **sent}


def test_other_fields_keep_their_bytes():
    assert '[ 1.0e0, "\\ud83d" ]' in send('{"model": "m", "x": [ 1.0e0, "\\ud83d" ]}', set={"n": 1})


def test_a_field_that_comes_twice_is_still_set():
    sent = send('{"model":"m","n":2,"\\u006e":3}', set={"n": 1})
    assert sorted(json.loads(sent, object_pairs_hook=list)) == [("model", "m"), ("n", 1)]


def test_a_form():
    form = bodies.FormBody([(name, bytearray(b"own"), {}) for name in ("language", "prompt", "seed")])
    preset = Preset("m", {"language": "de"}, {"prompt": "ours", "temperature": 0.5}, ("seed",))
    parts = apply_preset(preset, routes.TRANSCRIPTIONS, form).parts
    assert {name: value for name, value, _ in parts} == {"language": b"de", "prompt": b"own", "temperature": b"0.5"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[presets.b]\nmodel = "a"', "a name of the entry b"),
        ('[presets.p]\nmodel = "a"\n[presets.q]\nmodel = "p"', "another preset"),
        ('[presets.p]\nmodel = "a"\nset.model = "b"', "only the client"),
        ('[presets.p]\nmodel = "a"\nset.x = 2026-01-01', "a date"),
        ('[presets.p]\nmodel = "a"\ndefault.x = [nan]', "a date"),
        ('[presets.p]\nmodel = "a"\ntemperature = 1', "temperature"),
        ('[presets.qwen3.5]\nmodel = "a"', 'presets."qwen3.5"'),
    ],
)
def test_a_bad_preset_is_refused(cli, configure, text, cause):
    configure(a={}, b={})
    add_presets(text)
    assert cause in cli("plan", "a").err


def test_chat_needs_the_gateway(cli, configure):
    configure(a={})
    add_presets('[presets.p]\nmodel = "a"')
    assert "sparkserve serve" in cli("launch", "aider", "p", "--print").err


def test_presets_share_an_engine_and_follow_the_config(cli, configure, children):
    configure(a={"name": "served"})
    add_presets('[presets.cold]\nmodel = "a"\nset.temperature = 0\n[presets.lost]\nmodel = "gone"')
    gateway = gateways.Gateway.start()

    def read_temperature(name, route=routes.CHAT):
        reply = gateway.ask(name, route=route, temperature=1)
        return json.loads(reply.json()["body"])["temperature"] if reply.is_success else None

    assert [read_temperature("cold", route) for route in (routes.CHAT, routes.RESPONSES, MESSAGES)] == [0, 0, 0]
    assert read_temperature("served") == 1
    listed = {each["id"]: each["root"] for each in gateway.http.get(routes.MODELS).json()["data"]}
    assert listed == {"served": "served", "cold": "served"}
    assert "lost is a preset for gone" in gateway.ask("lost").text
    assert "cold" in cli("launch", "aider", "cold", "--print").out

    add_presets('[presets.served]\nmodel = "served"\nset.temperature = 2')
    wait_for(lambda: read_temperature("served") == 2)
    assert read_temperature("cold") == 0
    assert len({each["pid"] for each in children()}) == 1
