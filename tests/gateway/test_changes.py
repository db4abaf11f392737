"""The config, the lock, the project's folder and the free memory change under a running gateway."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sparkserve.core.planned import PlanInputs
from sparkserve.gateway.entries import PlannedEntries
from sparkserve.resolve import plans
from support import commands, repos
from support.engines import is_alive, wait_for
from support.projects import make_options

SMALL = {"memory": "10GiB"}


def read_commit(gateway):
    return Path(gateway.http.get("/v1/models/a").json()["folder"]).name


def test_a_changed_config_leaves_unchanged_models_alone(serve, configure, children):
    gateway = serve(same=SMALL, changed=SMALL, gone=SMALL)
    for name in ("same", "changed", "gone"):
        gateway.ask(name)
    pids = {each["name"]: each["pid"] for each in children()}
    configure(
        same=SMALL | {"aliases": ["other"]}, changed=SMALL | {"context": 512}, new=SMALL, bad={"model": "/no/such"}
    )
    wait_for(lambda: not is_alive(pids["gone"]) and not is_alive(pids["changed"]))
    statuses = {name: gateway.ask(name).status_code for name in ("other", "changed", "new", "gone", "bad")}
    assert statuses == {"other": 200, "changed": 200, "new": 200, "gone": 404, "bad": 503}

    Path("sparkserve.toml").write_text("[models.same\n")
    assert "line 1" in wait_for(lambda: gateway.read_status()["config_fault"])["message"]
    assert gateway.ask("other").is_success
    assert is_alive(pids["same"])


def test_only_a_changed_entry_is_planned_again(configure, monkeypatch):
    configure(a=SMALL, b=SMALL)
    entries = PlannedEntries((), make_options(), PlanInputs()).update({})
    planned = []
    for function in (plans.plan_model, plans.replan):

        def note(*arguments, function=function, **more):
            planned.append((model := function(*arguments, **more)).name)
            return model

        monkeypatch.setattr(plans, function.__name__, note)
    Path("sparkserve.toml").write_text(Path("sparkserve.toml").read_text() + "# a comment\n")
    entries = entries.update({})
    assert planned == []
    configure(a=SMALL, b=SMALL | {"context": 512})
    entries.update({})
    assert set(planned) == {"b"}


def test_the_old_revision_serves_until_the_new_one_is_downloaded(hub, serve, configure, children):
    old = repos.publish(hub)
    configure(a={"model": repos.REPO})
    assert commands.run("pin").code == 0
    lock, may_download = Path("sparkserve.lock"), threading.Event()
    old_lock, new = lock.read_text(), repos.publish(hub, width=4096)
    assert commands.run("pin", "--update", "--yes").code == 0
    new_lock = lock.read_text()
    lock.write_text(old_lock)
    gateway = serve(a={"model": repos.REPO})
    assert gateway.ask("a").is_success
    hub.before_reply = lambda path: path.endswith(".safetensors") and may_download.wait(60)
    lock.write_text(new_lock)
    wait_for(lambda: "served as before" in commands.run("logs", "gateway").out)
    assert gateway.ask("a").is_success
    assert (read_commit(gateway), len(children())) == (old, 1)
    may_download.set()
    wait_for(lambda: read_commit(gateway) == new)
    assert gateway.ask("a").is_success
    assert len(children()) == 2


@pytest.mark.parametrize("change", [{"memory": "1MiB"}, {"memory": "70GiB"}])
def test_an_entry_that_no_longer_fits_is_served_as_it_was(serve, configure, children, change):
    home = {"resident": True, "memory": "20GiB"}
    gateway = serve(home=home, a=SMALL)
    gateway.ask("a")
    configure(home=home, a=change)
    assert [each["name"] for each in wait_for(lambda: gateway.read_status()["faults"])] == ["a"]
    assert gateway.ask("a").is_success
    assert len(children()) == 2


def test_a_broken_lock_leaves_the_old_one_in_force(hub, serve, configure):
    pinned = repos.publish(hub)
    configure(a={"model": repos.REPO})
    assert commands.run("pin").code == 0
    gateway = serve(a={"model": repos.REPO})
    repos.publish(hub, width=4096)
    Path("sparkserve.lock").write_text("<<<<<<< HEAD\n")
    assert "sparkserve.lock" in wait_for(lambda: gateway.read_status()["config_fault"])["message"]
    assert gateway.ask("a").json().get("error") is None
    assert read_commit(gateway) == pinned


def test_the_last_entry_can_be_removed(serve, cli):
    gateway = serve(a={})
    assert cli("rm", "a", "--yes").code == 0
    wait_for(lambda: not gateway.read_states())
    assert gateway.ask("a").status_code == 404


def test_a_model_starts_after_the_projects_folder_was_replaced(serve, tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    gateway = serve(a={})
    monkeypatch.chdir(tmp_path)
    shutil.copytree(folder, tmp_path / "copy")
    shutil.rmtree(folder)
    (tmp_path / "copy").rename(folder)
    assert gateway.ask("a").is_success


def test_an_entry_cannot_have_the_gateways_name(serve):
    gateway = serve(a={}, gateway={})
    assert gateway.ask("gateway").json()["error"]["code"] == "name-taken"


def test_a_restart_of_the_gateway_lets_a_stream_finish(serve):
    gateway = serve(a={})
    gateway.ask("a")
    with ThreadPoolExecutor() as pool:
        long = pool.submit(gateway.ask, "a", "slow:7", stream=True)
        wait_for(lambda: gateway.read_status()["models"][0]["in_flight"])
        assert commands.run("restart", "gateway").code == 0
    assert long.result().text.endswith("[DONE]\n\n")
    assert gateway.ask("a").is_success


def test_an_idle_model_is_evicted_when_another_program_has_taken_memory(serve, cli, tmp_path):
    machine, saved = cli("hardware", "--hardware", "h100", "--json").json, tmp_path / "machine.json"

    def save(path, free_gib):
        machine["gpus"][0]["free_bytes"] = free_gib * 2**30
        path.write_text(json.dumps(machine))

    save(saved, 78)
    entry = {"memory": "30GiB", "hardware": str(saved), "sleep_level": 2, "env": {"CHILD_FREES": str(saved)}}
    gateway = serve(a=entry, b=entry)
    gateway.ask("a")
    save(saved, 10)
    save(saved.with_suffix(".asleep"), 38)
    assert gateway.ask("b").is_success
    assert gateway.read_states() == {"a": "asleep", "b": "ready"}
