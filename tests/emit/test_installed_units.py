"""Units that are installed one at a time, and entries that do not fit."""

import re
from pathlib import Path

import pytest

from sparkserve.emit import installed_units, systemd

SIZES = {"a": "50GiB", "b": "50GiB", "c": "50GiB", "small": "12GiB"}
FILE = Path("sparkserve.toml")


@pytest.fixture(autouse=True)
def entries(isolated, model):
    tables = (f'[models.{name}]\nmodel = "{model()}"\nmemory = "{size}"\n' for name, size in SIZES.items())
    FILE.write_text('[defaults]\nhardware = "h100"\nengine = "vllm"\n' + "".join(tables))


@pytest.fixture
def install(cli):
    def run(*words):
        result = cli("emit", "systemd", "--install", "--json", *words)
        assert result.code == 0, result.err
        return result

    return run


def read(name):
    return (systemd.locate_unit_folder(system=False) / systemd.name_unit(name)).read_text()


def list_named(name, key):
    return set(re.findall(r"sparkserve-(\w+)", " ".join(re.findall(f"^{key}=.*", read(name), re.MULTILINE))))


def port(name):
    return int(re.search(r"(?:--port |# Its address.*:)(\d+)", read(name))[1])


def test_each_gets_a_port_and_stops_only_those_that_leave_it_no_room(install):
    results = [install(name) for name in ("a", "b", "small")]
    assert [port(name) for name in ("a", "b", "small")] == [8000, 8001, 8002]
    assert (list_named("b", "Conflicts"), list_named("b", "After")) == ({"a"}, {"a"})
    assert "Starting sparkserve-b.service stops sparkserve-a.service" in results[1].advice


def test_one_that_fits_beside_the_others_has_no_conflict(install):
    install("a")
    install("small")
    assert not list_named("small", "Conflicts")


def test_one_that_is_installed_again_keeps_its_port_and_conflicts_and_is_restarted(install):
    assert not any("restart" in step for step in install().json["next"])
    steps = install("b", "--users", 2).json["next"]
    assert (port("b"), list_named("b", "Conflicts")) == (8001, {"a", "c", "small"})
    assert list_named("b", "After") == {"a"}  # the other two start after it
    assert steps[1] == "systemctl --user try-restart sparkserve-b.service"
    assert not any("restart" in step for step in install("b", "--users", 2).json["next"])


def test_a_port_that_is_asked_for_is_kept_and_not_shared(install):
    install("a")
    install("small", "--port", 8000)
    assert (port("small"), list_named("small", "Conflicts")) == (8000, {"a"})


def test_the_gateway_keeps_its_port_and_names_its_config(install):
    install("--serve")
    install("small", "--guard", "--alias", "tiny")
    assert (port("gateway"), port("small"), list_named("small", "Conflicts")) == (8000, 8001, set())
    assert f"SPARKSERVE_CONFIG={FILE.absolute()}" in read("gateway")
    assert "--alias tiny" in read("small")


def test_one_that_outgrows_its_partner_says_so(install):
    install("a", "small", "--together")
    assert "no-longer-together" in install("a", "--memory", "max").codes


def test_units_on_different_gpus_run_side_by_side(install):
    for name, gpu in (("a", 0), ("b", 1), ("c", 1)):
        install(name, "--env", f"CUDA_VISIBLE_DEVICES={gpu}")
    assert (list_named("b", "Conflicts"), list_named("c", "Conflicts")) == (set(), {"b"})


def test_a_unit_that_was_emptied_stops_nothing(install):
    install("a")
    (systemd.locate_unit_folder(system=False) / "sparkserve-a.service").write_bytes(b"\xff")
    install("b")
    assert [*installed_units.list_installed(system=False)] == ["sparkserve-b.service"]


def test_comments_give_the_values_and_one_size(cli):
    text = cli("emit", "shell", "a", "--context", 1024, "--hardware", "dgx-spark").out
    assert "# context 1024: You asked for it." in text
    FILE.write_text(FILE.read_text().replace('memory = "50GiB"', ""))
    assert len(re.findall(r"[\d.]+ GiB(?!\.\n)", cli("emit", "shell", "a", "--hardware", "dgx-spark").out)) == 1


def test_an_entry_that_does_not_fit_is_left_out_unless_it_was_named(cli):
    cli("add", "b", "--context", "1M")
    result = cli("emit", "systemd", "-o", "units/", "--json")
    assert (result.code, result.json["verdict"]) == (3, "no")
    assert "b is left out" in result.advice
    assert sorted(path.stem for path in Path("units").iterdir()) == ["sparkserve-a", "sparkserve-c", "sparkserve-small"]
    named = cli("emit", "shell", "a", "b")
    assert (named.code, named.out) == (3, "")
    assert "error: b: A context of 1,048,576" in named.err


def test_a_config_for_all_does_not_lose_the_entry_that_no_longer_fits(cli):
    cli("emit", "llama-swap", "-o", "all.yaml")
    before = Path("all.yaml").read_text()
    cli("add", "b", "--context", "1M")
    assert (cli("emit", "llama-swap", "-o", "all.yaml").code, Path("all.yaml").read_text()) == (3, before)
