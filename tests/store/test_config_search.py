"""Which sparkserve.toml and lock are in force."""

import os
from pathlib import Path

import pytest

from sparkserve import disk
from sparkserve.resolve import entries
from sparkserve.store import config
from support.projects import here, make_options
from support.repos import SPARK


@pytest.fixture
def project(isolated, tmp_path, model, monkeypatch):
    """The working folder is two below it."""
    checkpoint = os.path.relpath(model(), tmp_path / "project")
    disk.write(tmp_path / "project/sparkserve.toml", f'[models.chat]\nmodel = "{checkpoint}"\naliases = ["gpt"]\n')
    (tmp_path / "project/src/deep").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project/src/deep")
    return tmp_path / "project"


def test_a_sub_folder_has_the_config_its_paths_and_its_lock(cli, project, model):
    assert entries.resolve_model("chat", make_options())[0] == str(model())
    assert here().lock == project / "sparkserve.lock"
    assert cli("add", "chat", "--users", 2, "--json").json["path"] == str(project / "sparkserve.toml")
    assert not [*Path().iterdir()]


def test_a_folder_that_is_added_from_below_starts_from_the_file(cli, project):
    disk.write(Path("weights/config.json"), "{}")
    assert cli("add", "chat", "--lora", "sql=weights", "--json").json["entry"]["lora"] == {"sql": "./src/deep/weights"}


def test_a_file_among_the_engines_flags_is_found_from_any_folder(cli, project, monkeypatch):
    Path("chat.jinja").write_text("{{ messages }}")
    cli("add", "chat", "--", "--chat-template", "chat.jinja", "--seed=7")
    monkeypatch.chdir(project / "src")
    assert entries.resolve_model("chat", make_options())[1].args[1:] == (
        str(project / "src/deep/chat.jinja"),
        "--seed=7",
    )
    monkeypatch.chdir(project)
    assert entries.resolve_model("chat", make_options())[1].args[1] == "./src/deep/chat.jinja"


def test_the_nearest_outranks_a_further_one_and_the_users(project):
    disk.write(disk.locate_config_folder() / "sparkserve.toml", "")
    assert here().config == project / "sparkserve.toml"
    disk.write(project / "src/sparkserve.toml", "")
    assert here().config == project / "src/sparkserve.toml"


def test_a_lock_alone_marks_a_project_unless_the_user_has_a_config(tmp_path, monkeypatch):
    disk.write(tmp_path / "sparkserve.lock", "version = 1\n")
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")
    assert here().lock == tmp_path / "sparkserve.lock"
    disk.write(disk.locate_config_folder() / "sparkserve.toml", "")
    assert here().lock.parent == disk.locate_config_folder()


@pytest.mark.parametrize("where", ["before", "after", "folder", "variable"])
def test_another_is_named(cli, project, tmp_path, monkeypatch, where):
    monkeypatch.chdir(tmp_path)
    plan, named = ("plan", "chat", *SPARK, "--json"), ("--config", "project/sparkserve.toml")
    monkeypatch.setenv("SPARKSERVE_CONFIG", before := "project" if where == "variable" else "absent.toml")
    words = {"before": (*named, *plan), "after": (*plan, *named), "folder": (*plan, "--config=project")}
    assert cli(*words.get(where, plan)).flags["--served-model-name"] == "chat"
    assert os.environ["SPARKSERVE_CONFIG"] == before


def test_a_named_config_keeps_its_meaning_in_another_folder(project):
    assert here("../..").config == project / "sparkserve.toml"
    assert "SPARKSERVE_CONFIG" not in os.environ


def test_a_sub_command_takes_it(cli):
    assert cli("engine", "list", "--config", "any.toml", "--help").code == 0


def test_after_the_dashes_it_is_the_engines(cli, project):
    Path("engine.yaml").write_text("seed: 7\n")
    assert cli("plan", "chat", *SPARK, "--json", "--", "--config", "engine.yaml").flags["--config"] == "engine.yaml"
    assert "goes after --" in cli("plan", "chat", "--config", "engine.yaml").err


def test_a_named_file_must_exist_unless_it_is_being_begun(cli, model):
    assert cli("plan", model(), "--config", "new.toml", "--json").codes == ["no-config"]
    assert cli("add", "org/a", "--config", "new.toml").code == 0
    assert [*config.load_file(Path("new.toml")).models] == ["a"]


def test_another_users_is_passed_over_in_a_parent_folder(cli, project, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: project.stat().st_uid + 1)
    result = cli("pull", "--json")
    assert (result.codes, result.err.count("belongs to another user")) == (["no-models", "foreign-config"], 1)
    assert cli("plan", "chat", *SPARK, "--config", project).code == 0
    monkeypatch.chdir(project)
    assert entries.list_names(here()) == ["chat"]


def test_sudo_trusts_the_user_who_ran_it(project, monkeypatch):
    owner = os.getuid() or 4242
    os.chown(project / "sparkserve.toml", owner, -1)
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setenv("SUDO_UID", str(owner))
    assert entries.list_names(here()) == ["chat"]


def test_an_alias_names_its_entry_but_hides_no_folder(project):
    assert entries.resolve_model("gpt", make_options()) == entries.resolve_model("chat", make_options())
    assert (config.expand_alias("gpt", here()), config.expand_alias("other", here())) == ("chat", "other")
    Path("gpt").mkdir()
    assert entries.resolve_model("gpt", make_options())[0] == "gpt"
