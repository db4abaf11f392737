"""An engine stays at its release until the user moves it, and is deleted only when nothing needs it."""

import shutil
import tomllib
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest

from sparkserve.checkpoint.reference import Repo
from sparkserve.core.events import Reporter
from sparkserve.engines import registry
from sparkserve.engines.installed import find, install, releases
from sparkserve.hardware import detect, named
from sparkserve.library import engine_upgrade
from sparkserve.resolve import entries, pinned_engines, plans
from sparkserve.runtime.supervisor import EngineProcess
from sparkserve.startup import provide
from sparkserve.store import pins
from support import engines
from support.commands import run
from support.projects import here, make_options
from support.repos import REPO, publish
from support.stock import install_own

OLD, NEW = "0.25.1", "0.34.0"  # the newest that the H100's driver runs
LOCK = Path("sparkserve.lock")
FIRST_RELEASE = Path(__file__).parents[1] / "store/written-by-0.1.0"


@pytest.fixture
def gpu(monkeypatch):
    """This machine is an H100, and an install takes no download. Gives the versions that were installed."""
    machine, built = replace(named.load_machine("h100"), detected=True), []
    monkeypatch.setattr(detect, "detect_machine", lambda _: machine)

    def install_release(engine, version, *_, all_kernels):
        built.append(version)
        return find.find_at(engine, install_own(version, engine.name), find.OWN)

    monkeypatch.setattr(install, "_install_release", install_release)
    return built


@pytest.fixture
def planned(cli):
    def plan(name="chat", *more):
        made = cli("plan", name, "--json", *more).json
        return made["engine"], made["engine_version"]

    return plan


@pytest.fixture
def locked(gpu, cli, model):
    install_own(OLD)
    cli("add", model(), "--name", "chat")
    assert cli("pin").code == 0


def test_the_lock_records_the_release_and_later_installs_change_no_plan(locked, cli, planned):
    assert tomllib.loads(LOCK.read_text()) == {"version": 2, "engines": {"vllm": {"release": OLD}}}
    before = cli("plan", "chat", "--json").json
    install_own(NEW)
    install_own("0.5.23", "sglang")
    assert cli("plan", "chat", "--json").json == before
    assert planned("chat", "--engine-version", NEW) == ("vllm", NEW)
    assert planned("chat", "--engine", "sglang") == ("sglang", "0.5.23")
    cli("pin")
    assert cli("plan", "chat", "--json").json == before
    assert [each["pin"] for each in cli("engine", "list", "--json").json["engines"]] == [None, "locked", "locked"]


def test_with_no_config_an_install_changes_no_plan_and_an_upgrade_does(gpu, cli, planned, model):
    install_own("0.5.23", "sglang")
    assert "--engine vllm" in cli("engine", "install", f"vllm=={OLD}", "--json").advice
    assert planned(model()) == ("sglang", "0.5.23")
    assert f"engine upgrade vllm=={NEW}" in cli("engine", "install", f"vllm=={NEW}", "--json").advice
    assert planned(model(), "--engine", "vllm") == ("vllm", OLD)
    assert cli("engine", "upgrade", "vllm").code == 0
    assert (planned(model(), "--engine", "vllm"), planned(model())[0]) == (("vllm", NEW), "sglang")
    assert not LOCK.exists()


def test_a_first_start_remembers_the_release_even_when_its_environment_is_left(
    cli, planned, model, monkeypatch, child_engine
):
    monkeypatch.setenv("VIRTUAL_ENV", str(child_engine))
    assert run("up", model(), "-d", "--port", engines.free_port()).code == 0
    monkeypatch.delenv("VIRTUAL_ENV")
    install_own(f"{NEW}+cpu")
    assert planned(model()) == ("vllm", "0.32.0+cpu")


def test_a_pinned_release_that_is_missing_is_offered_and_no_other_is_taken(locked, gpu, cli, planned):
    shutil.rmtree(find.locate_own_folder())
    install_own(NEW)
    assert planned() == ("vllm", OLD)
    assert f"engine upgrade vllm=={NEW}" in cli("plan", "chat", "--json").advice
    refused = cli("up", "chat", "--json")
    assert (refused.code, f"engine install vllm=={OLD}" in refused.advice, gpu) == (1, True, [])
    provide.provide_model(
        plans.plan_model(*entries.resolve_model("chat", make_options())), Reporter(), install=True, force=False
    )
    assert gpu == [OLD]


