"""sparkserve.toml: reading it as people save it, layering it, and adding to it."""

import json
import tomllib
from pathlib import Path

import pytest

from sparkserve import disk
from sparkserve.catalog import folders
from sparkserve.core.units import GIB
from sparkserve.resolve import entries
from support import checkpoints
from support.projects import here, make_options
from support.repos import SPARK

FILE = Path("sparkserve.toml")
CLEAN = """\
# My models
version = 1

[defaults]
users = 2  # the two of us
args = ["--seed", "1", "--enable-prefix-caching"]
env = { A = "1", B = "1" }

[models.chat]
model = "org/chat"
context = 32768
text_only = true
min_free = "4GiB"
args = ["--seed", "7", "-tp", "2"]
env = { B = "2" }

# For the editor
[models.code]
model = "org/code@v2"
"""


def test_options_lie_over_the_entry_over_the_defaults():
    FILE.write_text(CLEAN)
    model, options = entries.resolve_model("chat", make_options(users="4", context=None, text_only=False, args=()))
    assert (model, options.name, options.users, options.context) == ("org/chat", "chat", 4, 32768)
    assert (options.text_only, options.min_free, options.env) == (True, 4 * GIB, {"A": "1", "B": "2"})
    assert options.args == ("--enable-prefix-caching", "--seed", "7", "-tp", "2")
    assert entries.resolve_model("org/other", make_options())[1].users == 2
    assert entries.resolve_model("code@abcd", make_options())[0] == "org/code@abcd"


def test_a_typed_flag_replaces_the_entrys_however_it_is_spelled():
    FILE.write_text(CLEAN)
    typed = ("--tensor_parallel_size=4", "--no-enable-prefix-caching")
    assert entries.resolve_model("chat", make_options(args=typed))[1].args == ("--seed", "7", *typed)


def test_paths_start_from_the_files_folder(cli):
    checkpoints.write(disk.locate_config_folder() / "weights/tiny")
    disk.write(disk.locate_config_folder() / FILE, '[models.mine]\nmodel = "weights/tiny"\n')
    assert cli("plan", "mine", *SPARK, "--json").flags["--served-model-name"] == "mine"
    FILE.write_text(CLEAN)
    assert entries.list_names(here()) == ["chat", "code"]


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("32768", '"32K"').encode(),
        CLEAN.replace("32768", '"32768"').encode(),
        CLEAN.replace("text_only", "text-only").encode(),
        CLEAN.replace('"2"', "2").encode(),
        CLEAN.replace("version = 1", "").encode(),
        CLEAN.replace("version = 1", 'version = "1"').encode(),
    ],
    ids=["bom", "crlf", "utf-16", "32K", "quoted", "dash", "bare numbers", "no version", "quoted version"],
)
def test_reads_as_people_save_it(saved):
    FILE.write_text(CLEAN)
    clean = entries.resolve_model("chat", make_options())
    FILE.write_bytes(saved)
    assert entries.resolve_model("chat", make_options()) == clean


def test_a_tilde_is_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    FILE.write_text('[models.a]\nmodel = "~/a"\nengine-path = "~/env"\n')
    model, options = entries.resolve_model("a", make_options())
    assert (model, options.engine_path) == (str(tmp_path / "a"), tmp_path / "env")


@pytest.mark.parametrize(
    ("old", "new", "advice"),
    [
        ("context", "contxt", "unknown key models.chat.contxt. Did you mean context?"),
        ("context = 32768", "idle = true", "unknown key models.chat.idle"),
        ("[defaults]", "[default]", "Did you mean defaults?"),
        ("32768", '"lots"', "models.chat.context: 'lots' is not a number of tokens"),
        ("32768", "32K", "line 11"),
        ('"4GiB"', "4", "models.chat.min_free: 4 is not a size"),
        ("true", '"yes"', "models.chat.text_only"),
        ("users = 2", "users = 0", "defaults.users"),
        ("users = 2", "engine_version = 0.25", "in quotes"),
        ('["--seed", "7", "-tp", "2"]', '"--seed 7"', "a list of words"),
        ('model = "org/chat"', "", "models.chat: the key model is missing"),
        ('"org/chat"', '""', "models.chat.model: it is empty. Give it a value, or take it out."),
        ('"org/chat"', '"a\\u0000"', "it holds a NUL character"),
        ('"org/chat"', "true", "true is not text"),
        ("context = 32768", 'lora = { a = "" }', "models.chat.lora.a: it is empty"),
        ("users = 2", "users = 2\nusers = 3", "is given twice"),
        ("models.code", "models.qwen3.5", '[models."qwen3.5"]'),
        ("text_only = true", "text_only = true\ntext-only = false", "both text-only and text_only"),
        ("context =", "context\u00a0=", "non-breaking spaces"),
        ("# My models", "```toml", "Markdown fence"),
        ("models.chat", "models.other", "has no model called chat"),
        ("version = 1", "users = 3", "Options go under [defaults]"),
        ("version = 1", "version = 2", "format version 2"),
    ],
)
def test_a_fault_is_named(cli, old, new, advice):
    FILE.write_text(CLEAN.replace(old, new))
    result = cli("plan", "chat", "--json")
    assert result.code == 2
    assert str(FILE.absolute()) in result.advice
    assert advice in result.advice


