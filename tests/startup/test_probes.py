"""What `up` and `doctor --url` ask of a server beyond text: other tasks, tools, thinking and a warm-up."""

import json
from pathlib import Path

import pytest

from sparkserve.core.settings import Settings
from sparkserve.engines import examples, registry
from sparkserve.engines.installed import releases
from sparkserve.resolve import lineup
from sparkserve.runtime.probe import output_check, parsing
from support import checkpoints
from support.engines import free_port
from support.projects import make_options

CALL = {"tool_calls": [{"function": {"name": "get_weather", "arguments": '{"city": "Paris"}'}}]}
HERMES = {"content": '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Paris"}}\n</tool_call>'}
TALK = {"content": "I would need the get_weather tool for that."}


def embed(*vectors):
    return {"/v1/embeddings": {"data": [{"embedding": vector} for vector in vectors]}}


def rerank(*scores):
    return {"/v1/rerank": {"results": [{"index": n, "relevance_score": score} for n, score in enumerate(scores)]}}


@pytest.fixture
def up(cli, child_engine, tmp_path, monkeypatch):
    def start(*words, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value if isinstance(value, str) else json.dumps(value))
        folder = checkpoints.write(tmp_path / "tiny", template="{{ messages }}")
        return cli("up", folder, "-d", "--json", "--engine-path", child_engine, "--port", free_port(), *words)

    return start


@pytest.mark.parametrize(
    ("task", "routes", "verdict"),
    [
        ("embed", embed([1, 0], [1, 0.2], [0, 1]), "passed"),
        ("embed", embed([1, 0], [0, 1], [1, 0.2]), "doubtful"),
        ("rerank", rerank(0.1, 0.9), "passed"),
        ("rerank", {"/v1/rerank": [{"index": 1, "score": 0.2}, {"index": 0, "score": 0.7}]}, "doubtful"),
        ("classify", {"/classify": {"data": [{"probs": [0.2, 0.8]}]}}, "passed"),
        ("transcribe", {"/v1/audio/transcriptions": {"text": ""}}, "passed"),
    ],
)
def test_each_task_is_asked_on_its_route(up, cli, task, routes, verdict):
    result = up("--task", task, "--force", CHILD_ROUTES=routes)
    assert (result.code, result.json["output_check"]["verdict"]) == (0, verdict)
    assert cli("doctor", "--url", result.json["url"], "--json").json["output_check"]["verdict"] == verdict


@pytest.mark.parametrize(("task", "routes"), [("embed", embed(*[[0, 0]] * 3)), ("rerank", rerank(None, None))])
def test_nonsense_fails_the_start(up, task, routes):
    head = ["--", "--hf-overrides", '{"classifier_from_token": ["no", "yes"]}'] if task == "rerank" else []
    result = up("--task", task, *head, CHILD_ROUTES=routes)
    assert (result.code, result.codes) == (1, ["gibberish"])


@pytest.mark.parametrize(
    ("messages", "tools", "thinking", "advice"),
    [
        ([CALL | {"reasoning": "The tool will know."}] * 2, "parsed", "separate", None),
        ([HERMES] * 2, "raw", "none seen", "hermes"),
        ([CALL, HERMES], "raw", "none seen", "when the answer is streamed"),
        ([{"reasoning": HERMES["content"]}] * 2, "raw", "separate", "--reasoning-parser"),
        ([TALK] * 2, "no call", "none seen", None),
        ([CALL | {"content": "<think>\nThe tool will know.\n</think>\n"}] * 2, "parsed", "leaks", "--reasoning-parser"),
        ([None] * 2, "refused", "none seen", "tools are off"),
    ],
)
def test_tools_and_thinking_are_reported_and_never_fail_a_start(up, cli, messages, tools, thinking, advice):
    started = up("--", "--tool-call-parser", "mistral", "--enable-auto-tool-choice", CHILD_TOOLS=messages)
    for result in (started, cli("doctor", "--url", started.json["url"], "--json")):
        assert (result.code, result.json["tools"], result.json["thinking"]) == (0, tools, thinking)
        assert advice in result.advice if advice else not {"raw-tool-call", "thinking-leaks"} & set(result.codes)


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "get_weather", "parameters": {"city": "Paris"}}',
        '[get_weather(city="Paris")]',
        "<tool_call>\n<function=get_weather>\n<parameter=city>\nParis",
        "<tool_call>get_weather\n<arg_key>city</arg_key>",
        '[TOOL_CALLS]get_weather[ARGS]{"city": "Paris"}',
        'get_weather{"city": "Paris"}',
        '<invoke name="get_weather">',
        "functions.get_weather:0",
        "call:get_weather{city:Paris}",
    ],
)
def test_a_raw_call_is_known_in_any_format(text):
    assert parsing.Reply(streamed=False, content=text).raw_call == text


