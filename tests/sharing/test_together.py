"""Several models on one machine."""

import itertools
import json
from pathlib import Path

import pytest

from sparkserve.core.units import GIB, size
from support import consumers
from support.commands import finish, run, spawn
from support.engines import free_port, is_alive, wait_for


def taken(plan):
    return sum(plan["memory"][f"{part}_bytes"] for part in ("weights", "overhead", "kv", "state"))


def flag(argv, name):
    return float(argv[argv.index(name) + 1])


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize(
    ("hardware", "names"),
    [
        ("dgx-spark", ["dense-105b-nvfp4", "dense-8b"]),
        ("h100", ["hybrid", "dense-8b", "latent"]),
    ],
)
def test_each_command_passes_check_in_what_the_earlier_ones_leave(cli, model, engine, hardware, names):
    result = cli("plan", *map(model, names), "--together", "--hardware", hardware, "--engine", engine, "--json")
    assert (result.code, result.json["verdict"]) == (0, "fits"), result.advice
    plans = result.json["models"]
    assert [flag(plan["argv"], "--port") for plan in plans] == [8000 + n for n in range(len(names))]
    free = plans[0]["memory"]["free_bytes"]
    for plan in plans:
        checked = cli("check", "--json", "--hardware", hardware, "--free-memory", free, "--", *plan["argv"]).json
        assert checked["verdict"] == "fits"
        free -= taken(checked)
    assert free > (8 * GIB if hardware == "dgx-spark" else 0)


def test_sglangs_fraction_is_of_what_is_left(cli, model):
    def fractions(engine):
        words = ("plan", "--together", "--hardware", "h100", "--engine", engine, "--json")
        plans = cli(*words).json["models"]
        return [
            flag(p["argv"], "--mem-fraction-static" if engine == "sglang" else "--gpu-memory-utilization")
            for p in plans
        ]

    Path("sparkserve.toml").write_text("".join(f'[models.{name}]\nmodel = "{model("dense-8b")}"\n' for name in "ab"))
    first, second = fractions("vllm")
    assert first == second and 0.85 < first + second <= 0.95
    first, second = fractions("sglang")
    assert second * (1 - first) == pytest.approx(first, rel=0.15)


def test_under_llama_swap_sglang_fits_in_either_order(cli, model):
    names, where = ["dense-8b", "latent"], ("--hardware", "h100")
    text = cli("emit", "llama-swap", *map(model, names), "--together", *where, "--engine", "sglang").out
    for order in itertools.permutations(names):
        free = int(79.18 * GIB)
        for name in order:
            checked = cli(
                "check", "--json", *where, "--free-memory", free, "--", *consumers.llama_swap(text, name)[0]
            ).json
            assert checked["verdict"] == "fits"
            free -= taken(checked)


def test_what_the_user_asked_for_is_kept_and_the_rest_gives_way(cli, model):
    entries = {"a": 'context = "128K"', "b": 'memory = "20GiB"', "c": ""}
    Path("sparkserve.toml").write_text(
        "".join(f'[models.{n}]\nmodel = "{model("dense-8b")}"\n{x}\n' for n, x in entries.items())
    )
    a, b, c = cli("plan", "--together", "--hardware", "h100", "--json").json["models"]
    assert a["context"] == 131072 > c["context"]
    assert taken(b) == pytest.approx(20 * GIB, abs=GIB)


def test_it_says_why_they_do_not_fit(cli, model):
    words = (model("dense-105b-nvfp4"), model("dense-8b"), "--together", "--hardware", "h100")
    result = cli("plan", *words, "--json")
    assert (result.code, result.json["verdict"], result.codes.count("not-together")) == (3, "no", 1)
    assert cli("plan", *words).out.startswith("no: dense-105b-nvfp4 + dense-8b on H100")
    assert "dense-105b-nvfp4 6" in result.advice and "is safe to use" in result.advice


def test_models_spread_over_the_gpus(cli, model):
    gpus = [{"name": "RTX", "sm": 120, "total_bytes": 32 * GIB, "free_bytes": 32 * GIB, "index": n} for n in range(2)]
    host = {"host_total_bytes": 64 * GIB, "host_free_bytes": 60 * GIB}
    Path("two.json").write_text(json.dumps({"name": "RTX", "gpus": gpus, "detected": True, **host}))
    result = cli("plan", model("dense-8b"), model("hybrid"), "--together", "--hardware", "two.json", "--json").json
    assert result["verdict"] == "fits"
    assert sorted(plan["env"]["CUDA_VISIBLE_DEVICES"] for plan in result["models"]) == ["0", "1"]


def test_the_summary_names_each_model_and_gives_what_is_really_left(cli, model):
    words = ("plan", model("dense-8b"), model("hybrid"), "--together", "--hardware", "dgx-spark")
    memories = [plan["memory"] for plan in cli(*words, "--json").json["models"]]
    taken = sum(each[f"{part}_bytes"] for each in memories for part in ("weights", "overhead", "kv", "state"))
    lines = cli(*words).out.splitlines()
    assert lines[0] == "fits: dense-8b + hybrid on DGX Spark"
    assert [line.split()[0] for line in lines[2:5]] == ["MODEL", "dense-8b", "hybrid"]
    assert lines[5].startswith(f"Together they take {size(taken)} of")
    assert lines[5].endswith(f"{size(memories[0]['free_bytes'] - taken)} is left to the host.")


@pytest.fixture
def pair(model, child_engine):
    def write(second=""):
        entry = f'model = "{model()}"\nengine_path = "{child_engine}"\n'
        Path("sparkserve.toml").write_text(
            f"[models.a]\n{entry}port = {free_port()}\n[models.b]\n{entry}port = {free_port()}\n{second}"
        )

    return write


def test_up_starts_each_once_the_one_before_is_ready(cli, pair, children):
    pair()
    first, second = run("up", "--together", "-d", "--json").json["models"]
    assert [(each["name"], each["state"]) for each in (first, second)] == [("a", "ready"), ("b", "ready")]
    assert [child["pid"] for child in children()] == [first["pid"], second["pid"]]


def test_up_stays_until_the_last_is_stopped(cli, pair):
    pair()
    process = spawn("up", "--together")
    wait_for(lambda: [server["state"] for server in cli("ps", "--json").json["servers"]] == ["ready", "ready"])
    assert cli("down", "a").code == 0
    assert [server["name"] for server in cli("ps", "--json").json["servers"]] == ["b"]
    assert cli("down", "b").code == 0
    assert finish(process).code == 0


def test_when_one_fails_none_is_left(pair, children):
    pair('env = { CHILD_CRASH = "/dev/null" }')
    result = run("up", "--together", "-d", "--json")
    assert result.code == 1 and "while starting b" in result.advice
    assert len(children()) == 2 and not any(is_alive(child["pid"]) for child in children())
