"""`launch`, with a small program in each agent's place. tests/full runs the real ones."""

import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from sparkserve.catalog import documents, folders, profiles
from sparkserve.store import servers
from support import commands, entries, gateways
from support.engines import free_port

AGENTS = ("claude", "codex", "opencode", "aider")
REPORTER = "import json, os, sys\nprint(json.dumps({'argv': sys.argv[1:], 'env': dict(os.environ)}))\nsys.exit(7)\n"


@pytest.fixture(autouse=True)
def agents(isolated, tmp_path, monkeypatch):
    (folder := tmp_path / "agents").mkdir()
    for name in AGENTS:
        (folder / name).write_text(f"#!{sys.executable}\n{REPORTER}")
        (folder / name).chmod(0o755)
    for name in [name for name in os.environ if not name.startswith(("XDG_", "HF_", "CHILD_", "CUDA_", "PYTEST_"))]:
        monkeypatch.delenv(name)  # the shell may hold an agent's own settings
    monkeypatch.setenv("PATH", f"{folder}:{os.defpath}")
    return folder


@pytest.fixture
def configure(model, child_engine):
    return lambda **listed: entries.write_entries(child_engine, model(), **listed)


def describe_client(text):
    (folder := folders.locate_user_folder("profiles") / "clients").mkdir(parents=True)
    (folder / "mine.toml").write_text(text)


def test_the_shipped_clients_follow_the_schema():
    paths = profiles.list_paths("clients")
    assert {path.stem for path in paths} == {*AGENTS, "continue", "open-webui"}
    for path in paths:
        documents.validate(documents.parse(path), documents.load_schema("clients"), path)


def test_the_model_is_started_once_and_the_agent_takes_the_process_over(configure, cli, monkeypatch, children):
    port = free_port()
    configure(tiny={"context": "2K", "port": port})
    monkeypatch.setenv("SPARKSERVE_API_KEY", "sesame-1234")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "another-provider")
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:1")
    first = commands.run("launch", "claude", "--no-verify", "--", "-p", "two words", "--json")
    env = first.json["env"]
    assert (first.code, first.json["argv"][-3:]) == (7, ["-p", "two words", "--json"])
    assert (env["ANTHROPIC_BASE_URL"], env["ANTHROPIC_AUTH_TOKEN"]) == (f"http://127.0.0.1:{port}", "sesame-1234")
    assert (env["CLAUDE_CODE_MAX_CONTEXT_TOKENS"], env["CLAUDE_CODE_ATTRIBUTION_HEADER"]) == ("2048", "0")
    assert ("ANTHROPIC_API_KEY" in env, env["NO_PROXY"]) == (False, "127.0.0.1")
    assert first.err.index("context of 2,048") < first.err.index("is ready")

    for agent in AGENTS[1:]:
        told = commands.run("launch", agent, "tiny").json
        assert "sesame" not in str(told["argv"])
        assert told["env"]["SPARKSERVE_CLIENT_KEY"] == "sesame-1234"
        assert f"http://127.0.0.1:{port}/v1" in str(told)
    assert (len(children()), cli("ps", "--json").codes) == (1, [])

    monkeypatch.setenv("SPARKSERVE_API_KEY", "wrong")
    assert cli("launch", "codex", "--print", "--json").codes == ["no-key"]


def test_the_key_of_an_entry_is_found(configure, cli):
    configure(tiny={"port": free_port(), "args": ["--api-key", "sesame-1234"]})
    assert cli("up", "tiny", "-d", "--no-verify").code == 0
    assert commands.run("launch", "codex").json["env"]["SPARKSERVE_CLIENT_KEY"] == "sesame-1234"
    assert "sesame" not in cli("launch", "codex", "--print").out + cli("launch", "codex", "--print", "--json").out