def test_an_engine_that_pip_replaced_still_starts_where_no_lock_holds_it(gpu, cli, model):
    install_own(OLD)
    pinned_engines.remember_releases(detect.detect_machine(here().visible_gpus))
    shutil.rmtree(find.locate_own_folder())
    install_own(NEW)
    result = cli("plan", model(), "--json")
    assert (result.json["engine_version"], "engine-not-pinned" in result.codes) == (NEW, True)


def test_a_pin_that_this_machine_cannot_have_gives_way_with_a_warning(cli, model):
    LOCK.write_text(f'version = 2\n[engines.vllm]\nrelease = "{OLD}"\n')
    install_own(f"{NEW}+cpu")
    result = cli("plan", model(), "--json")
    assert (result.json["engine_version"], "engine-not-pinned" in result.codes) == (f"{NEW}+cpu", True)
    assert cli("plan", model(), "--hardware", "h100", "--json").json["engine_version"] == OLD


def test_upgrade_installs_beside_shows_each_plan_and_can_be_undone(locked, gpu, cli, planned, model):
    cli("add", model(), "--name", "held", "--engine-version", OLD)
    cli("emit", "shell", "chat", "-o", "chat.sh")
    before = cli("plan", "chat", "--json")
    result = cli("engine", "upgrade", "--json")
    after = cli("plan", "chat", "--json")
    assert (gpu, planned(), planned("held")) == ([NEW], ("vllm", NEW), ("vllm", OLD))
    chat, held = result.json["models"]
    assert (chat["before"]["engine_version"], chat["after"]["engine_version"]) == (OLD, NEW)
    changed = {flag for flag, _ in before.flags.items() ^ after.flags.items()}
    assert {each.split()[0] for each in chat["dropped"] + chat["added"] if each.startswith("--")} == changed
    assert (held["before"], held["dropped"], held["added"]) == (held["after"], [], [])
    assert "chat.sh still names" in result.advice
    assert "already" in cli("engine", "upgrade").out
    assert f"held: stays on vLLM {OLD}." in cli("engine", "upgrade", "--undo").out
    assert (cli("plan", "chat", "--json").json, gpu) == (before.json, [NEW])


def test_with_no_gpu_upgrade_fetches_nothing_and_takes_a_cpu_build_that_is_here(cli, monkeypatch):
    monkeypatch.setattr(install, "install_engine", Mock(side_effect=AssertionError))
    install_own(f"{OLD}+cpu")
    LOCK.write_text(f'version = 2\n[engines.vllm]\nrelease = "{OLD}"\n')
    assert cli("engine", "upgrade", "--json").codes == ["no-gpu"]
    newest = releases.find_newest(registry.find_engine("vllm"))
    install_own(f"{newest}+cpu")
    assert cli("engine", "upgrade", "--json").json["engine_version"] == newest
    assert pins.load_engines(LOCK) == {"vllm": pins.EnginePin(newest, previous=OLD)}


def test_upgrade_keeps_the_pin_if_an_entry_would_break(locked, cli, planned, model):
    vllm = registry.find_engine("vllm")
    gone = sorted(releases.load_table(vllm, OLD).flags.keys() - releases.load_table(vllm, NEW).flags.keys())
    assert "--calculate-kv-scales" in gone
    cli("add", "chat", "--", "--calculate-kv-scales")
    before = LOCK.read_bytes()
    result = cli("engine", "upgrade", "--json")
    assert (result.code, result.codes[0], LOCK.read_bytes()) == (3, "does-not-fit", before)
    assert "--calculate-kv-scales" in result.advice
    assert (cli("engine", "upgrade", "--force").code, planned()) == (0, ("vllm", NEW))


def test_an_upgrade_that_is_interrupted_after_the_install_changes_no_plan(gpu, cli, planned, model, monkeypatch):
    install_own(OLD)
    cli("add", model(), "--name", "chat")
    monkeypatch.setattr(engine_upgrade, "move_pin", Mock(side_effect=KeyboardInterrupt))
    assert (cli("engine", "upgrade").code, gpu, planned()) == (130, [NEW], ("vllm", OLD))


