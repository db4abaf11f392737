"""`list`, `rm` and `prune` on a cache that sparkserve shares with the user and with other tools."""

import itertools
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest

from sparkserve import disk
from sparkserve.checkpoint import cache
from sparkserve.cli import output
from sparkserve.store import config, pins
from support import checkpoints
from support.adapters import write_adapter
from support.commands import run
from support.engines import free_port
from support.projects import here
from support.repos import REPO, SPARK, cached, publish
from support.stock import survey

OTHER = "org/other"


@pytest.fixture
def do(cli):
    """Runs a command that must succeed."""

    def run_checked(*words):
        result = cli(*words, "--json")
        assert result.code == 0, result.out + result.err
        return result.json

    return run_checked


@pytest.fixture
def project(tmp_path, monkeypatch):
    def enter(name):
        (tmp_path / name).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / name)
        return tmp_path / name

    enter("first")
    return enter


def fetch_with_library(hub, repo, commit, names=None):
    for name in names or hub.commits[repo, commit]:
        huggingface_hub.hf_hub_download(repo, name, revision=commit, cache_dir=cache.locate_root())


def list_deleted(result):
    return sorted(item["name"] for item in result["items"] if item["deleted"])


def label(commit, repo=REPO):
    return f"{repo}@{commit[:7]}"


@pytest.fixture
def moved(hub, do, project):
    """An entry whose pin has moved on from a commit that is still cached."""
    old = publish(hub)
    do("add", REPO, "--name", "chat", *SPARK)
    do("pull")
    do("pin")
    new = publish(hub, width=4096)
    do("pin", "--update")
    do("pull")
    return SimpleNamespace(old=old, new=new)


@pytest.fixture
def mixed(hub, do, moved):
    """And another tool's commit with the old one's weights but for a shard, its own repo, and a user's folder."""
    files = dict(hub.commits[REPO, moved.old])
    theirs = "f" * 40
    hub.commits[REPO, theirs] = files | {
        "README.md": b"# Model",
        "model-00002-of-00002.safetensors": files["model-00002-of-00002.safetensors"][:-1] + b"x",
    }
    fetch_with_library(hub, REPO, theirs)
    foreign = publish(hub, OTHER, width=512)
    fetch_with_library(hub, OTHER, foreign)
    folder = checkpoints.write(Path("mine").absolute())
    do("add", folder, "--name", "mine")
    do("add", OTHER, "--name", "other")
    return SimpleNamespace(**vars(moved), theirs=theirs, foreign=foreign, folder=folder)


def check_sound(do, *names):
    for name in names:
        assert not {each["level"] for each in do("verify", name, "--hash")["findings"]} & {"error"}


def test_prune_deletes_the_old_snapshot_and_only_the_blobs_that_are_its_alone(do, mixed):
    before = survey(cache.locate_root(), mixed.folder, ".")
    alone = {(cached(mixed.old) / "model-00002-of-00002.safetensors").resolve()}
    refs = (cache.locate_repo(REPO) / "refs" / name for name in ("main", f"sparkserve-{mixed.old}"))
    links = {*cached(mixed.old).iterdir(), *refs}
    shown = do("prune")
    assert [(item["name"], item["deleted"]) for item in shown["items"]] == [(label(mixed.old), False)]
    assert survey(cache.locate_root(), mixed.folder, ".") == before
    result = do("prune", "--yes")
    assert survey(cache.locate_root(), mixed.folder, ".") == {p: v for p, v in before.items() if p not in links | alone}
    assert result["freed_bytes"] == shown["items"][0]["bytes"] == sum(len(before[path]) for path in alone)
    assert {each["name"] for each in result["kept"] if each["spared"]} == {
        label(mixed.theirs),
        label(mixed.foreign, OTHER),
    }
    check_sound(do, "chat", "mine", "other", f"{REPO}@{mixed.theirs}")
    assert huggingface_hub.scan_cache_dir(cache.locate_root()).warnings == []
    assert do("prune", "--yes")["items"] == []


def test_list_shows_entries_and_then_the_other_snapshots(hub, do, cli, mixed):
    publish(hub, "org/later")
    do("add", "org/later")
    hub.requests.clear()
    rows = do("list")["models"]
    assert [(row["name"], row["pulled"], row["pin"], row["is_ours"]) for row in rows[:4]] == [
        ("chat", "yes", "locked", True),
        ("mine", "folder", None, False),
        ("other", "yes", None, False),
        ("later", "no", None, False),
    ]
    assert {row["commit"]: row["is_ours"] for row in rows[4:]} == {mixed.old: True, mixed.theirs: False}
    assert rows[0]["bytes"] == sum(map(len, hub.commits[REPO, mixed.new].values()))
    assert label(mixed.new) in cli("list").out.splitlines()[1]
    assert hub.requests == []


