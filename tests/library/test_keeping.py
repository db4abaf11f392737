"""What is still needed outlives `rm` and `prune`: in a project that is missing, behind a link, or for a new pin."""

import contextlib
import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sparkserve import disk
from sparkserve.checkpoint import cache, download
from sparkserve.store import config, pins
from support.projects import here
from support.repos import REPO, SPARK, cached, publish, weight_bytes
from support.stock import install_own, survey


@pytest.fixture
def project(tmp_path, monkeypatch):
    def enter(name):
        (tmp_path / name).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / name)
        return tmp_path / name

    enter("first")
    return enter


@pytest.fixture
def commit(hub, cli, project):
    """Of the entry chat, which is pinned and pulled."""
    published = publish(hub)
    for words in (("add", REPO, "--name", "chat", *SPARK), ("pin",), ("pull",)):
        assert cli(*words).code == 0
    return published


@pytest.fixture
def link(commit, tmp_path):
    (tmp_path / "my model").symlink_to(cached(commit))
    return tmp_path / "my model"


@contextlib.contextmanager
def running(*words, **options):
    with subprocess.Popen([sys.executable, "-c", "input()", *words], stdin=subprocess.PIPE, **options) as process:
        try:
            yield
        finally:
            process.communicate(b"\n")


def list_detached():
    """The commits that the library's own command would delete."""
    words = [Path(sys.executable).with_name("hf"), "cache", "prune", "--dry-run", "--cache-dir", cache.locate_root()]
    env = os.environ | {"HF_HUB_OFFLINE": "1"}
    said = subprocess.run(words, capture_output=True, text=True, check=True, env=env).stdout
    return [commit for commit in cache.list_commits(REPO) if commit in said]


def test_a_moved_pin_keeps_the_files_that_it_shares_and_no_others(hub, cli, commit):
    new = publish(hub, rms_norm_eps=0.5)
    cli("pin", "--update")
    freed = cli("prune", "--yes", "--json").json["freed_bytes"]
    assert freed == len(hub.commits[REPO, commit]["config.json"])
    assert not cache.read_complete(REPO, new)
    hub.sent.clear()
    cli("pull")
    assert weight_bytes(hub) == 0
    assert cli("verify", "--hash").code == 0


@pytest.mark.parametrize("way", ["sub-folder", "unmounted", "first release"])
def test_a_missing_project_keeps_what_it_used_until_it_is_forgotten(cli, commit, project, tmp_path, way):
    first = tmp_path / "first"
    for record in disk.locate_state_folder().glob("ledger/[cl]o*/*.json") if way == "first release" else ():
        if (key := json.loads(record.read_text())["key"]).startswith(f"{first}/"):
            record.write_text(json.dumps({"key": key, "version": 1}))
    project("second")
    if way == "sub-folder":
        first.rename(tmp_path / "moved")
        first.mkdir()
        (tmp_path / "moved").rename(first / "deploy")
    else:
        shutil.rmtree(first)
    assert f"sparkserve prune --forget {first}" in cli("rm", REPO, "--yes", "--json").advice
    cli("prune", "--yes")
    assert cache.read_complete(REPO, commit)
    cli("prune", "--forget", first, "--yes")
    assert survey(cache.locate_root()) == {}


@pytest.mark.parametrize("way", ["entry", "flag", "links", "emitted"])
def test_a_missing_project_with_no_lock_keeps_what_it_named(cli, commit, project, tmp_path, way):
    second = project("second")
    Path("mine").symlink_to(cached(commit))
    entries = {"entry": f'"{REPO}"', "flag": f'"org/x"\nargs = ["--tokenizer={REPO}"]', "links": '"./mine"'}
    if way in entries:
        Path("sparkserve.toml").write_text(f"[models.kept]\nmodel = {entries[way]}\n")
        cli("list")
    project("first")
    if way == "emitted":
        cli("emit", "shell", "-o", second / "start.sh")
    shutil.rmtree(second)
    cli("rm", "chat", "--yes")
    assert cache.read_complete(REPO, commit)


