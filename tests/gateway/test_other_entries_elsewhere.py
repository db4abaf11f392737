"""What `list`, `rm`, `up` and `emit` make of entries with `command`, `url` or `hosts`."""

import shlex
from pathlib import Path

import pytest
import yaml


@pytest.fixture
def every_kind(configure, cli):
    art = {"command": ["./art", "--listen", "a b:{port}"], "health": "/up", "env": {"AT": "{port}"}}
    far = {"url": "http://127.0.0.1:1/v1", "key_variable": "FAR_KEY"}
    configure(a={}, art=art, far=far, pair={"hosts": ["localhost", "other"]})
    cli("trust", "art", "far", "--yes")


def test_list_shows_each_kind(every_kind, cli):
    rows = {row["name"]: (row["kind"], row["state"]) for row in cli("list", "--json").json["models"]}
    assert rows == {
        "a": ("model", None),
        "pair": ("model", "untrusted"),
        "art": ("command", None),
        "far": ("url", None),
    }


def test_up_reaches_no_host_before_a_yes(every_kind, cli):
    assert cli("up", "pair", "--json").codes == ["untrusted"]


def test_add_replaces_the_hosts(every_kind, cli):
    assert cli("add", "pair", "--hosts", "localhost,third", "--json").json["entry"]["hosts"] == ["localhost", "third"]


def test_plan_serve_shows_each_kind(every_kind, cli):
    cli("trust", "--yes")
    text = cli("plan", "--serve").out
    assert "art: It runs ./art, alone until" in text
    assert "far: The model far of http://127.0.0.1:1\n" in text
    assert "It runs on localhost, other" in text


def test_llama_swap_gets_the_trusted_entries(every_kind, cli):
    assert [*yaml.safe_load(cli("emit", "llama-swap").out)["models"]] == ["a", "art"]
    cli("trust", "--yes")
    made = yaml.safe_load(cli("emit", "llama-swap").out)
    art = made["models"]["art"]
    assert shlex.split(art["cmd"]) == ["/usr/bin/env", "-C", str(Path.cwd()), "./art", "--listen", "a b:${PORT}"]
    assert art["checkEndpoint"] == "/up"
    assert "AT=${PORT}" in art["env"]
    assert shlex.split(made["models"]["pair"]["cmd"])[-6:] == ["up", "pair", "--host", "127.0.0.1", "--port", "${PORT}"]
    assert made["peers"] == {"far": {"proxy": "http://127.0.0.1:1", "apiKey": "${env.FAR_KEY}", "models": ["far"]}}


def test_a_merge_adds_the_peers(every_kind, cli):
    Path("theirs.yaml").write_text("models:\n  old:\n    cmd: old ${PORT}\n")
    cli("emit", "llama-swap", "far", "--merge", "theirs.yaml")
    merged = yaml.safe_load(Path("theirs.yaml").read_text())
    assert ([*merged["models"]], [*merged["peers"]]) == (["old"], ["far"])


@pytest.mark.parametrize(
    "words",
    ["emit shell", "emit systemd --serve art", "emit llama-swap --sleep art far", "plan", "pull", "rm art --yes"],
)
def test_other_commands_go_on_beside_them(every_kind, cli, words):
    result = cli(*words.split())
    assert result.code == 0, result.err
