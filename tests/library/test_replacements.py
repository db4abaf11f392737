"""`add MODEL --name OLD` puts another model behind a name."""

from pathlib import Path

import pytest

from sparkserve.cli import output
from sparkserve.store import config, pins
from support.projects import here
from support.repos import cached, publish

FILE = Path("sparkserve.toml")
TEXT = """\
[models.chat]
model = "org/old"
context = 1024  # enough
aliases = ["gpt"]
ttl = 0
quantize = "fp8"
trust_remote_code = true
args = ["--tool-call-parser", "hermes", "--seed", "7", "--hf-overrides.a=1", "--chat-template=t.jinja"]
"""
REPLACE = ("add", "org/new", "--name", "chat")


@pytest.fixture(autouse=True)
def file(isolated):
    FILE.write_text(TEXT)


def read():
    return config.load(here()).models["chat"]


def list_pinned():
    return list(pins.load(here().lock))


@pytest.mark.parametrize(
    ("answer", "words", "model"),
    [(True, (), "org/new"), (False, (), "org/old"), (False, ("--force",), "org/old"), (None, ("--yes",), "org/new")],
)
def test_it_needs_a_yes(cli, monkeypatch, answer, words, model):
    monkeypatch.setattr(output, "can_ask", lambda: answer is not None)
    monkeypatch.setattr(output, "confirm", lambda _: answer)
    cli(*REPLACE, *words)
    assert read()["model"] == model


def test_with_nobody_to_ask_it_names_the_option(cli):
    result = cli(*REPLACE, "--force", "--json")
    assert (result.code, FILE.read_text()) == (2, TEXT)
    assert "add --yes" in result.advice


def test_a_name_that_was_not_typed_is_never_taken_over(cli):
    assert "add: --name chat" in cli("add", "org/chat", "--yes", "--json").advice
    assert FILE.read_text() == TEXT


def test_only_what_describes_the_old_model_goes(cli):
    result = cli(*REPLACE, "--yes")
    assert read() == {"model": "org/new", "context": 1024, "aliases": ["gpt"], "ttl": 0, "args": ["--seed", "7"]}
    assert "trust_remote_code is unset" in result.out
    assert "# enough" in FILE.read_text()


def test_what_is_typed_with_it_stays(cli):
    cli(*REPLACE, "--yes", "--quantize", "fp8", "--", "--tool-call-parser", "pythonic")
    assert (read()["quantize"], read()["args"]) == ("fp8", ["--seed", "7", "--tool-call-parser", "pythonic"])


def test_another_revision_keeps_every_option(cli):
    before = dict(read())
    cli("add", "org/old@v2", "--name", "chat", "--yes")
    assert read() == before | {"model": "org/old@v2"}


def test_the_old_pin_goes_and_its_download_stays(cli, hub):
    FILE.write_text('[models.chat]\nmodel = "org/old"\n')
    commit = publish(hub, "org/old")
    cli("pin")
    cli("pull")
    advice = cli(*REPLACE, "--yes", "--json").advice
    assert list_pinned() == []
    assert (cached(commit, "org/old") / "config.json").exists()
    assert f"org/old@{commit}" in advice
    assert "sparkserve pin chat" in advice


def test_a_pin_that_another_entry_uses_stays(cli, hub):
    FILE.write_text('[models.chat]\nmodel = "org/old"\n[models.long]\nmodel = "org/old"\n')
    publish(hub, "org/old")
    cli("pin")
    cli(*REPLACE, "--yes")
    assert list_pinned() == ["org/old"]


def test_another_entry_can_take_the_name(cli):
    FILE.write_text(TEXT + '[models.next]\nmodel = "org/new"\nusers = 2\n')
    assert cli("add", "next", "--name", "chat", "--yes", "--json").codes == []
    assert (read()["model"], read()["users"], read()["aliases"]) == ("org/new", 2, ["gpt"])
