"""The memory and the sleep level of each model, where a gateway or llama-swap swaps them."""

import json
from pathlib import Path

import pytest
import tomlkit
import yaml

from sparkserve.core.units import GIB
from support import checkpoints


@pytest.fixture
def plan(cli, model):
    """Gives `plan --serve` for entries that each name a kind of model."""

    def run(hardware, *words, **entries):
        models = {
            name: {
                **entry,
                "model": str(model(kind) if isinstance(kind := entry.get("model", "dense-8b"), str) else kind),
            }
            for name, entry in entries.items()
        }
        Path("sparkserve.toml").write_text(tomlkit.dumps({"defaults": {"hardware": hardware}, "models": models}))
        result = cli("plan", "--serve", "--json", *words)
        return result, {each["name"]: each for each in result.json["models"]}

    return run


@pytest.mark.parametrize("hardware", ["h100", "rtx-pro-6000", "dgx-spark"])
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_each_fits_beside_the_residents_and_the_sleepers(plan, hardware, engine):
    result, seats = plan(
        hardware, "--engine", engine, home={"model": "tiny", "resident": True}, a={}, b={}, big={"memory": "max"}
    )
    room = result.json["gpus"][0]["room_bytes"]
    assert (result.code, room <= seats["a"]["memory"]["free_bytes"]) == (0, True)
    for name in ("a", "b", "big"):
        asleep = sum(other["asleep_bytes"] for other in seats.values() if other["name"] != name)
        assert seats[name]["awake_bytes"] + seats["home"]["awake_bytes"] + asleep <= room
    assert (seats["big"]["beside"], seats["big"]["swap_seconds"].keys()) == (["home"], {"a", "b"})


def test_small_models_stay_together_at_their_full_context(plan):
    _, seats = plan("h100", a={"model": "tiny"}, b={})
    assert [(seat["beside"], seat["context"]) for seat in seats.values()] == [(["b"], 2048), (["a"], 131072)]


@pytest.mark.parametrize(
    ("hardware", "entry", "words", "level"),
    [
        ("h100", {}, (), 1),
        ("h100", {"sleep_level": 2}, (), 2),
        ("h100", {"sleep_level": 2, "model": "hybrid"}, ("--engine-version", "0.35.0"), 2),
        ("h100", {"sleep_level": 2, "model": "hybrid"}, ("--engine-version", "0.25.1"), 0),
        ("h100", {"sleep_level": 2, "model": "hybrid"}, ("--engine", "sglang"), 0),
        ("h100", {}, ("--engine", "sglang"), 1),
        ("h100", {"sleep_level": 2}, ("--engine", "sglang"), 0),
        ("h100", {"model": "hybrid"}, ("--engine", "sglang"), 1),
        ("dgx-spark", {}, (), 0),
        ("dgx-spark", {"sleep_level": 1}, (), 0),
        ("dgx-spark", {"sleep_level": 2}, (), 2),
    ],
)
def test_sleep_is_used_only_where_it_is_safe(plan, hardware, entry, words, level):
    seat = plan(hardware, *words, a=entry)[1]["a"]
    assert (seat["sleep_level"], bool({"--enable-sleep-mode", "--enable-memory-saver"} & {*seat["argv"]})) == (
        level,
        bool(level),
    )
    assert ("draft.*" in seat["argv"]) == (level == 2 and "--speculative-config" in seat["argv"])


def test_level_1_ends_with_the_hosts_ram(cli, plan):
    saved = cli("hardware", "--hardware", "h100", "--json").json
    Path("box.json").write_text(json.dumps(saved | {"host_total_bytes": 48 * GIB, "host_free_bytes": 44 * GIB}))
    assert [seat["sleep_level"] for seat in plan("box.json", a={}, b={})[1].values()] == [1, 2]


def test_an_entry_that_does_not_fit_or_takes_a_name_is_named(plan):
    result, seats = plan(
        "h100", home={"resident": True, "memory": "60GiB"}, a={}, twin={"model": "tiny", "aliases": ["home"]}
    )
    assert (result.code, list(seats), set(result.codes) >= {"not-together", "name-taken"}) == (3, ["home"], True)


def test_llama_swap_keeps_a_resident_beside_any_other(cli, plan):
    plan("h100", home={"resident": True}, a={}, b={})
    result = cli("emit", "llama-swap", "--json").json
    written = yaml.safe_load(result["files"][0]["text"])
    assert written["groups"] == {
        "sparkserve-resident": {"swap": False, "exclusive": False, "persistent": True, "members": ["home"]}
    }
    shares = {
        name: float(entry["cmd"].split("--gpu-memory-utilization")[1].split()[0])
        for name, entry in written["models"].items()
    }
    assert 0.85 < shares["home"] + shares["a"] == shares["home"] + shares["b"] <= 0.95


def test_an_encoder_takes_only_what_it_needs(plan, tmp_path):
    encoder = checkpoints.write(tmp_path / "encoder", architectures=["BertModel"], model_type="bert")
    result, seats = plan("h100", embed={"model": encoder, "resident": True}, a={}, b={"model": "tiny"})
    assert (result.code, seats["embed"]["awake_bytes"] < 6 * GIB, seats["a"]["beside"]) == (0, True, ["embed", "b"])