def test_a_call_that_was_only_thought_of_is_none():
    assert not parsing.Reply(streamed=False, content='I could send {"name": "get_weather"}.</think>It rains.').raw_call


def test_sampling_is_warmed_up_even_with_no_check(up):
    assert up("--no-verify", CHILD_REQUESTS="requests.jsonl").json["tools"] == "skipped"
    sent = [json.loads(line) for line in Path("requests.jsonl").read_text().splitlines()]
    assert {(each["temperature"], each.get("top_p"), each.get("top_k")) for each in sent[1:]} == {
        (0, None, None),
        (0.7, 0.9, None),
        (0.7, 0.9, 20),
        (1, 1, None),
    }


@pytest.mark.parametrize(("engine", "route"), [("vllm", "/classify"), ("sglang", "/v1/classify")])
def test_each_engine_classifies_on_its_own_route(model, engine, route):
    (planned,) = lineup.plan_models([str(model())], make_options(hardware="h100", engine=engine, task="classify"))
    assert examples.build_example(planned.plan.facts, "m").route == route


@pytest.mark.parametrize(
    ("version", "flags"),
    [("0.5.9", ["--disable-cuda-graph"]), ("1.0.1", ["--disable-decode-cuda-graph", "--disable-prefill-cuda-graph"])],
)
def test_sglangs_graphs_are_turned_off_with_the_flags_of_its_release(version, flags):
    engine = registry.find_engine("sglang")
    assert [each.flag for each in engine.spell(Settings(eager=True), releases.load_table(engine, version))] == flags


@pytest.mark.parametrize(("rate", "seconds"), [(0, 20), (1, 180), (4, 144), (20, 28.8), (200, 20)])
def test_the_parser_check_has_time_for_a_whole_answer(rate, seconds):
    assert parsing.allow_seconds(rate) == pytest.approx(seconds)


def test_a_leak_is_found_after_an_output_check_that_took_all_its_time(up, monkeypatch):
    monkeypatch.setattr(output_check, "SECONDS", 0)
    rates = []
    monkeypatch.setattr(parsing, "allow_seconds", lambda rate: rates.append(rate) or 20)
    leaks = [CALL | {"content": "Hm.</think>"}] * 2
    started = up("--", "--tool-call-parser", "mistral", "--enable-auto-tool-choice", CHILD_TOOLS=leaks, CHILD_PACE=0.05)
    assert started.json["thinking"] == "leaks"
    assert 0 < rates[0] <= 20


def test_a_look_up_is_warmed_up_with_each_sampling_on_text_that_it_can_guess(up):
    lookup = '{"method": "ngram", "num_speculative_tokens": 5}'
    assert up("--no-verify", "--", "--speculative-config", lookup, CHILD_REQUESTS="requests.jsonl").code == 0
    sent = [json.loads(line) for line in Path("requests.jsonl").read_text().splitlines()]
    assert {each["temperature"] for each in sent if each.get("prompt", "").count("def ") > 2} == {0, 0.7, 1}
