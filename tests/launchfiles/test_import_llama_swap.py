"""A whole llama-swap config becomes entries and presets, and what cannot be carried is named."""

import json
import tomllib
from pathlib import Path

import pytest

from sparkserve.store import config, trust

SERVER = "llama-server --port ${PORT}"


@pytest.fixture
def imported(cli):
    """Gives the config that was written, and all that was printed."""

    def run(document, *words):
        Path("config.yaml").write_text(document if isinstance(document, str) else json.dumps(document))
        result = cli("import", "config.yaml", "--json", *words)
        assert result.code == 0, result.advice
        return tomllib.loads(Path("sparkserve.toml").read_text()), result.out + result.err

    return run


def test_another_program(imported):
    written, _ = imported("""
macros: {engine: "docker run --name ${MODEL_ID} -p ${PORT}:80 -e HF_TOKEN=${env.HF_TOKEN} acme/engine"}
models:
  draw:
    cmd: ${engine} --style '{"a":1}' ./model.bin
    cmdStop: docker stop ${MODEL_ID}
    checkEndpoint: /ready
    useModelName: inner
    env: [THREADS=2, "OTHER_TOKEN=${env.OTHER_TOKEN}"]
    ttl: 60
""")
    start = ["docker", "run", "--name", "draw", "-p", "127.0.0.1:{port}:80", "-e", "HF_TOKEN", "acme/engine"]
    assert written["models"]["draw"] == {
        "command": [*start, "--style", '{"a":1}', str(Path.cwd() / "model.bin")],
        "stop_command": ["docker", "stop", "draw"],
        "health": "/ready",
        "remote_name": "inner",
        "env": {"THREADS": "2"},
        "pass_env": ["HF_TOKEN", "OTHER_TOKEN"],
        "ttl": 60,
    }


@pytest.mark.parametrize(("program", "host"), [("llama-server", "127.0.0.1"), ("docker run acme/engine", "0.0.0.0")])
def test_a_program_cannot_be_reached_past_the_gateway(imported, program, host):
    written, _ = imported({"models": {"a": {"cmd": program + " --port ${PORT} --host 0.0.0.0"}}})
    assert written["models"]["a"]["command"][-1] == host


def test_a_fixed_port(imported):
    entry = {"cmd": "comfy --port 8188", "proxy": "http://127.0.0.1:8188", "checkEndpoint": "none"}
    assert imported({"models": {"a": entry}})[0]["models"]["a"] == {"command": entry["cmd"].split(), "port": 8188}


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"cmd": f"{SERVER} --api-key hush-hush"}, "holds a key"),
        ({"cmd": SERVER, "env": ["LLAMA_API_KEY=hush-hush"]}, "LLAMA_API_KEY holds a key"),
        ({"cmd": SERVER + " -m ${env.MODELS}/a"}, "${env.MODELS}"),
        ({"cmd": SERVER + " --template {port}"}, "would replace"),
        ({"cmd": SERVER, "proxy": "http://box:${PORT}"}, "only at 127.0.0.1"),
        ({"cmd": "llama-server"}, "which port"),
        ({"cmd": SERVER, "checkEndpoint": "/a b"}, "health"),
        ({"cmd": "sleep infinity", "proxy": "http://me:hush-hush@box"}, "no password"),
    ],
)
def test_a_program_that_would_not_run_as_it_did_is_named(imported, entry, cause):
    written, printed = imported({"models": {"good": {"cmd": SERVER}, "bad": entry}})
    assert list(written["models"]) == ["good"]
    assert cause in printed.partition("bad was left out")[2]
    assert "hush" not in printed


def test_a_secret_variable_is_passed_on_and_not_written(imported):
    entry = {"cmd": SERVER, "env": ["HF_TOKEN=hush-hush"], "cmdStop": "kill ${PID}"}
    written, printed = imported({"apiKeys": ["hush-again"], "models": {"a": entry}})
    assert written["models"]["a"]["pass_env"] == ["HF_TOKEN"]
    assert "hush" not in f"{written}{printed}"
    assert all(words in printed for words in ("variable HF_TOKEN", "cmdStop", "sparkserve key add"))


def test_peers(imported):
    peers = {
        "box": {"proxy": "http://box:8000", "apiKey": "hush-hush", "models": ["a", "b"]},
        "cloud": {"proxy": "https://cloud.example/api", "apiKey": "${env.CLOUD_KEY}", "models": ["b"]},
    }
    written, printed = imported({"peers": peers})
    box = {"url": "http://box:8000", "key_variable": "PEER_BOX_API_KEY"}
    assert written["models"] == {
        "a": box | {"remote_name": "a", "aliases": ["box/a"]},
        "box/b": box | {"remote_name": "b"},
        "cloud/b": {"url": "https://cloud.example/api", "key_variable": "CLOUD_KEY", "remote_name": "b"},
    }
    assert "export it as PEER_BOX_API_KEY" in printed
    assert "hush" not in printed


def test_a_command_that_only_waits_stands_for_a_peer(imported):
    written, _ = imported({"models": {"a": {"cmd": "sleep infinity", "proxy": "http://box:8000", "ttl": 5}}})
    assert written["models"] == {"a": {"url": "http://box:8000"}}


