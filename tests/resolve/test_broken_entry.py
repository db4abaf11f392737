"""One entry that cannot be planned does not stop a command over all entries."""

import re
from pathlib import Path

import pytest

from support.engines import free_port

WHERE = ("--hardware", "h100", "--engine", "vllm")


@pytest.fixture(autouse=True)
def entries(isolated, model):
    Path("sparkserve.toml").write_text(
        f'[models.first]\nmodel = "{model()}"\n[models.broken]\nmodel = "weights.gguf"\n'
        f'[models.last]\nmodel = "{model()}"\n'
    )


def assert_names_the_entry(result):
    (fault,) = [finding for finding in result.json["findings"] if finding["level"] == "error"]
    assert (result.code, fault["code"], fault["message"].split()[0].rstrip(":")) == (2, "no-such-model", "broken")


@pytest.mark.parametrize("command", [("plan", "--together"), ("emit", "llama-swap"), ("emit", "systemd")])
def test_the_others_are_planned(cli, command):
    result = cli(*command, *WHERE, "--json")
    assert [each["name"] for each in result.json["models"]] == ["first", "last"]
    assert_names_the_entry(result)


@pytest.mark.parametrize("command", ["pin", "pull", "outdated"])
def test_the_others_are_pinned_and_pulled(cli, command):
    result = cli(command, "--json")
    assert [each["name"] for each in result.json["models"]] == ["first", "broken", "last"]
    assert_names_the_entry(result)


def test_the_others_are_started(cli, child_engine):
    config = Path("sparkserve.toml")  # the port after a free one may be busy, so each gets its own
    config.write_text(re.sub(r"\[models\.\w+\]\n", lambda head: f"{head[0]}port = {free_port()}\n", config.read_text()))
    result = cli("up", "--together", "-d", "--json", "--engine-path", child_engine)
    assert [each["state"] for each in result.json["models"]] == ["ready", "ready"]
    assert_names_the_entry(result)


def test_a_model_that_is_named_stops_the_command(cli):
    result = cli("plan", "--together", "first", "broken", *WHERE, "--json")
    assert (result.code, "models" in result.json) == (2, False)


@pytest.mark.parametrize("place", ["llama-swap.yaml", "."])
def test_a_whole_config_is_not_replaced(cli, place):
    Path("llama-swap.yaml").write_text(old := "models:\n  broken:\n    cmd: serve it\n")
    result = cli("emit", "llama-swap", *WHERE, "-o", place)
    assert (result.code, Path("llama-swap.yaml").read_text()) == (2, old)
    assert "broken cannot be planned" in result.err


def test_a_merge_keeps_the_old_entry(cli):
    Path("config.yaml").write_text("models:\n  broken:\n    cmd: serve it\n")
    assert cli("emit", "llama-swap", *WHERE, "--merge", "config.yaml").code == 2
    assert all(word in Path("config.yaml").read_text() for word in ("serve it", "first", "last"))


def test_each_models_own_file_is_replaced(cli):
    for _ in range(2):
        result = cli("emit", "systemd", *WHERE, "-o", "units/")
        assert (result.code, result.out.count("Wrote")) == (2, 2)