def test_a_missing_project_keeps_its_engine_and_nothing_that_it_did_not_use(hub, cli, commit, project):
    second, used = project("second"), install_own("0.25.1+cpu")
    publish(hub, "org/other")
    Path("sparkserve.toml").write_text('[models.other]\nmodel = "org/other"\nenv = { KEY = "se/cret" }\n')
    assert cli("pin").code == 0
    project("first")
    shutil.rmtree(second)
    cli("rm", "chat", "--yes")
    assert not cached(commit).exists()
    assert f"--forget {second}" in cli("engine", "rm", "vllm", "--yes", "--json").advice
    assert used.exists()
    assert b"se/cret" not in b"".join(survey(disk.locate_state_folder()).values())


def test_a_renamed_project_is_no_longer_missing_once_it_is_used(cli, commit, project, tmp_path):
    (tmp_path / "first").rename(tmp_path / "renamed")
    project("renamed")
    cli("rm", "chat", "--yes")
    assert not cached(commit).exists()


def test_only_a_missing_project_can_be_forgotten(cli, commit):
    assert cli("prune", "--forget", ".", "--yes", "--json").codes == ["no-such-project"]


def test_a_folder_with_no_config_keeps_the_model_that_it_pulled(cli, commit, project):
    project("second")
    cli("pull", REPO)
    project("first")
    cli("rm", "chat", "--yes")
    assert cache.read_complete(REPO, commit)


@pytest.mark.parametrize("way", ["flag", "relative flag", "JSON", "unit", "unit in home"])
def test_a_link_in_an_entry_or_a_unit_keeps_its_snapshot(cli, commit, link, monkeypatch, way):
    flags = {
        "flag": [f"--tokenizer={link}"],
        "relative flag": ["--tokenizer", f"../{link.name}"],
        "JSON": ["--hf-overrides", json.dumps({"path": str(link)})],
    }
    if way in flags:
        with Path("sparkserve.toml").open("a") as file:
            file.write(f'\n[models.other]\nmodel = "org/x"\nargs = {json.dumps(flags[way])}\n')
    else:
        monkeypatch.setenv("HOME", str(link.parent))
        unit = f'[Service]\nExecStart=vllm serve "{link.parent if way == "unit" else "%h"}/{link.name}"\n'
        disk.write(disk.locate_config_folder().parent / "systemd/user/mine.service", unit)
    cli("rm", "chat", "--yes")
    assert cache.read_complete(REPO, commit)


@pytest.mark.parametrize("word", ["{link}", "--model=../my model", REPO, '{{"model": "org/model"}}'])
def test_a_process_keeps_what_it_names_by_a_link_or_a_repo(cli, commit, link, word):
    with running(word.format(link=link)):
        cli("rm", "chat", "--yes")
    assert cache.read_complete(REPO, commit)


def test_a_process_with_another_cache_keeps_nothing_in_this_one(cli, commit, tmp_path):
    with running(REPO, env=os.environ | {"HF_HUB_CACHE": str(tmp_path)}):
        cli("rm", "chat", "--yes")
    assert not cached(commit).exists()


def test_rm_makes_room_on_a_full_disk(cli, commit, monkeypatch):
    write, blob = disk.write, next(cached(commit).glob("*.safetensors")).resolve()

    def write_if_room(*arguments):
        if blob.exists():
            raise OSError(errno.ENOSPC, "No space left on device")
        write(*arguments)

    monkeypatch.setattr(disk, "write", write_if_room)
    assert cli("rm", "chat", "--yes").code == 0
    assert not cached(commit).exists()
    assert (config.load(here()).models, pins.load(here().lock)) == ({}, {})


def test_the_librarys_prune_takes_no_snapshot_that_was_pinned_or_pulled(hub, cli, commit):
    new = publish(hub, width=4096)
    cli("pin", "--update")
    cli("pull")
    assert list_detached() == []
    shutil.rmtree(cache.locate_repo(REPO) / "refs")  # as after a download by commit
    cli("pin")
    assert list_detached() == [commit]
    assert cached(new).exists()


def test_a_pull_that_was_killed_at_its_end_writes_the_refs_when_run_again(hub, cli, project, monkeypatch):
    commit = publish(hub)
    with monkeypatch.context() as patch:
        patch.setattr(download, "record_refs", lambda *_: None)
        cli("pull", REPO)
    cli("pull", REPO)
    assert (cache.locate_repo(REPO) / "refs/main").read_text() == commit
