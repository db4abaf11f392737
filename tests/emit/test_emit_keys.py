"""Output that is written with a key carries the middleware, and refuses to start without the key."""

import os
import subprocess
import tomllib
from pathlib import Path

import pytest

from sparkserve import disk
from sparkserve.engines import middleware
from support import consumers

WHERE = ("--hardware", "h100", "--engine-version", "0.32.0")
TARGETS = ["shell", "systemd", "llama-swap", "docker", "podman", "compose"]


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("SPARKSERVE_API_KEY", "sesame-1234")


def test_a_script_refuses_to_start_without_the_key(cli, model):
    script = cli("emit", "shell", model(), *WHERE).out
    done = subprocess.run(["/bin/sh", "-s"], input=script, env={"PATH": os.defpath}, capture_output=True, text=True)
    assert "SPARKSERVE_API_KEY: must be set" in done.stderr


@pytest.mark.parametrize("words", [(), ("--guard",), ("--serve",), ("--engine", "sglang")])
def test_a_unit_fails_closed(cli, model, words):
    unit = cli("emit", "systemd", model(), "--hardware", "h100", "--host", "0.0.0.0", *words).out
    assert "\nEnvironmentFile=%E/sparkserve/" in unit
    assert "\nExecStartPre=/usr/bin/test -n ${SPARKSERVE_API_KEY}\n" in unit
    assert "sesame" not in unit


@pytest.mark.parametrize(("words", "slug"), [((), "tiny"), (("--serve",), "gateway")])
def test_a_unit_keeps_its_stored_key_when_written_from_a_shell_without_one(cli, model, monkeypatch, words, slug):
    monkeypatch.delenv("SPARKSERVE_API_KEY")
    disk.write(disk.locate_config_folder() / f"{slug}.env", "SPARKSERVE_API_KEY=sesame\n")
    assert "test -n ${SPARKSERVE_API_KEY}" in cli("emit", "systemd", model(), *WHERE, *words).out


def test_sglang_takes_the_exported_key_where_ps_does_not_show_it(cli, model, tmp_path):
    argv, _ = consumers.systemd(cli("emit", "systemd", model(), "--hardware", "h100", "--engine", "sglang").out)
    assert "sesame-1234" not in " ".join(argv)
    assert consumers.run_sglang(argv, os.environ, tmp_path)[-2:] == ["--api-key", "sesame-1234"]


def test_an_install_says_where_the_key_goes_until_it_is_there(cli, model):
    words = ("emit", "systemd", model(), "--serve", "--install", "--host", "0.0.0.0", "--hardware", "h100", "--json")
    file = disk.locate_config_folder() / "gateway.env"
    assert str(file) in cli(*words).advice
    disk.write(file, "SPARKSERVE_API_KEY=sesame\n")
    assert "missing-secret" not in cli(*words).codes


def test_only_the_node_that_serves_gets_the_key(cli, model):
    words = (model(), "--hardware", "dgx-spark", "--nodes", "2", "--json", "--", "--api-key", "typed")
    first, second = (file["text"] for file in cli("emit", "shell", *words).json["files"])
    assert (middleware.NAME in first, "API_KEY:?" in first) == (True, True)
    assert (middleware.NAME in second, "API_KEY:?" in second) == (False, False)


@pytest.mark.parametrize(("host", "code"), [("127.0.0.1", 0), ("0.0.0.0", 1)])
def test_a_container_is_judged_by_its_published_address(cli, model, host, code):
    assert cli("emit", "docker", model(), *WHERE, "--host", host, "--", "--grpc").code == code


@pytest.mark.parametrize("target", TARGETS)
def test_check_finds_nothing_new_and_keeps_the_middleware(cli, model, monkeypatch, target):
    cli("emit", target, model(), *WHERE, "-o", "keyed")
    monkeypatch.delenv("SPARKSERVE_API_KEY")
    cli("emit", target, model(), *WHERE, "-o", "plain")
    monkeypatch.setenv("HOME", str(Path.cwd()))
    disk.write(Path(".config/sparkserve/tiny.env"), "SPARKSERVE_API_KEY=sesame\n")
    keyed, plain = (cli("check", name, *WHERE, "--json") for name in ("keyed", "plain"))
    assert (keyed.code, keyed.codes) == (0, plain.codes)
    assert middleware.NAME in keyed.out


@pytest.mark.parametrize("target", TARGETS)
def test_import_leaves_the_middleware_to_up(cli, model, target):
    cli("emit", target, model(), *WHERE, "--env", "PYTHONPATH=/mine", "-o", "keyed")
    result = cli("import", "keyed")
    (entry,) = tomllib.loads(Path("sparkserve.toml").read_text())["models"].values()
    assert entry["env"]["PYTHONPATH"] == "/mine"
    assert "middleware" not in f"{entry}{result.out}{result.err}".replace(str(Path.cwd()), "")


@pytest.mark.parametrize("target", TARGETS)
def test_import_does_not_open_a_server_that_had_a_key(cli, model, target):
    cli("emit", target, model(), *WHERE, "--host", "0.0.0.0", "-o", "keyed")
    cli("import", "keyed")
    (entry,) = tomllib.loads(Path("sparkserve.toml").read_text())["models"].values()
    assert "host" not in entry
    assert "PYTHONPATH" not in entry["env"]


@pytest.mark.parametrize("target", TARGETS)
def test_without_a_key_an_older_vllm_answers_no_page_but_those_named(cli, model, monkeypatch, target):
    words = ("emit", target, model(), "--hardware", "h100", "--engine-version", "0.25.1")
    assert "--allowed-origins" not in cli(*words).out
    monkeypatch.delenv("SPARKSERVE_API_KEY")
    assert "--allowed-origins" in cli(*words).out
    named = cli(*words, "--", "--allowed-origins", '["https://chat.example"]').out
    assert "chat.example" in named
    assert "[]" not in named