def test_rm_takes_the_entry_its_pins_and_its_download_and_nothing_else(do, mixed):
    theirs = survey(cache.locate_repo(OTHER), cached(mixed.theirs), mixed.folder)
    assert list_deleted(do("rm", "chat", "--yes")) == sorted(map(label, (mixed.old, mixed.new)))
    assert (pins.load(here().lock), pins.load(pins.locate_remembered())) == ({}, {})
    blobs = {*(cache.locate_repo(REPO) / "blobs").iterdir()}
    assert blobs == {link.resolve() for link in cached(mixed.theirs).iterdir()}
    check_sound(do, "mine", "other", f"{REPO}@{mixed.theirs}")
    assert list_deleted(do("rm", "mine", "other", "--yes")) == []
    assert survey(cache.locate_repo(OTHER), cached(mixed.theirs), mixed.folder) == theirs
    assert not tomllib.loads(Path("sparkserve.toml").read_text()).get("models")


@pytest.mark.parametrize("words", [("prune",), pytest.param(("rm", "chat"), marks=pytest.mark.full)])
def test_an_interruption_at_any_step_loses_nothing_and_the_work_can_be_finished(
    hub, cli, do, mixed, tmp_path, tmp_path_factory, monkeypatch, words
):
    places, saved = (tmp_path / "home", tmp_path / "first"), tmp_path_factory.mktemp("saved")
    for place in places:
        shutil.copytree(place, saved / place.name, symlinks=True)
    do(*words, "--yes")
    finished = survey(cache.locate_root(), mixed.folder)
    for step in itertools.count():
        for place in places:
            shutil.copytree(saved / place.name, place.with_name("fresh"), symlinks=True)
            shutil.rmtree(place)
            place.with_name("fresh").rename(place)
        os.chdir(places[1])
        with monkeypatch.context() as patch:
            interrupt_at(patch, step)
            if (code := cli(*words, "--yes").code) == 0:
                break
        assert code == 130
        assert survey(cache.locate_root(), mixed.folder).items() >= finished.items()
        names = config.load(here()).models
        assert {"mine", "other"} <= names.keys()
        for commit in (mixed.old, mixed.new):  # each is whole, or is no entry's and does not pass for whole
            is_whole = all((cached(commit) / name).is_file() for name in hub.commits[REPO, commit])
            assert is_whole or not (cache.read_complete(REPO, commit) or (commit == mixed.new and "chat" in names))
        is_removed = words[0] == "rm" and "chat" not in names
        cli(*(("rm", REPO) if is_removed else words), "--yes")
        assert survey(cache.locate_root(), mixed.folder) == finished
    assert step > 10


def interrupt_at(patch, step):
    """Ctrl-C comes in place of that change to the disk."""
    count = itertools.count()

    def wrap(real):
        def change(path, *more, **options):
            if os.path.lexists(path) and "/cache/sparkserve/" not in str(path) and next(count) == step:
                raise KeyboardInterrupt
            return real(path, *more, **options)

        return change

    for name in ("unlink", "rmdir", "replace"):
        patch.setattr(Path, name, wrap(getattr(Path, name)))


def test_with_no_terminal_and_no_yes_no_file_is_deleted(cli, moved):
    before = survey(cache.locate_root())
    for words, code in ((("prune",), 0), (("rm", label(moved.old)), 1), (("rm", "chat"), 0), (("rm", REPO), 1)):
        result = cli(*words)
        assert (result.code, "--yes" in result.out, survey(cache.locate_root())) == (code, True, before)
    assert cli("rm", REPO, "--yes").code == 0
    assert not cache.locate_repo(REPO).exists()


@pytest.mark.parametrize("answer", [True, False, KeyboardInterrupt])
def test_a_terminal_is_asked_before_anything_changes(cli, moved, monkeypatch, answer):
    before = survey(cache.locate_root(), ".")

    def confirm(question):
        assert survey(cache.locate_root(), ".") == before
        if answer is KeyboardInterrupt:
            raise answer
        return answer

    monkeypatch.setattr(output, "can_ask", lambda: True)
    monkeypatch.setattr(output, "confirm", confirm)
    assert label(moved.new) in cli("rm", "chat").out
    assert cached(moved.new).exists() == (answer is not True)
    assert ("chat" in Path("sparkserve.toml").read_text()) == (answer is KeyboardInterrupt)


def test_what_comes_into_use_while_the_question_is_open_is_kept(cli, moved, monkeypatch):
    def confirm(question):
        with Path("sparkserve.toml").open("a") as file:
            return file.write(f'\n[models.back]\nmodel = "{REPO}@{moved.old}"\n')

    monkeypatch.setattr(output, "can_ask", lambda: True)
    monkeypatch.setattr(output, "confirm", confirm)
    assert "the entry back" in cli("prune").out
    assert cache.read_complete(REPO, moved.old)