@pytest.mark.parametrize("place", ["%s", "routing: {router: {settings: {%s}}}"])
def test_a_persistent_group_gives_residents(imported, place):
    groups = "groups: {kept: {persistent: true, swap: false, members: [a, b]}, rest: {members: [c]}}"
    models = json.dumps({"a": {"cmd": SERVER}, "b": {"cmd": "vllm serve acme/b"}, "c": {"cmd": SERVER}})
    written, printed = imported(f"models: {models}\n{place % groups}\n")
    assert [entry.get("resident") for entry in written["models"].values()] == [True, True, None]
    assert "for c: its group" in printed


FILTERED = """
macros: {heat: 0.7}
models:
  chat:
    cmd: vllm serve acme/chat
    aliases: [gpt]
    filters:
      stripParams: "top_k, temperature"
      setParams: {temperature: "${heat}", user: "7", stream: false, tools.0.type: x}
      setParamsByID:
        "${MODEL_ID}:fast": {chat_template_kwargs.enable_thinking: false, provider: {only: [a]}}
"""


def test_filters_become_presets(imported):
    written, printed = imported(FILTERED)
    common = {"model": "chat", "set": {"temperature": 0.7, "user": "7"}, "drop": ["top_k"]}
    fast = common["set"] | {"chat_template_kwargs": {"enable_thinking": False}, "provider": {"only": ["a"]}}
    assert written["presets"] == {
        "chat": common,
        "gpt": common,
        "chat:fast": {"model": "chat", "set": fast, "drop": ["top_k", "provider"]},
    }
    assert "the filter on `stream`; the filter on `tools.0.type`" in printed


def test_a_second_import_changes_nothing(imported):
    assert imported(FILTERED)[0] == imported(FILTERED)[0]


def test_presets_follow_a_numbered_entry_and_replace_none(imported):
    Path("sparkserve.toml").write_text('[models.chat]\nmodel = "mine/own"\n[presets."chat:fast"]\nmodel = "chat"\n')
    written, printed = imported(FILTERED)
    models = {name: preset["model"] for name, preset in written["presets"].items()}
    assert models == {"chat:fast": "chat", "chat-2": "chat-2", "gpt": "chat-2"}
    assert "the filters for chat:fast" in printed


def test_only_what_was_imported_is_trusted(imported):
    Path("sparkserve.toml").write_text('[models.a]\ncommand = ["cloned", "{port}"]\n')
    imported({"models": {"a": {"cmd": SERVER}}, "peers": {"box": {"proxy": "http://box", "models": ["b"]}}})
    assert trust.list_untrusted(config.load_file(Path.cwd() / "sparkserve.toml")) == ["a"]


def test_one_program_is_picked_by_name(imported):
    assert list(imported({"models": {"a": {"cmd": SERVER}, "b": {"cmd": SERVER}}}, "--name", "b")[0]["models"]) == ["b"]


def test_a_ttl_from_a_macro_is_carried_or_named(imported):
    models = {"a": {"cmd": "prog ${PORT}", "ttl": "${idle}"}, "b": {"cmd": "prog ${PORT}", "ttl": "${env.IDLE}"}}
    written, said = imported({"macros": {"idle": 600}, "models": models})
    assert [entry.get("ttl") for entry in written["models"].values()] == [600, None]
    assert "for b: the ttl ${env.IDLE}" in said


def test_an_alias_goes_to_one_entry_however_often_it_is_imported(imported):
    models = {"a": {"cmd": "one ${PORT}", "aliases": ["chat"]}, "b": {"cmd": "two ${PORT}", "aliases": ["chat", "a"]}}
    for _ in range(2):
        written, said = imported({"models": models})
        assert [entry.get("aliases") for entry in written["models"].values()] == [["chat"], None]
        assert "for b: the aliases that another entry has (chat, a)" in said


@pytest.mark.parametrize(
    ("group", "loss"),
    [
        ({"models": ["a", "b"]}, "the setting `groups.*.models`"),
        ({"members": ["a", "b"], "persistent": True}, "all its members stay loaded"),
    ],
)
def test_a_group_that_works_otherwise_now_is_named(imported, group, loss):
    assert loss in imported({"groups": {"g": group}, "models": {name: {"cmd": "prog ${PORT}"} for name in "ab"}})[1]


def test_with_nothing_to_import_the_fix_is_the_models_own(cli):
    Path("config.yaml").write_text(json.dumps({"models": {"a": {"cmd": "prog", "proxy": "http://127.0.0.2:${PORT}"}}}))
    said = cli("import", "config.yaml").err
    assert "only at 127.0.0.1" in said
    assert "Publish its port" in said


def test_an_entry_that_got_a_number_is_found_again_with_its_aliases(imported):
    imported({"models": {"a": {"cmd": "old ${PORT}", "aliases": ["chat"]}}})
    for _ in range(2):
        written, _ = imported({"models": {"a": {"cmd": "new ${PORT}", "aliases": ["chat", "code"]}}})
        assert {name: entry["aliases"] for name, entry in written["models"].items()} == {"a": ["chat"], "a-2": ["code"]}
