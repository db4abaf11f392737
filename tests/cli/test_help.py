"""The help pages, and the answer to a word that is no command."""

import re

import pytest

from sparkserve.cli import COMMANDS


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("status", "ps"),
        ("stop chat", "down"),
        ("run org/model", "up"),
        ("ls", "list"),
        ("stauts", "ps"),
        ("paln", "plan"),
        ("update", "pin --update"),
        ("help", "--help"),
        ("engine uninstall vllm", "engine rm"),
        ("engine update", "engine upgrade"),
    ],
)
def test_an_unknown_command_gets_the_one_that_was_meant(cli, typed, meant):
    result = cli(*typed.split(), "--json")
    assert (result.code, result.codes) == (2, ["usage"])
    assert f"Did you mean `sparkserve {meant}`?" in result.advice


def test_a_word_like_no_command_gets_no_guess(cli):
    assert cli("xyzzy", "--json").advice == "No such command 'xyzzy'. See sparkserve --help."


@pytest.mark.parametrize("command", COMMANDS)
def test_no_list_of_options_is_long(cli, command):
    sections = cli(command, "--help").out.split("\n\n")
    assert max(len(re.findall(r"^  -", section, re.MULTILINE)) for section in sections) <= 16


def test_shared_options_are_listed_by_subject(cli):
    assert re.search(r"^Sharing the machine:\n  --ttl", cli("add", "--help").out, re.MULTILINE)
