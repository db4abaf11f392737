"""Entries with `command` or `url`: what `add` writes, and who has agreed to it."""

import tomllib
from pathlib import Path

import pytest

CLONED = 'version = 1\n[models.tool]\ncommand = ["./tool", "--port", "{port}"]\n'


def read_entries():
    return tomllib.loads(Path("sparkserve.toml").read_text())["models"]


def list_untrusted(cli):
    return cli("trust", "--json").json["untrusted"]


def test_add_writes_a_program_and_a_peer_and_trusts_them(cli):
    cli("add", "art", "--command", "--ttl", "60", "--stop-command", "docker stop 'a b'", "--", "art", "--port={port}")
    cli("add", "far", "--url", "http://127.0.0.1:1/v1", "--key-variable", "FAR_KEY")
    cli("add", "art", "--memory", "2GiB", "--unset", "ttl")
    assert read_entries() == {
        "art": {"command": ["art", "--port={port}"], "stop_command": ["docker", "stop", "a b"], "memory": "2GiB"},
        "far": {"url": "http://127.0.0.1:1/v1", "key_variable": "FAR_KEY"},
    }
    assert list_untrusted(cli) == []


def test_a_cloned_entry_is_shown_and_needs_a_yes_again_when_it_changes(cli):
    Path("sparkserve.toml").write_text(CLONED)
    assert 'command = ["./tool", "--port", "{port}"]' in cli("trust").err
    assert list_untrusted(cli) == ["tool"]
    cli("trust", "tool", "--yes")
    assert list_untrusted(cli) == []
    Path("sparkserve.toml").write_text(CLONED + 'env = { LD_PRELOAD = "./x.so" }\n')
    assert list_untrusted(cli) == ["tool"]


def test_a_script_is_shown_no_key(cli):
    Path("sparkserve.toml").write_text(CLONED + 'env = { HF_TOKEN = "hunter2-hunter2" }\n')
    assert '"HF_TOKEN": "<hidden>"' in cli("trust").err


def test_editing_a_cloned_entry_does_not_trust_it(cli):
    Path("sparkserve.toml").write_text(CLONED)
    cli("add", "tool", "--ttl", "5")
    assert list_untrusted(cli) == ["tool"]


def test_a_yes_does_not_cover_the_same_entry_in_another_folder(cli):
    Path("sparkserve.toml").write_text(CLONED)
    cli("trust", "--yes")
    Path("other").mkdir()
    Path("other/sparkserve.toml").symlink_to("../sparkserve.toml")
    assert cli("trust", "--json", "--config", "other").json["untrusted"] == ["tool"]


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["x", "--command", "--", "prog"], "which port"),
        (["x", "--command"], "needs a program"),
        (["x", "--command", "--", "prog", "{port}", "--api-key", "hunter2-hunter2"], "writes no key"),
        (["x", "--command", "--health", "health", "--", "prog", "{port}"], "A path"),
        (["x", "--url", "http://me:pw@127.0.0.1:1"], "no password"),
        (["x", "--url", "127.0.0.1:1"], "cannot be used"),
        (["x", "--url", "http://127.0.0.1:1", "--context", "4K"], "--context does not apply"),
        (["x", "--health", "/"], "needs --command or --url"),
        (["tool", "--url", "http://127.0.0.1:1"], "already has tool"),
    ],
)
def test_add_refuses_an_entry_that_cannot_work(cli, words, says):
    Path("sparkserve.toml").write_text(CLONED)
    assert says in cli("add", *words).err
    assert Path("sparkserve.toml").read_text() == CLONED


@pytest.mark.parametrize("command", ["plan", "up", "pull", "pin", "inspect", "verify", "tune"])
def test_a_command_for_models_says_that_it_does_not_apply(cli, command):
    Path("sparkserve.toml").write_text(CLONED)
    assert "does not apply" in cli(command, "tool").err
