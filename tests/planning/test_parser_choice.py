"""Parsers come from what a checkpoint's own chat template writes."""

import json
import subprocess
import sys

import pytest

from sparkserve import disk
from sparkserve.catalog import folders, profiles
from sparkserve.planning import formats
from support import checkpoints

HERMES = '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>'
TAGS = (
    "<tool_call><function={{ f.name }}>{% for k, v in f.arguments.items() %}"
    "<parameter={{ k }}>\n{{ v }}\n</parameter>{% endfor %}</function></tool_call>"
)
PAIRS = (
    "<tool_call>{{ f.name }}{% for k, v in f.arguments.items() %}"
    "<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>{% endfor %}</tool_call>"
)
BARE = '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
# As in DeepSeek's templates, this one works only if the arguments are text already.
DEEPSEEK = "{{ 'BEGIN' + f.name + '\n```json\n' + f.arguments + '\n```END' }}".replace(
    "BEGIN", "<\uff5ctool▁calls▁begin\uff5c><\uff5ctool▁call▁begin\uff5c>function<\uff5ctool▁sep\uff5c>"
).replace("END", "<\uff5ctool▁call▁end\uff5c>")
NOVEL = "<|act|>{{ f.name }}({{ f.arguments }})"
SWITCH = "{% if enable_thinking is false %}<think></think>{% endif %}"
KEEPS_THOUGHTS = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"


def build_template(call="", opening="", thought=""):
    offer = "{% if tools %}Tools: {{ tools | tojson }}{% endif %}" if call else ""
    calls = "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + call + "{% endfor %}"
    turns = "{% for m in messages %}<|{{ m.role }}|>" + thought + "{{ m.content }}" + calls + "<|end|>{% endfor %}"
    return offer + turns + "{% if add_generation_prompt %}<|assistant|>" + opening + "{% endif %}"


@pytest.fixture
def plan(cli, tmp_path):
    def run(template, model_type="novel", *words, engine="vllm", version=None, name="m"):
        folder = checkpoints.write(tmp_path / name, model_type=model_type, template=template)
        release = ["--engine", engine, "--engine-version", version or {"vllm": "0.35.0", "sglang": "1.0.1"}[engine]]
        return cli("plan", folder, "--hardware", "h100", *release, "--json", *words)

    return run


def read_parsers(result):
    return " ".join(result.flags.get(flag, "-") for flag in ("--tool-call-parser", "--reasoning-parser"))


@pytest.mark.parametrize(
    ("model_type", "template", "vllm", "sglang"),
    [
        ("novel", build_template(), "- -", "- -"),
        ("novel", build_template(HERMES, SWITCH), "hermes qwen3", "qwen qwen3"),
        ("novel", build_template(TAGS, "<think>\n"), "qwen3_coder deepseek_r1", "qwen3_coder deepseek-r1"),
        ("novel", build_template(PAIRS, SWITCH), "glm47 glm45", "glm47 glm45"),
        ("novel", build_template(BARE), "llama3_json -", "llama3 -"),
        # A template that only keeps earlier thoughts, or closes them at once, is no sign of thinking.
        ("qwen3", build_template(HERMES, thought=KEEPS_THOUGHTS), "hermes -", "qwen -"),
        ("qwen3", build_template(HERMES, "<think></think>"), "hermes -", "qwen -"),
        # Ties go to the parser that is named after the type, or that the family prefers.
        ("step3p7", build_template(TAGS, "<think>"), "step3p5 step3p5", "step3p5 step3p5"),
        ("laguna", build_template(PAIRS, SWITCH), "poolside_v1 poolside_v1", "poolside_v1 poolside_v1"),
        # A fine-tune follows its template, whatever its family does.
        ("qwen2", build_template(DEEPSEEK, "<think>"), "deepseek_v3 deepseek_r1", "deepseekv3 deepseek-r1"),
        ("laguna", build_template(HERMES), "hermes -", "qwen -"),
        # It asks for a format, and leaves calls out of the history.
        ("novel", "{{ tools }} Answer <tool_call>{'name': n, 'arguments': a}</tool_call>", "hermes -", "qwen -"),
        # No tokenizer to ask.
        ("gpt_oss", None, "openai openai_gptoss", "gpt-oss gpt-oss"),
        ("glm4_moe", None, "glm45 glm45", "glm glm45"),
        ("minimax_m2", None, "minimax_m2 minimax_m2", "minimax-m2 minimax"),
        ("nemotron_h", None, "qwen3_coder nemotron_v3", "qwen3_coder nemotron_3"),
        ("mistral", None, "mistral -", "mistral -"),
        # A tokenizer with no template: a base model, unless the engine has the template built in.
        ("gemma4", "", "- -", "- -"),
        ("deepseek_v41", "", "deepseek_v41 deepseek_v41", "deepseekv41 deepseek-v41"),
    ],
    ids=lambda value: "" if "{" in str(value) else None,
)
def test_parsers_follow_the_template(plan, model_type, template, vllm, sglang):
    results = plan(template, model_type), plan(template, model_type, engine="sglang")
    assert [read_parsers(result) for result in results] == [vllm, sglang]
    assert not {"no-parser", "bad-template"} & {code for result in results for code in result.codes}


