"""A project travels as a value, so no work depends on the process's folder or variables."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

import sparkserve
from sparkserve import disk
from sparkserve.store import servers
from support import engines, gateways
from support.repos import REPO, publish


def test_two_threads_plan_for_two_configs_and_locks_at_once(cli, hub, tmp_path):
    expected = {}
    for folder, context, width in (("one", 1024, 2048), ("two", 2048, 1024)):
        commit = publish(hub, width=width)
        disk.write(tmp_path / folder / "sparkserve.toml", f'[models.chat]\nmodel = "{REPO}"\ncontext = {context}\n')
        assert cli("pin", "--config", folder).code == 0
        expected[folder] = {(commit, context)}
    together = threading.Barrier(2, timeout=60)

    def plan(folder):
        together.wait()
        made = sparkserve.plan("chat", config=folder, hardware="h100", engine_version="0.35.0")
        return made.commit, made.context

    with ThreadPoolExecutor(2) as pool:
        found = {folder: pool.submit(lambda f: {plan(f) for _ in range(3)}, folder) for folder in expected}
    assert expected["one"] != expected["two"]
    assert {folder: each.result() for folder, each in found.items()} == expected


def test_a_restart_keeps_the_folder_and_the_gpus_of_the_first_start(cli, model, child_engine, tmp_path, monkeypatch):
    (tmp_path / "weights").symlink_to(model())
    Path("engine.yaml").write_text("seed: 7\n")
    words = ("--engine-path", os.path.relpath(child_engine), "--port", engines.free_port(), "--name", "tiny")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "98")
    assert cli("up", "weights", "-d", "--no-verify", *words, "--", "--config", "engine.yaml").code == 0
    (tmp_path / "a/b").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "a/b")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")
    result = cli("restart")
    assert result.code == 0, result.err
    engine = psutil.Process(servers.require_running("tiny").pid)
    assert engine.cwd() == str(tmp_path)
    assert engine.environ()["CUDA_VISIBLE_DEVICES"] == "98"
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "99"


def test_a_gateway_outlives_its_folder(model, tmp_path, monkeypatch):
    engine = gateways.make_sleepy_engine(tmp_path / "engine")
    gateways.write_config(engine, model(), a={})
    (tmp_path / "passing").mkdir()
    monkeypatch.chdir(tmp_path / "passing")
    gateway = gateways.Gateway.start("--no-verify")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "passing").rmdir()
    assert gateway.ask("a").status_code == 200
    gateways.write_config(engine, model(), a={}, b={})
    engines.wait_for(lambda: "b" in gateway.read_states())
    assert gateway.ask("b").status_code == 200


def test_all_servers_can_be_stopped_from_a_folder_that_is_gone(cli, tmp_path, monkeypatch):
    (tmp_path / "passing").mkdir()
    monkeypatch.chdir(tmp_path / "passing")
    (tmp_path / "passing").rmdir()
    assert cli("down", "--all").code == 0
