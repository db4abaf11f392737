"""A server that passes tool calls or thinking on as text is started again with the parser for them."""

import json

import pytest

from sparkserve import disk
from support import checkpoints
from support.engines import free_port, is_alive

CALL = {"tool_calls": [{"function": {"name": "get_weather", "arguments": '{"city": "Paris"}'}}]}
XML = "<tool_call>\n<function=get_weather>\n<parameter=city>\nParis\n</parameter>\n</function>\n</tool_call>"
TEMPLATE = (
    "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}{% endfor %}"
)


@pytest.fixture
def words(child_engine, tmp_path):
    return checkpoints.write(tmp_path / "tiny", template=TEMPLATE), "--json", "--engine-path", child_engine


@pytest.fixture
def up(cli, words, monkeypatch):
    def start(*more, says=None, then=CALL, cure="--tool-call-parser qwen3"):
        monkeypatch.setenv("CHILD_TOOLS", json.dumps([says or {"content": XML}] * 2))
        monkeypatch.setenv("CHILD_PARSED", json.dumps([then] * 2))
        monkeypatch.setenv("CHILD_CURE", cure)
        return cli("up", *words, "-d", "--port", free_port(), *more)

    return start


def list_parsers(children, flag="--tool-call-parser"):
    return [each["argv"][each["argv"].index(flag) + 1] if flag in each["argv"] else None for each in children()]


def test_the_parser_for_a_raw_call_is_taken_and_remembered(up, cli, words, children):
    result = up()
    assert (result.code, result.json["tools"]) == (0, "parsed")
    assert "raw-tool-call" not in result.codes
    assert list_parsers(children) == ["hermes", "qwen3_coder"]
    assert [is_alive(each["pid"]) for each in children()] == [False, True]
    assert cli("plan", *words).flags["--tool-call-parser"] == "qwen3_coder"
    assert cli("plan", *words, "--", "--tool-call-parser", "hermes").flags["--tool-call-parser"] == "hermes"


@pytest.mark.parametrize("thought", ["<think>The tool will know.</think>", "The tool will know.</think>"])
def test_thinking_that_leaks_gets_its_parser(up, children, thought):
    result = up(says=CALL | {"content": thought}, cure="--reasoning-parser")
    assert (result.code, result.json["thinking"]) == (0, "none seen")
    assert [bool(name) for name in list_parsers(children, "--reasoning-parser")] == [False, True]


def test_a_reasoning_parser_that_swallows_calls_is_dropped(up, children, tmp_path):
    checkpoints.write(tmp_path / "tiny", template=TEMPLATE + "{% if add_generation_prompt %}<think>{% endif %}")
    up(says={"reasoning": XML}, cure="never")
    assert [bool(name) for name in list_parsers(children, "--reasoning-parser")] == [True, False, True]


def test_the_users_own_parser_stays(up, children):
    assert "raw-tool-call" in up("--", "--tool-call-parser", "hermes").codes
    assert list_parsers(children) == ["hermes"]


def test_a_parser_that_does_no_better_is_tried_only_once(up, cli, children):
    assert "raw-tool-call" in up(cure="never").codes
    cli("down")
    assert up(cure="never").code == 0
    assert list_parsers(children) == ["hermes", "qwen3_coder", "hermes", "hermes"]


def test_a_parser_that_swallows_the_call_is_not_kept(up, children):
    up(then={"content": ""})
    assert list_parsers(children) == ["hermes", "qwen3_coder", "hermes"]


def test_a_parser_that_stops_the_engine_does_not_fail_the_start(cli, words, children, monkeypatch, tmp_path):
    (tmp_path / "crash").write_text("RuntimeError: the parser found no tokens")
    monkeypatch.setenv("CHILD_CRASH", str(tmp_path / "crash"))
    monkeypatch.setenv("CHILD_CURE", "--tool-call-parser hermes")
    monkeypatch.setenv("CHILD_TOOLS", "[]")
    monkeypatch.setenv("CHILD_PARSED", json.dumps([{"content": XML}] * 2))
    assert cli("up", *words, "-d", "--port", free_port()).code == 0
    assert list_parsers(children) == ["hermes", "qwen3_coder", "hermes"]


def test_a_lesson_of_the_first_format_still_opens(up, cli, words):
    up()
    (path,) = (disk.locate_state_folder() / "lessons").iterdir()
    change = {"setting": "sequences", "value": 3, "why": "It ran out of memory.", "cost": ""}
    path.write_text(json.dumps({"changes": [change], "overhead_bytes": 0, "about": "tiny", "version": 1}))
    assert cli("plan", *words).flags["--max-num-seqs"] == "3"