def test_a_name_can_confirm_thoughts_that_the_prompt_does_not_show(plan):
    assert read_parsers(plan(build_template(thought=KEEPS_THOUGHTS), name="Novel-Thinking")) == "- deepseek_r1"


def test_an_unknown_format_names_the_flag(plan):
    result = plan(build_template(NOVEL))
    (finding,) = [each for each in result.json["findings"] if each["code"] == "no-parser"]
    assert (read_parsers(result), "-- --tool-call-parser NAME" in finding["fix"]) == ("- -", True)
    assert "no-parser" not in plan(build_template(NOVEL), "novel", "--", "--tool-call-parser", "xlam").codes


def test_sglang_looks_for_itself_where_it_can(plan):
    assert read_parsers(plan(build_template(NOVEL), engine="sglang")) == "auto -"
    assert read_parsers(plan(build_template(NOVEL), engine="sglang", version="0.5.9")) == "- -"


def test_a_parser_newer_than_the_formats_goes_by_its_name(plan):
    assert read_parsers(plan(build_template(NOVEL), "ernie55_moe", engine="sglang")) == "ernie55 -"


@pytest.mark.parametrize(("added", "parser"), [("<think>", "-"), ("<\uff5ctool▁calls▁begin\uff5c>", "deepseek_v3")])
def test_no_parser_that_would_refuse_the_tokenizer(plan, tmp_path, added, parser):
    disk.write(tmp_path / "m" / "tokenizer.json", json.dumps({"added_tokens": [{"content": added}], "model": {}}))
    result = plan(build_template(DEEPSEEK))
    assert (read_parsers(result), "no-parser" in result.codes) == (f"{parser} -", parser == "-")


def test_the_template_for_tools_is_the_one_read(plan):
    named = [{"name": "default", "template": build_template()}, {"name": "tool_use", "template": build_template(TAGS)}]
    assert read_parsers(plan(named)) == "qwen3_coder -"


def test_users_own_format(plan):
    own = """[[tool_format]]\nname = "Mine"\nmark = "<|act|>"\nexample = '<|act|>NAME({"KEY": "VALUE"})'\n"""
    disk.write(folders.locate_user_folder("profiles") / "formats" / "mine.toml", own + 'parsers = ["xlam"]\n')
    assert read_parsers(plan(build_template(NOVEL))) == "xlam -"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "may loop for ever"),
        ("{{ 9 ** (9 ** 9) }}", "may loop for ever"),
        ("{{ 'a' * 10 ** 10 }}", "far more text"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("\n{% if %}", "line 2"),
    ],
)
def test_a_template_that_cannot_be_rendered(plan, template, cause):
    result = plan(template, "qwen3")
    (finding,) = [each for each in result.json["findings"] if each["code"] == "bad-template"]
    assert (result.code, cause in finding["message"], read_parsers(result)) == (0, True, "hermes qwen3")


def test_a_repeated_plan_renders_nothing(plan, monkeypatch):
    first = plan(build_template(HERMES))
    monkeypatch.setattr(subprocess, "run", None)
    assert plan(build_template(HERMES)).flags == first.flags


def test_planning_imports_no_jinja(tmp_path):
    folder = checkpoints.write(tmp_path / "m", template=build_template(HERMES))
    code = "import sparkserve, sys; sparkserve.plan(sys.argv[1], hardware='h100'); print('jinja2' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, folder], text=True) == "False\n"


def test_each_example_is_recognised_as_its_own_format():
    known = profiles.load_rulebook().formats
    tools = [each for each in known if each.setting == "tool_parser"]
    for each in tools:
        example = formats.spell_example(each)
        call = example if each.mark in example else each.mark + example
        assert formats.match_call(tools, call, each.needs)[0] == each
        spoken = call.replace("NAME", "get_time").replace("KEY", "city").replace("VALUE", "Oslo")
        assert each in formats.find_formats(known, "tool_parser", spoken)
    assert formats.find_formats(known, "tool_parser", "It is noon in Oslo.") == []


def refuse_efforts_but(*efforts):
    test = f"reasoning_effort is defined and reasoning_effort not in {list(efforts)}"
    return "{% if " + test + " %}{{ raise_exception('No such effort') }}{% endif %}" + build_template()


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (refuse_efforts_but("xhigh", "medium", "low"), {"minimal": "low", "high": "xhigh", "max": "xhigh"}),
        (refuse_efforts_but("none", "high"), dict.fromkeys(("minimal", "low", "medium", "xhigh", "max"), "high")),
        (build_template(opening="<|channel|>analysis"), {"minimal": "low", "xhigh": "high", "max": "high"}),
        (refuse_efforts_but("brief"), {}),
        (build_template(), {}),
    ],
)
def test_an_effort_that_the_model_refuses_becomes_one_that_it_takes(template, expected, plan):
    assert json.loads(plan(template).flags.get("--reasoning-effort-map", "{}")) == expected


def test_efforts_are_left_alone_with_no_flag_for_them_or_with_the_users_own_map(plan):
    template = refuse_efforts_but("low")
    assert "--reasoning-effort-map" not in plan(template, version="0.32.0").flags
    own = plan(template, "novel", "--", "--reasoning-effort-map", '{"high": "low"}', name="own")
    assert json.loads(own.flags["--reasoning-effort-map"]) == {"high": "low"}