@pytest.mark.parametrize("agent", AGENTS)
def test_what_is_printed_runs_in_a_shell_and_keeps_any_name_whole(agent, configure, cli, monkeypatch):
    name = """it's "a" $(b) {url} ü"""
    configure(**{name: {"port": free_port()}})
    monkeypatch.setenv("SPARKSERVE_API_KEY", "sesame-1234")
    script, fields = cli("launch", agent, "--print", "--", "a b").out, cli("launch", agent, "--print", "--json").json
    told = json.loads(subprocess.run(["sh", "-c", script], capture_output=True, check=False).stdout)
    assert ("sesame" in script, servers.list_running()) == (False, [])
    assert told["argv"] == [*fields["argv"][1:], "a b"]
    assert {key: told["env"][key] for key in fields["env"]} == {
        key: value.replace("<hidden>", "sesame-1234") for key, value in fields["env"].items()
    }
    if agent == "opencode":
        listed = json.loads(told["env"]["OPENCODE_CONFIG_CONTENT"])["provider"]["sparkserve"]["models"]
        assert listed[name]["limit"]["context"] == fields["context"]
    if agent == "aider":
        path = told["argv"][told["argv"].index("--model-metadata-file") + 1]
        assert list(json.loads(Path(path).read_text())) == [f"openai/{name}"]


@pytest.fixture
def settings_of(configure, cli):
    configure(tiny={"port": free_port()})
    return lambda agent: cli("launch", agent, "--print", "--json").json


def list_values(flag, argv):
    return [value for word, value in itertools.pairwise(argv) if word == flag]


def test_claude_is_allowed_only_our_address(settings_of):
    told = settings_of("claude")
    (managed,) = map(json.loads, list_values("--managed-settings", told["argv"]))
    assert managed == {"allowedProviders": ["customEndpoint"], "env": {"ANTHROPIC_BASE_URL": told["url"]}}
    assert told["env"]["CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST"] == "1"


def test_claude_asks_for_no_effort(settings_of):
    assert settings_of("claude")["file"]["env"]["CLAUDE_CODE_EFFORT_LEVEL"] == "unset"


def test_codex_neither_calls_out_nor_offers_a_tool_that_harmony_refuses(settings_of):
    off = {f"features.{name}=false" for name in ("apps", "plugins", "goals", "multi_agent", "code_mode")}
    off |= {"tools.experimental_request_user_input.enabled=false", "cli_auth_credentials_store=ephemeral"}
    off |= {'mcp_servers.codex_tui={command = "false", enabled = false}'}
    assert off <= set(list_values("-c", settings_of("codex")["argv"]))


def test_opencode_is_allowed_only_our_provider(settings_of):
    config = json.loads(settings_of("opencode")["env"]["OPENCODE_CONFIG_CONTENT"])
    assert (config["enabled_providers"], config["share"]) == (["sparkserve"], "disabled")
    assert config["agent"]["build"] == config["mode"]["build"] == {"model": "sparkserve/tiny"}


def test_aider_has_our_address_in_every_call(settings_of):
    told = settings_of("aider")
    (path,) = list_values("--model-settings-file", told["argv"])
    (settings,) = json.loads(Path(path).read_text())
    assert (settings["name"], settings["extra_params"]["api_base"]) == ("aider/extra_params", f"{told['url']}/v1")
    assert "no_proxy=127.0.0.1" in list_values("--set-env", told["argv"])


@pytest.mark.parametrize(
    ("given", "small", "capital"),
    [
        ({}, "127.0.0.1", "127.0.0.1"),
        ({"no_proxy": "a, 127.0.0.1", "NO_PROXY": "b"}, "a,127.0.0.1,b", "a,127.0.0.1,b"),
        ({"no_proxy": "*"}, "*", "*,127.0.0.1"),
    ],
)
def test_the_server_joins_the_hosts_that_need_no_proxy(given, small, capital, settings_of, monkeypatch):
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    env = settings_of("codex")["env"]
    assert (env["no_proxy"], env["NO_PROXY"]) == (small, capital)


@pytest.mark.parametrize(
    ("text", "is_refused"),
    [
        ("http_proxy=http://proxy\nexport NO_PROXY=localhost", True),
        ("ALL_PROXY=http://proxy\nNO_PROXY=", True),
        ('http_proxy=http://proxy\nNO_PROXY="localhost, 127.0.0.1"', False),
        ("http_proxy=http://proxy\n# NO_PROXY=localhost", False),
        ("NO_PROXY=localhost", False),
    ],
)
def test_an_agents_own_file_may_not_put_a_proxy_between(text, is_refused, configure, cli, monkeypatch, tmp_path):
    configure(tiny={})
    monkeypatch.setenv("CODEX_HOME", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".env").write_text(text)
    assert ("proxied" in cli("launch", "codex", "--print", "--json").codes) == is_refused