def test_a_draft_and_an_adapter_go_with_the_last_entry_that_uses_them(hub, do, project):
    commits = {
        REPO: publish(hub),
        OTHER: publish(hub, OTHER, width=512),
        "org/sql": hub.publish("org/sql", write_adapter()),
    }
    for name in "ab":
        do("add", REPO, "--name", name, "--draft", OTHER, "--lora", "sql=org/sql")
    do("pin")
    do("pull")
    first = do("rm", "a", "--yes")
    assert (first["items"], first["pins"], len(first["kept"])) == ([], [], 3)
    assert list_deleted(do("rm", "b", "--yes")) == sorted(label(commit, repo) for repo, commit in commits.items())
    assert cache.list_repos() == []


@pytest.mark.parametrize("way", ["entry", "lock", "name", "flag", "links", "blobs", "broken entry"])
def test_another_folder_keeps_what_it_uses(hub, do, cli, project, way):
    commit = publish(hub)
    do("add", REPO, "--name", "chat")
    do("pull")
    do("pin")
    project("second")
    if way in ("links", "blobs"):
        Path("mine").mkdir()
        for link in cached(commit).iterdir():
            Path("mine", link.name).symlink_to(link if way == "links" else link.resolve())
    entries = {
        "entry": f'model = "{REPO}"',
        "flag": f'model = "org/x"\nargs = ["--tokenizer", "{REPO}"]',
        "links": 'model = "./mine"',
        "blobs": 'model = "./mine"',
        "broken entry": f'model = "{REPO}"\ncontext = "lots"',
    }
    if way in entries:
        Path("sparkserve.toml").write_text(f"[models.kept]\n{entries[way]}\n")
        do("list")
    else:
        do("pin" if way == "lock" else "pull", REPO)
    project("first")
    if way == "name":
        publish(hub, width=4096)
        do("pin", "--update", *SPARK)
    else:
        do("rm", "chat", "--yes")
    assert do("prune", "--yes")["items"] == []
    assert cache.read_complete(REPO, commit)


def test_a_project_that_cannot_be_read_stops_all_deleting_and_one_that_is_gone_is_named(do, cli, moved, project):
    second = project("second")
    do("add", REPO)
    project("first")
    (second / "sparkserve.toml").write_text("[models\n")
    for words in (("prune",), ("rm", "chat")):
        result = cli(*words, "--yes", "--json")
        assert (result.code, str(second) in result.advice) == (2, True)
    assert cache.read_complete(REPO, moved.old)
    shutil.rmtree(second)
    assert str(second) in cli("prune", "--json").advice


@pytest.mark.parametrize(
    "words", [("systemd", "--install"), ("llama-swap", "-o", "swap.yaml"), ("shell", "--guard", "-o", "x.sh")]
)
def test_an_emitted_file_keeps_its_snapshot_until_it_is_emitted_again(do, moved, words):
    do("emit", *words, label(moved.old).replace(REPO, "chat"), "--name", "chat")
    (kept,) = (each for each in do("prune", "--yes")["kept"] if each["name"] == label(moved.old))
    assert Path(kept["used_by"][0]).is_file()
    do("emit", *words, "chat")
    assert list_deleted(do("prune", "--yes")) == [label(moved.old)]


def test_a_file_that_the_shell_wrote_and_a_unit_written_by_hand_count_too(do, moved):
    with Path("serve.sh").open("w") as file:
        assert run("emit", "shell", f"chat@{moved.old}", stdout=file).code == 0
    assert do("prune")["items"] == []
    unit = disk.locate_config_folder().parent / "systemd/user/mine.service"
    disk.write(unit, Path("serve.sh").read_text())
    Path("serve.sh").unlink()
    assert do("prune")["items"] == []
    unit.unlink()
    assert len(do("prune")["items"]) == 1


def test_a_running_server_keeps_its_files_and_shows_in_the_list(hub, do, child_engine, project):
    commit = publish(hub)
    do("add", REPO, "--name", "chat", "--engine-path", child_engine, "--port", free_port())
    assert run("up", "chat", "-d").code == 0
    (row,) = do("list")["models"]
    assert (row["state"], bool(row["last_used"])) == ("ready", True)
    assert do("rm", "chat", "--yes")["kept"][0]["used_by"][0] == "the running server chat"
    assert do("prune", "--yes")["items"] == []
    do("down", "chat")
    assert list_deleted(do("prune", "--yes")) == [label(commit)]


