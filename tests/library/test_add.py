"""`add` on a file that has entries: what it keeps, takes out, refuses and says."""

import tomllib
from pathlib import Path

import pytest

from sparkserve.cli import output
from sparkserve.core.options import drop_unset
from sparkserve.store import config
from support.projects import here

FILE = Path("sparkserve.toml")
TEXT = """\
# My models
[models.coder]
model = "org/coder"
context = "32K"  # enough
text-only = true
aliases = ["gpt"]
args = ["--seed", "7", "--enable-prefix-caching"]

[models.coder.env]
A = "1"
B = "2"

# For long talks
[models.long]
model = "org/coder"
context = "128K"
"""


@pytest.fixture(autouse=True)
def file(isolated):
    FILE.write_text(TEXT)


def read(name="coder"):
    return config.load(here()).models[name]


def test_flags_and_aliases_are_added_to_and_the_change_is_shown(cli):
    result = cli("add", "gpt", "--alias", "fast", "--", "--seed", "9")
    assert (read()["args"], read()["aliases"]) == (["--enable-prefix-caching", "--seed", "9"], ["gpt", "fast"])
    assert "args = --enable-prefix-caching --seed 9 (was --seed 7 --enable-prefix-caching)" in result.out
    assert cli("add", "coder", "--alias", "fast", "--json", "--", "--seed", "9").json["changes"] == {}


@pytest.mark.parametrize(
    ("word", "key", "left"),
    [
        ("context", "context", None),
        ("--text-only", "text_only", None),
        ("text_only", "text_only", None),
        ("alias.gpt", "aliases", None),
        ("env.A", "env", {"B": "2"}),
        ("env", "env", None),
        ("--seed", "args", ["--enable-prefix-caching"]),
        ("args", "args", None),
    ],
)
def test_an_option_is_unset(cli, word, key, left):
    before = read()
    for _ in range(2):
        assert cli("add", "coder", "--unset", word).code == 0
    assert read() == drop_unset({**before, key: left})
    assert "# For long talks\n[models.long]" in FILE.read_text()


def test_the_defaults_are_set_and_unset(cli):
    assert cli("add", "--defaults", "--users", 2, "--engine", "vllm", "--", "--seed", 1).code == 0
    assert cli("add", "--defaults", "--unset", "engine").code == 0
    assert config.load(here()).defaults == {"users": 2, "args": ["--seed", "1"]}
    assert FILE.read_text().startswith(TEXT)


def test_a_copy_leaves_the_aliases_to_the_original(cli):
    assert cli("add", "coder", "--name", "twin").code == 0
    assert read("twin") == {key: value for key, value in read().items() if key != "aliases"}


@pytest.mark.parametrize(("answer", "context"), [(None, "128K"), (True, "128K"), (False, "32K")])
def test_a_copy_over_an_entry_asks_on_a_terminal_and_warns_elsewhere(cli, monkeypatch, answer, context):
    monkeypatch.setattr(output, "can_ask", lambda: answer is not None)
    monkeypatch.setattr(output, "confirm", lambda _: answer)
    result = cli("add", "long", "--name", "coder")
    assert "the copy of long changes its context" in result.out + result.err
    assert read()["context"] == context


def test_a_clash_of_aliases_names_both_entries_and_a_cure(cli, model):
    FILE.write_text(TEXT.replace("org/coder", str(model())).replace("32K", "1K").replace("128K", "2K"))
    assert cli("add", "long", "--alias", "gpt", "--json").codes == ["name-taken"]
    advice = cli("emit", "llama-swap", "--hardware", "h100", "--json").advice
    assert "coder and long both answer to gpt" in advice
    assert cli(*advice.partition("sparkserve ")[2].split()).code == 0
    assert cli("emit", "llama-swap", "--hardware", "h100").code == 0


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (("codr", "--users", "2"), "Did you mean coder?"),
        (("coder", "--hardware", "dgx-sprak"), "Did you mean dgx-spark?"),
        (("--defaults", "--hardware", "dgx-sprak"), "Did you mean dgx-spark?"),
        (("coder", "--draft", "ngrm"), "Did you mean ngram?"),
        (("coder", "--", "--max-model-length", "4096"), "Did you mean --max-model-len?"),
        (("coder", "--", "--max-model-len", "lots"), "--max-model-len needs"),
        (("coder", "--", "--dtype=bflaot16"), "Did you mean bfloat16?"),
        (("coder", "--unset", "contxt"), "Did you mean context?"),
        (("--defaults", "--alias", "a"), "--alias is each model's own"),
        (("coder", "--defaults"), "either a MODEL or --defaults"),
    ],
)
def test_a_typo_is_not_saved(cli, words, advice):
    result = cli("add", "--json", *words)
    assert (result.code, FILE.read_text()) == (2, TEXT)
    assert advice in result.advice


@pytest.mark.parametrize(
    ("words", "codes"),
    [
        (("gpt-neox-old",), ["unknown-name"]),
        (("coder", "--engine-path", "/not/yet"), ["unknown-name"]),
        (("coder", "--", "--enable-foo", "1"), ["unknown-name"]),
        (("coder", "--force", "--hardware", "dgx-sprak"), ["typo"]),
        (("coder", "--", "-tp", "2", "--mem-fraction-static=0.5", "--hf-overrides.a", "1", "-O3"), []),
    ],
)
def test_what_may_be_right_elsewhere_is_saved(cli, words, codes):
    result = cli("add", "--json", *words)
    assert (result.code, result.codes) == (0, codes)
    assert FILE.read_text() != TEXT


def test_an_old_typo_does_not_stop_a_change(cli):
    FILE.write_text(TEXT.replace("--seed", "--seeed"))
    assert cli("add", "coder", "--", "--enforce-eager").code == 0


@pytest.mark.parametrize("form", [(), ("--json",)])
def test_a_key_that_was_written_by_hand_is_not_shown(cli, form):
    FILE.write_text(TEXT.replace('"--seed", "7"', '"--api-key", "hunter2"').replace('A = "1"', 'HF_TOKEN = "hunter3"'))
    result = cli("add", "coder", *form, "--env", "C=3", "--", "--seed", "1")
    assert (result.code, "hunter" in result.out + result.err) == (0, False)


def test_removing_an_entry_keeps_the_comments_of_the_others():
    config.remove_entry(here().config, "coder")
    assert FILE.read_text() == "# My models\n" + TEXT[TEXT.index("# For long") :]


@pytest.mark.parametrize(
    "text",
    [
        'models = { a = { model = "org/a" }, b = { model = "org/b" } }',
        'models.a.model = "org/a"\nmodels.b.model = "org/b"\nmodels.a.users = 2',
        '[models]\na = { model = "org/a" }\nb = { model = "org/b" }',
        '[models."a"] # it\nmodel = "org/a"\n[defaults]\n[models.b]\nmodel = "org/b"\n[models.a.env]\nA = "1"',
    ],
)
def test_an_entry_is_removed_from_any_layout(text):
    FILE.write_text(text)
    config.remove_entry(here().config, "a")
    assert tomllib.loads(FILE.read_text())["models"] == {"b": {"model": "org/b"}}
    config.remove_entry(here().config, "b")
    assert not config.load(here()).models