def test_clients_that_are_only_given_settings(configure, cli):
    configure(tiny={"context": "1K", "port": (port := free_port())})
    (listed,) = yaml.safe_load(cli("launch", "continue", "--print").out)["models"]
    assert (listed["apiBase"], listed["model"]) == (f"http://127.0.0.1:{port}/v1", "tiny")
    assert listed["requestOptions"] == {"noProxy": ["127.0.0.1"]}
    assert listed["defaultCompletionOptions"] == {"contextLength": 1024, "maxTokens": 256}
    printed = cli("launch", "open-webui", "--print")
    assert f"export OPENAI_API_BASE_URL=http://127.0.0.1:{port}/v1\n" in printed.out
    assert f"export OPENAI_API_BASE_URLS=http://127.0.0.1:{port}/v1\n" in printed.out
    assert f"sparkserve up tiny -d --workload code --port {port}" in printed.err
    assert cli("launch", "continue").code == 2


def test_with_no_model_named_the_one_for_code_is_taken(configure, cli):
    configure(chat={}, coder={}, embed={"task": "embed"})
    assert "Name one: chat, coder." in cli("launch", "aider", "--print", "--json").advice
    assert cli("launch", "aider", "embed", "--print", "--json").codes == ["wrong-task"]
    configure(chat={}, coder={"workload": "code"})
    assert cli("launch", "aider", "--print", "--json").json["served_name"] == "coder"


def test_a_model_with_no_tool_parser_is_warned_of_where_tools_matter(child_engine, model, cli, tmp_path):
    folder = shutil.copytree(model(), tmp_path / "plain")
    entries.write_entries(child_engine, folder, tiny={})
    assert "no-tool-parser" not in cli("launch", "codex", "--print", "--json").codes
    (folder / "chat_template.jinja").write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    assert "no-tool-parser" in cli("launch", "codex", "--print", "--json").codes
    assert "no-tool-parser" not in cli("launch", "aider", "--print", "--json").codes


def test_the_gateway_is_used_and_its_model_loaded_first(model, cli, tmp_path):
    engine = gateways.make_sleepy_engine(tmp_path / "engine")
    gateways.write_config(engine, model(), chat={}, coder={"workload": "code", "aliases": ["gpt-4o"], "context": 1024})
    gateway = gateways.Gateway.start()
    printed = cli("launch", "claude", "gpt-4o", "--print", "--json", "--users", "2")
    assert (printed.json["url"], printed.json["served_name"], printed.json["context"]) == (gateway.url, "gpt-4o", 1024)
    assert "sparkserve add coder --context 65536" in printed.advice
    assert ("--users changes nothing" in printed.err, gateway.read_states()["coder"]) == (True, "stopped")
    assert cli("launch", "aider", model(), "--print", "--json").json["url"] == gateway.url
    assert commands.run("launch", "claude").json["env"]["ANTHROPIC_BASE_URL"] == gateway.url
    assert gateway.read_states() == {"chat": "stopped", "coder": "ready"}


def test_a_missing_agent_is_named_before_a_start(configure, cli, agents):
    configure(tiny={})
    (agents / "codex").unlink()
    result = cli("launch", "codex")
    assert (result.code, "npm install -g @openai/codex" in result.err, servers.list_running()) == (1, True, [])
    assert "Did you mean claude?" in cli("launch", "claud").err


def test_a_users_own_client(configure, cli):
    configure(tiny={"context": "1K"})
    describe_client('title = "Mine"\ncommand = ["mine", "--window={context}"]\n[env]\nMINE_KEY = "{key}"\n')
    result = cli("launch", "mine", "--print", "--json").json
    assert (result["argv"], result["env"]["MINE_KEY"]) == (["mine", "--window=1024"], "none")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('command = ["mine", "--key", "{key}"]', "whole value of a variable"),
        ('command = ["mine", "{modle}"]', "Did you mean model?"),
        ('comand = ["mine"]', "Did you mean command?"),
        ('command = "mine --fast"', "list of words"),
        ('env = { "A B" = "1" }', "variable's name"),
        ("file = { day = 2026-01-01 }", "Give text"),
    ],
)
def test_a_faulty_client_is_explained(text, said, configure, cli):
    configure(tiny={})
    describe_client(f'title = "Mine"\n{text}\n')
    result = cli("launch", "mine", "--print")
    assert (result.code, said in result.err) == (2, True), result.err
    assert cli("launch", "aider", "--print").code == 0