@pytest.mark.parametrize("words", [["--undo"], ["vllm==../x"], ["vlm"], [f"vllm=={NEW}", "--undo"]])
def test_upgrade_refuses_bad_input(locked, gpu, cli, words):
    assert (cli("engine", "upgrade", *words).code, gpu) == (2, [])


@pytest.fixture
def by_path(cli, model, child_engine):
    assert cli("add", model(), "--name", "chat", "--engine-path", child_engine).code == 0


@pytest.mark.parametrize("has_entry", [True, False])
def test_upgrade_installs_no_engine_that_is_neither_named_nor_used(request, cli, monkeypatch, has_entry):
    monkeypatch.setattr(install, "install_engine", Mock(side_effect=AssertionError))
    if has_entry:
        request.getfixturevalue("by_path")
    assert cli("engine", "upgrade", "--json").codes == ["no-upgrade"]
    assert pinned_engines.load_pins(here()) == {}


def test_upgrade_takes_the_engine_that_the_entries_use(gpu, cli, model):
    install_own(OLD)
    install_own("0.5.23", "sglang")
    cli("add", model(), "--engine", "sglang")
    assert cli("engine", "upgrade", "--json").json["engine"] == "sglang"


def test_an_upgrade_that_makes_a_plan_worse_needs_a_yes(locked, cli, planned, monkeypatch):
    monkeypatch.setattr(engine_upgrade, "list_losses", lambda old, new: ["it loses its draft"])
    assert cli("engine", "upgrade").code == 1
    assert planned() == ("vllm", OLD)
    cli("engine", "upgrade", "--yes")
    assert planned() == ("vllm", NEW)


@pytest.mark.parametrize("words", [("upgrade", "--undo"), ("rm", "vllm", "--yes")])
def test_a_pin_that_no_entry_follows_can_be_taken_back(gpu, by_path, cli, words):
    cli("engine", "upgrade", f"vllm=={NEW}")
    assert pins.load_engines(LOCK)["vllm"].release == NEW
    assert cli("engine", *words).code == 0
    assert pinned_engines.load_pins(here()) == {}


def test_a_pin_that_an_entry_follows_outlives_its_engine(locked, cli):
    assert cli("engine", "rm", "vllm", "--yes", "--force").code == 0
    assert pins.load_engines(LOCK)["vllm"].release == OLD


def test_the_list_has_the_engine_that_an_entry_names(by_path, cli, child_engine):
    assert [each["path"] for each in cli("engine", "list", "--json").json["engines"]] == [f"{child_engine}/bin/vllm"]


def test_prune_takes_an_engine_only_after_every_project_has_left_it(locked, cli, model, tmp_path, monkeypatch):
    def prune():
        return [item["name"] for item in cli("prune", "--yes", "--json").json["items"]]

    own = find.locate_own_folder()
    users = engines.environment(own / "vllm-0.20.2", version="0.20.2")
    second = tmp_path / "second/sparkserve.toml"
    second.parent.mkdir()
    for words in (("add", model()), ("pin",)):
        assert cli(*words, "--config", second).code == 0
    cli("engine", "upgrade")
    assert prune() == []
    cli("engine", "upgrade", "--config", second)
    (own / ".vllm-0.32.0/lib").mkdir(parents=True)
    assert prune() == [f"vLLM {OLD}", "vllm-0.32.0 (unfinished)"]
    assert sorted(own.iterdir()) == [users, own / f"vllm-{NEW}"]
    assert cli("engine", "upgrade", "--undo").code == 0
    assert (own / f"vllm-{OLD}").is_dir()


def test_prune_spares_the_engine_that_plans_get_without_a_pin(cli):
    old, new = install_own(OLD), install_own(NEW)
    cli("prune", "--yes")
    assert (old.exists(), new.exists()) == (False, True)


