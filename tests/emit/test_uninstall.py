"""Taking installed systemd units out again."""

from pathlib import Path

import pytest

from sparkserve.emit import systemd


@pytest.fixture
def folder(cli, model):
    """Installs units for the entries a and b and for the gateway, and gives their folder."""
    tables = "".join(f'[models.{name}]\nmodel = "{model()}"\n' for name in "ab")
    Path("sparkserve.toml").write_text(f'[defaults]\nhardware = "h100"\nengine = "vllm"\n{tables}')
    for words in ((), ("--serve",)):
        assert cli("emit", "systemd", "--install", *words).code == 0
    return systemd.locate_unit_folder(system=False)


def list_units(folder):
    return {path.stem.removeprefix("sparkserve-") for path in folder.glob("*.service")}


@pytest.mark.parametrize(("words", "left"), [(["a"], {"b", "gateway"}), ([], {"gateway"}), (["--serve"], {"a", "b"})])
def test_it_removes_the_units_that_the_same_words_install(cli, folder, words, left):
    assert cli("emit", "systemd", "--uninstall", *words).code == 0
    assert list_units(folder) == left


def test_a_unit_is_disabled_and_backed_up_though_its_entry_is_gone(cli, folder):
    unit, wants = folder / "sparkserve-a.service", folder / "default.target.wants"
    wants.mkdir()
    (wants / unit.name).symlink_to(unit)
    text = unit.read_text()
    Path("sparkserve.toml").unlink()
    result = cli("emit", "systemd", "a", "--uninstall", "--json").json
    assert Path(result["removed"][0]["backup"]).read_text() == text
    assert not [*wants.iterdir()]
    assert result["next"] == ["systemctl --user stop sparkserve-a.service", "systemctl --user daemon-reload"]


@pytest.mark.parametrize("words", [("systemd", "a", "typo"), ("systemd", "a", "--install"), ("shell", "a")])
def test_a_slip_removes_nothing(cli, folder, words):
    assert cli("emit", *words, "--uninstall").code == 2
    assert list_units(folder) == {"a", "b", "gateway"}
