"""What `tune` does for a workload, with lossy settings, within its budget, and with what the first release stored."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from sparkserve.bench.candidates import Aim
from sparkserve.bench.sweep import choose_sweep
from sparkserve.bench.trials import Budget
from sparkserve.bench.tuner import Tuner
from sparkserve.resolve import plans
from sparkserve.store import tunings
from support import tuning
from support.engines import free_port, is_alive
from support.projects import make_options

RELEASE = ("--engine", "vllm", "--engine-version", "0.35.0")
SMALL = ("--prompt-tokens", 50, "--output-tokens", 10, "--repeats", 4, "--warmup", 0)


def search(baseline, best, lossy=False, **options):
    def measure(trial):
        return replace(trial, outcome="measured", rates=(150 if best.items() <= trial.changes.items() else 100,) * 3)

    model = plans.replan(baseline, options=replace(baseline.options, **options))
    sweep = choose_sweep(model.options.workload, {"streams": (1,)})
    return Tuner(model, Aim("latency", lossy), sweep, Budget(1e6), measure).run()


@pytest.fixture
def offers(cli, model):
    def run(*words):
        return cli("tune", model("dense-8b"), *RELEASE, "--hardware", "h100", "--dry-run", "--json", *words)

    return run


def test_lossy_settings_are_tried_only_when_asked(offers):
    usual, lossy = ({each["setting"] for each in offers(*words).json["candidates"]} for words in ((), ["--lossy"]))
    assert lossy - usual == {"quantize", "kv_cache_dtype"}
    assert (offers().codes, offers("--lossy").codes) == (["lossy-withheld"], [])


@pytest.mark.parametrize(
    ("words", "first"),
    [
        ((), ["quantize", "speculation"]),
        (("--workload", "code"), ["quantize", "draft_tokens"]),
        (("--workload", "batch"), ["quantize", "kv_cache_dtype"]),
    ],
)
def test_the_large_levers_come_first(offers, words, first):
    assert list(dict.fromkeys(each["setting"] for each in offers("--lossy", *words).json["candidates"]))[:2] == first


def test_a_winner_holds_only_for_its_workload(cli, model, baseline):
    def plan(*words):
        return cli("plan", model("dense-8b"), *RELEASE, "--json", *words)

    def list_backends():
        return [plan(*words).flags.get("--attention-backend", "").lower() for words in ((), ("--workload", "chat"))]

    search(baseline, {"attention_backend": "triton_attn"}, workload="chat")
    assert list_backends() == ["", "triton_attn"]
    assert "measured with --workload chat" in plan().advice
    search(baseline, {"attention_backend": "flashinfer"})
    assert list_backends() == ["flashinfer", "triton_attn"]
    cli("tune", model("dense-8b"), *RELEASE, "--workload", "chat", "--forget")
    assert list_backends() == ["flashinfer", ""]


def test_quantizing_that_won_reaches_the_plan(cli, model, baseline):
    asked = cli("plan", model("dense-8b"), *RELEASE, "--json", "--quantize", "fp8").flags["--quantization"]
    assert search(baseline, {"quantize": "fp8"}).winner is None
    assert search(baseline, {"quantize": "fp8"}, lossy=True).winner.changes == {"quantize": "fp8"}
    assert cli("plan", model("dense-8b"), *RELEASE, "--json").flags["--quantization"] == asked


def test_a_winner_for_quantized_weights_is_not_used_without_them(cli, model, baseline):
    search(baseline, {"batched_tokens": 2048}, quantize="fp8")
    assert "tuning-unused" in cli("plan", model("dense-8b"), *RELEASE, "--json").codes


def test_a_lossy_winner_comes_with_its_cost(cli, model, engine, monkeypatch):
    tuning.offer('try = { dtype = ["float16"] }')
    monkeypatch.setenv("PACED_SECONDS", json.dumps({"serve": 0.03, "dtype float16": 0.001}))
    monkeypatch.setenv("PACED_SKEW", "dtype float16")
    words = ("tune", model(), "--engine-path", engine, "--port", free_port(), *SMALL, "--lossy")
    assert "noise: the baseline, again" in cli(*words).out
    costs = [trial["fidelity"] for trial in cli(*words, "--json").json["trials"]]
    assert [cost and cost["logprob_change"] for cost in costs] == [None, 0.1, 0, 0.1]
    decisions = cli("plan", model(), "--engine-path", engine, "--json").json["decisions"]
    assert "0.100 apart" in next(each["why"] for each in decisions if each["setting"] == "dtype")


def test_the_budget_ends_a_start_that_hangs(cli, model, engine, children, monkeypatch):
    tuning.offer("try = { sequences = [11] }")
    monkeypatch.setenv("PACED_HANG", "serve")
    result = cli("tune", model(), "--engine-path", engine, "--port", free_port(), *SMALL, "--budget", "3s", "--json")
    assert (result.code, result.codes, result.json["trials"]) == (0, ["budget-spent"], [])
    assert not any(is_alive(child["pid"]) for child in children())


def test_what_the_first_release_stored_is_used_and_not_measured_again(cli, model, engine, children):
    """The file is from that release's own `tune`, with this model, engine, rule and load."""
    tuning.offer("try = { sequences = [11, 13] }")
    path = tunings.locate_file(plans.plan_model(str(model()), make_options(engine_path=engine)).plan.facts)
    path.parent.mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("released_tuning.json"), path)
    assert cli("plan", model(), "--engine-path", engine, "--json").flags["--max-num-seqs"] == "13"
    result = cli("tune", model(), "--engine-path", engine, "--port", free_port(), *SMALL, "--json").json
    assert (len(result["trials"]), result["winner"]["changes"], children()) == (5, {"sequences": 13}, [])