def test_engine_rm_says_who_uses_it_and_takes_only_its_own(locked, cli, monkeypatch, tmp_path):
    new, own = install_own(NEW), find.locate_own_folder()
    monkeypatch.setenv("VIRTUAL_ENV", str(engines.environment(tmp_path / "env", version="0.20.2")))
    refused = cli("engine", "rm", f"vllm=={OLD}", "--yes", "--json")
    assert (refused.codes, "the entry chat" in refused.advice, str(LOCK) in refused.advice) == (["in-use"], True, True)
    assert cli("engine", "rm", "vllm==0.20.2", "--yes", "--json").codes == ["not-ours"]
    assert cli("engine", "rm", "vllm", "--yes").code == 2
    assert (cli("engine", "rm", f"vllm=={NEW}").code, new.exists()) == (1, True)
    assert cli("engine", "rm", f"vllm=={NEW}", "--yes").code == 0
    assert cli("engine", "rm", "vllm", "--yes", "--force").code == 0
    assert list(own.iterdir()) == []


def test_an_engine_that_is_half_deleted_is_not_found_and_prune_finishes(cli, monkeypatch):
    install_own(OLD)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", Mock(side_effect=KeyboardInterrupt))
        assert cli("engine", "rm", "vllm", "--yes").code == 130
    assert cli("engine", "list", "--json").json["engines"] == []
    cli("prune", "--yes")
    assert list(find.locate_own_folder().iterdir()) == []


def test_a_compile_cache_goes_when_its_model_does_if_a_start_of_ours_made_it(hub, cli, tmp_path, monkeypatch):
    folder = install_own("0.32.0+cpu")
    top = tmp_path / "home/cache/vllm/torch_compile_cache"
    ours, read, meanwhile = top / "torch_aot_compile" / ("a" * 64), top / ("b" * 10), top / ("c" * 10)
    read.mkdir(parents=True)
    lines = [
        f"saved AOT compiled function to {ours}/rank_0_0/model",
        f"Using cache directory: {read}/rank_0_0/backbone",
    ]
    monkeypatch.setenv("CHILD_SAY", "\n".join(lines))
    wait = EngineProcess.wait_until_answering

    def compile_and_wait(*arguments):
        for path in (ours, meanwhile):
            path.mkdir(parents=True)
        wait(*arguments)

    monkeypatch.setattr(EngineProcess, "wait_until_answering", compile_and_wait)
    publish(hub)
    assert cli("up", REPO, "-d", "--port", engines.free_port()).code == 0
    assert cli("engine", "rm", "vllm", "--yes", "--force", "--json").codes == ["in-use"]
    cli("down")
    assert cli("prune", "--yes", "--json").json["items"] == []
    cli("rm", REPO, "--yes")
    cli("prune", "--yes")
    assert [path.exists() for path in (ours, read, meanwhile, folder)] == [False, True, True, True]


def test_files_of_the_first_release_open_whole_and_reading_them_changes_nothing(hub, cli):
    commits = [publish(hub), publish(hub, "org/draft", width=1024), publish(hub, "org/other", width=512)]
    publish(hub, width=4096)
    places = {
        "sparkserve.toml": Path("sparkserve.toml"),
        "sparkserve.lock": LOCK,
        "pins.toml": pins.locate_remembered(),
    }
    for name, place in places.items():
        place.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(FIRST_RELEASE / name, place)
    install_own("0.32.0+cpu")
    assert [pins.find(Repo(repo), here().lock).commit for repo in (REPO, "org/draft", "org/other")] == commits
    assert cli("plan", "chat", "--json").json["commit"] == commits[0]
    for words in (["list"], ["pull"], ["outdated"], ["emit", "shell"], ["prune", "--yes"], ["engine", "list"]):
        assert cli(*words).code == 0
    assert run("up", "chat", "-d", "--port", engines.free_port()).code == 0
    assert all(place.read_bytes() == (FIRST_RELEASE / name).read_bytes() for name, place in places.items())
    before = tomllib.loads(LOCK.read_text())
    cli("pin")
    assert tomllib.loads(LOCK.read_text()) == before | {"version": 2, "engines": {"vllm": {"release": "0.32.0"}}}


@pytest.mark.parametrize(
    "table", ['release = "../x"', 'release = "1"\nprevious = "x"', 'version = "0.25.1"', "release = 1"]
)
def test_a_bad_engine_in_the_lock_is_named(cli, model, table):
    LOCK.write_text(f"version = 2\n[engines.vllm]\n{table}\n")
    assert cli("plan", model(), "--json").codes == ["bad-lock"]