def test_a_misspelt_name_gets_a_suggestion(cli):
    FILE.write_text(CLEAN)
    assert "Did you mean chat?" in cli("plan", "chatt").err


def test_the_schema_is_valid_and_has_every_option():
    import jsonschema

    schema = json.loads((folders.locate_shipped("profiles") / "schemas/config.json").read_text())
    jsonschema.Draft202012Validator.check_schema(schema)
    entry = schema["properties"]["models"]["additionalProperties"]
    while "else" in entry:  # past the other kinds of entry, to a model's
        entry = entry["else"]
    keys = entry["properties"]
    assert keys.keys() - {"model"} == vars(make_options()).keys() - {"project"}


@pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_add_keeps_what_is_there(cli, start, newline):
    before = (start + CLEAN.replace("\n", newline)).encode()
    FILE.write_bytes(before)
    words = ("--chat-template", 'a "b" \\ #c')
    assert cli("add", "org/New-3.5", "--context", "32K", "--users", "8", "--env", "C=a=b", "--", *words).code == 0
    assert FILE.read_bytes().startswith(before)
    assert FILE.read_bytes().count(b"\n") == FILE.read_bytes().count(newline.encode())
    model, options = entries.resolve_model("New-3.5", make_options())
    assert (model, options.context, options.users) == ("org/New-3.5", 32768, 8)
    assert (options.args[-2:], options.env["C"]) == (words, "a=b")


def test_add_changes_only_the_given_keys(cli):
    FILE.write_text(CLEAN)
    assert cli("add", "chat", "--context", "4096").code == 0
    assert FILE.read_text() == CLEAN.replace("32768", "4096")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "# only a comment",
        'models = { a = { model = "org/a" } }',
        'models.a.model = "org/a"',
        '[models]\na = { model = "org/a" }',
        '[models.a]\nmodel = "org/a"\n[defaults]\nusers = 2\n[models.b]\nmodel = "org/b"\n[models.b.env]\nA = "1"',
    ],
)
def test_add_suits_any_layout(cli, text):
    FILE.write_text(text)
    assert cli("add", "org/new", "--env", "A=1").code == 0
    expected = tomllib.loads(text)
    expected.setdefault("models", {})["new"] = {"model": "org/new", "env": {"A": "1"}}
    assert tomllib.loads(FILE.read_text()) == expected


def test_add_writes_a_folder_so_that_it_is_found_from_anywhere(cli, monkeypatch, tmp_path):
    checkpoints.write(tmp_path / "tiny")
    disk.write(disk.locate_config_folder() / FILE, "")
    assert cli("add", "tiny").code == 0
    monkeypatch.chdir(tmp_path / "home")
    assert entries.resolve_model("tiny", make_options())[0] == str(tmp_path / "tiny")


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (("other/chat",), "already has a model called chat"),
        (("org/a", "--context", "lots"), "--context"),
        (("org/a", "--engine", "vlm"), "vllm"),
        (("org/a", "--", "--api-key", "hunter2"), "VLLM_API_KEY"),
        (("org/a", "--env", "HF_TOKEN=hunter2"), "HF_TOKEN"),
        (("./absent",), "neither a folder nor a repo"),
        (("org/a", "--", "--x", "\udcff"), "UTF-8"),
    ],
)
def test_add_refuses_and_writes_nothing(cli, words, advice):
    FILE.write_text(CLEAN)
    result = cli("add", "--json", *words)
    assert (result.code, FILE.read_text()) == (2, CLEAN)
    assert advice in result.advice
    assert "hunter2" not in result.out + result.err