def test_the_gateway_keeps_a_model_that_it_has_not_started_yet(hub, do, child_engine, project):
    publish(hub)
    do("pull", REPO)
    assert run("serve", REPO, "-d", "--engine-path", child_engine, "--port", free_port()).code == 0
    assert do("rm", REPO, "--yes")["kept"][0]["used_by"] == ["the gateway"]


def test_a_process_that_names_a_snapshot_keeps_it(do, moved):
    words = [sys.executable, "-c", "input()", f"--model={cached(moved.old)}"]
    with subprocess.Popen(words, stdin=subprocess.PIPE) as process:
        assert do("prune", "--yes")["items"] == []
        process.communicate(b"\n")
    assert list_deleted(do("prune", "--yes")) == [label(moved.old)]


def test_edits_stay_and_are_served_again_after_a_pull(hub, do, project):
    commit = publish(hub)
    do("pull", REPO)
    through, replaced, own = (cached(commit) / name for name in ("config.json", "tokenizer_config.json", "notes.txt"))
    through.write_text(through.read_text().replace("2048", "2049", 1))
    replaced.unlink()
    replaced.write_text('{"chat_template": "mine"}')
    own.write_text("why")
    texts = {path: path.read_text() for path in (through, replaced, own)}
    assert list_deleted(do("rm", REPO, "--yes")) == [label(commit)]
    assert {path: path.read_text() for path in cached(commit).iterdir()} == texts
    assert do("list")["models"] == []
    do("pull", REPO)
    assert list_deleted(do("rm", REPO, "--yes")) == [label(commit)]
    assert {path: path.read_text() for path in cached(commit).iterdir()} == texts


@pytest.mark.parametrize("history", ["before", "after", "anew", "no record", "damaged record"])
def test_a_snapshot_that_may_be_another_tools_is_spared(hub, do, cli, project, history):
    commit = publish(hub, files={"README.md": "# Model"})
    if history == "before":
        fetch_with_library(hub, REPO, commit, ["model-00001-of-00002.safetensors"])
    do("pull", REPO)
    names = [path.name for path in cached(commit).iterdir()]
    if history == "after":
        fetch_with_library(hub, REPO, commit)
    if history == "anew":
        shutil.rmtree(cache.locate_repo(REPO))
        fetch_with_library(hub, REPO, commit, names)
    (record,) = disk.locate_state_folder().glob("ledger/download/*")
    if history == "no record":
        record.unlink()
    if history == "damaged record":
        record.write_text("{")
    before = survey(cache.locate_root())
    assert do("rm", REPO, "--yes")["kept"][0]["spared"]
    do("prune", "--yes")
    assert survey(cache.locate_root()) == before


def test_a_config_that_another_tool_read_first_stays_and_the_weights_go(hub, do, project):
    commit = publish(hub)
    fetch_with_library(hub, REPO, commit, ["config.json"])
    before = survey(cache.locate_root())
    do("pull", REPO)
    do("rm", REPO, "--yes")
    assert survey(cache.locate_root()) == before


def test_a_download_that_was_cut_is_listed_and_can_be_removed(hub, do, cli, project, monkeypatch):
    publish(hub)
    hub.cut_after = 2**18
    monkeypatch.setenv("SPARKSERVE_HUB_PATIENCE", "0")
    assert cli("pull", REPO).code == 1
    assert [(row["pulled"], row["is_ours"]) for row in do("list")["models"]] == [("partly", True)]
    assert do("prune", "--yes")["items"] == []
    assert do("rm", REPO, "--yes")["freed_bytes"] > 2**18
    assert survey(cache.locate_root()) == {}


def test_a_blob_in_the_librarys_shared_store_goes_with_its_last_link(hub, do, project):
    from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store, shared_blob_path

    for repo in (REPO, OTHER):
        commit = publish(hub, repo)
        do("pull", repo)
        blob = (cached(commit, repo) / "model-00001-of-00002.safetensors").resolve()
        stored = {"xet_hash": "ab" * 32, "cache_dir": cache.locate_root()}
        assert publish_blob_to_shared_store(blob_path=str(blob), expected_size=blob.stat().st_size, **stored)
    do("rm", REPO, "--yes")
    check_sound(do, OTHER)
    do("rm", OTHER, "--yes")
    assert not shared_blob_path(**stored).exists()


def test_rm_explains_a_name_that_it_cannot_take(cli, do, model, project):
    do("add", model(), "--name", "coder")
    answers = [cli("rm", name, "--yes", "--json") for name in ("codr", "org/absent", model())]
    assert [(each.code, *each.codes) for each in answers] == [(2, "no-such-model")] * 2 + [(2, "own-folder")]
    assert "Did you mean coder?" in answers[0].advice
    assert cli("rm", "coder", "codr").code == 2
    assert "coder" in Path("sparkserve.toml").read_text()
