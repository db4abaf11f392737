import json
from dataclasses import replace

import pytest

from sparkserve.bench.candidates import Aim
from sparkserve.bench.sweep import Sweep
from sparkserve.bench.trials import Budget
from sparkserve.bench.tuner import Tuner
from sparkserve.core.lesson import Change
from sparkserve.core.planned import PlanInputs
from sparkserve.hardware import detect
from sparkserve.resolve import plans
from sparkserve.startup import start_times
from sparkserve.store import history, tunings
from support import checkpoints, commands, tuning
from support.engines import environment, free_port, is_alive, wait_for
from support.projects import make_options

RELEASE = ("--engine", "vllm", "--engine-version", "0.35.0")
OPTIONS = make_options(engine="vllm", engine_version="0.35.0")


@pytest.fixture
def search(baseline):
    """Runs the search with speeds from a function, and gives its outcome and the trials that were started."""

    def run(speed, budget=1e6, goal="latency"):
        started = []

        def measure(trial):
            started.append(trial)
            return replace(trial, outcome="measured", rates=(speed(trial),) * 3)

        return Tuner(baseline, Aim(goal), Sweep(streams=(1,)), Budget(budget), measure).run(), started

    return run


def faster_with(**best):
    return lambda trial: 100 * 1.2 ** sum(trial.changes.get(name) == value for name, value in best.items())


def test_gains_add_up_and_reach_plan_and_emit(cli, model, search):
    best = {"speculation": "ngram", "draft_tokens": 3, "attention_backend": "triton_attn"}
    outcome, _ = search(faster_with(**best))
    assert (outcome.finished, outcome.winner.changes) == (True, best)
    planned = cli("plan", model("dense-8b"), *RELEASE, "--json")
    assert json.loads(planned.flags["--speculative-config"]) == {"method": "ngram", "num_speculative_tokens": 3}
    assert {each["setting"] for each in planned.json["decisions"] if each["source"] == "measured here"} == best.keys()
    assert "triton_attn" in cli("emit", "shell", model("dense-8b"), *RELEASE).out.lower()


def test_the_user_and_a_recovery_outrank_it(cli, model, baseline, search):
    search(faster_with(speculation="ngram", batched_tokens=2048))

    def flags(*words):
        return cli("plan", model("dense-8b"), *RELEASE, "--json", *words).flags

    assert flags("--", "--max-num-batched-tokens", 4096)["--max-num-batched-tokens"] == "4096"
    for words in (("--draft", "off"), ("--users", 64), ("--hardware", "h100"), ("--", "--load-format", "dummy")):
        assert "--speculative-config" not in flags(*words)
    changes = Change("batched_tokens", 1024, "It failed."), Change("speculation", None, "It failed.")
    history.write_lesson(baseline.plan.facts, history.Lesson(changes))
    assert (flags()["--max-num-batched-tokens"], "--speculative-config" in flags()) == ("1024", False)


def test_a_rules_choice_can_be_handed_back_to_the_engine(model, baseline):
    tuning.offer('set = { attention_backend = "triton_attn" }')
    plan = plans.plan_model(str(model("dense-8b")), OPTIONS, PlanInputs(tuning={"attention_backend": "auto"})).plan
    assert (plan.settings.attention_backend, plan.tuned) == (None, {"attention_backend"})


def test_an_upgrade_outdates_it(cli, model, search):
    search(faster_with(batched_tokens=2048))
    result = cli("plan", model("dense-8b"), "--engine", "vllm", "--engine-version", "0.32.0", "--json")
    assert ("tuning-outdated" in result.codes, "--max-num-batched-tokens" in result.flags) == (True, False)
    assert cli("tune", model("dense-8b"), *RELEASE, "--forget").code == 0
    assert "--max-num-batched-tokens" not in cli("plan", model("dense-8b"), *RELEASE, "--json").flags


def test_memory_that_is_not_back_yet_drops_no_candidate(baseline, search, monkeypatch):
    monkeypatch.setattr(detect, "detect_machine", lambda _: baseline.plan.facts.machine.with_memory(free=2**30))
    assert search(faster_with(batched_tokens=2048))[0].winner.changes == {"batched_tokens": 2048}


def test_luck_does_not_win(search):
    outcome, started = search(lambda trial: 130 if trial.changes.get("batched_tokens") and trial.start == 1 else 100)
    assert (outcome.finished, outcome.winner, [trial.start for trial in started[-2:]]) == (True, None, [2, 2])


def test_the_smallest_budget_still_ends_the_search(search):
    runs = []
    while not runs or not runs[-1][0].finished:
        runs.append(search(faster_with(batched_tokens=2048), budget=0))
    assert {len(started) for _, started in runs} == {1}
    started = [(trial.changes, trial.start) for _, (trial,) in runs]
    led = started.index(({"batched_tokens": 2048}, 1))
    assert started[led + 1 : led + 3] == [({}, 2), ({"batched_tokens": 2048}, 2)]
    assert [bool(outcome.winner) for outcome, _ in runs[led + 1 :]] == [False] + [True] * (len(runs) - led - 2)
    assert len(runs) > led + 3


def test_a_trial_that_twice_took_the_tuner_down_is_left_out(baseline, search):
    first, second = search(faster_with())[1][:2]
    kept = tunings.read(baseline.plan.facts)
    tunings.write(baseline.plan.facts, replace(kept, trials=(kept.trials[0], second, second)))
    assert not {str(first), str(second)} & set(map(str, search(faster_with())[1]))


@pytest.mark.parametrize(
    ("words", "absent"),
    [
        (("--draft", "off"), "speculation"),
        (("--", "--load-format", "dummy"), "speculation"),
        (("--", "--kv-cache-dtype", "auto"), "kv_cache_dtype"),
    ],
)
def test_what_is_settled_is_no_candidate(cli, model, words, absent):
    def settings(*more):
        result = cli("tune", model("dense-8b"), *RELEASE, "--hardware", "h100", "--dry-run", "--lossy", "--json", *more)
        return {each["setting"] for each in result.json["candidates"]}

    assert settings() - settings(*words) == {absent}


def test_fp4_kernels_follow_what_is_installed(cli, tmp_path):
    shapes = {"blocks": [8, 64, 2, 16], "scales": [8, 64, 2]}
    experts = {f"model.layers.0.mlp.experts.down_proj_{name}": ("U8", shape) for name, shape in shapes.items()}
    config = {"num_local_experts": 8, "num_experts_per_tok": 2, "quantization_config": {"quant_method": "mxfp4"}}
    tensors = checkpoints.tensors_of(checkpoints.MODELS["tiny"][0]) | experts
    folder = checkpoints.write(tmp_path / "mxfp4", tensors=tensors, **config)
    bare = ("--engine-path", environment(tmp_path / "bare", version="0.25.1"))

    def tried(*engine):
        found = cli("tune", folder, *engine, "--hardware", "h100", "--dry-run", "--json").json["candidates"]
        return {each["value"] for each in found if each["setting"] == "moe_backend"}

    assert (tried(*bare), tried(*RELEASE)) == ({"triton", "marlin"}, {"triton", "marlin", "humming"})
    made = [cli("plan", folder, *bare, "--hardware", on, "--json") for on in ("h100", "rtx-pro-6000")]
    assert [each.flags.get("--moe-backend") for each in made] == [None, "marlin"]


def test_a_newer_format_is_refused_and_kept(cli, model, baseline):
    path = tunings.locate_file(baseline.plan.facts)
    path.parent.mkdir(parents=True)
    path.write_text('{"version": 2}')
    assert cli("tune", model("dense-8b"), *RELEASE, "--forget", "--json").codes == ["newer-format"]
    assert path.read_text() == '{"version": 2}'


@pytest.mark.parametrize(
    "words", [("--budget", "30"), ("--budget", "0s"), ("--streams", "1,2"), ("--hardware", "h100")]
)
def test_bad_input(cli, model, words):
    assert cli("tune", model(), *words).code == 2


def test_real_processes_through_a_kill_a_crash_and_gibberish(cli, model, tmp_path, children, monkeypatch):
    tuning.offer("try = { sequences = [11, 12, 13] }")
    where = ("--engine-path", tuning.paced_engine(tmp_path / "engine"), "--port", free_port())
    words = ("tune", model(), *where, "--prompt-tokens", 50, "--output-tokens", 10, "--repeats", 4, "--warmup", 0)
    monkeypatch.setenv("PACED_SECONDS", json.dumps({"serve": 0.03, "seqs 12": 0.001, "seqs 13": 0.003}))
    monkeypatch.setenv("PACED_CRASH", "seqs 11")
    monkeypatch.setenv("PACED_HANG", "seqs 12")
    first = commands.spawn(*words)
    wait_for(lambda: len(children()) == 3)
    first.kill()
    commands.finish(first)
    wait_for(lambda: not cli("ps", "--json").json["servers"])

    monkeypatch.delenv("PACED_HANG")
    monkeypatch.setenv("PACED_GIBBERISH", "seqs 12")
    result = cli(*words, "--json").json
    assert [trial["outcome"] for trial in result["trials"]] == ["measured", "crashed", "wrong", *["measured"] * 3]
    assert "no such kernel" in result["trials"][1]["detail"]
    assert result["winner"]["changes"] == {"sequences": 13}
    assert [is_alive(child["pid"]) for child in children()] == [False] * 7
    assert cli("up", model(), *where, "-d", "--json").flags["--max-num-seqs"] == "13"


def test_an_estimate_leaves_out_the_start_that_compiled(baseline):
    plan = baseline.plan
    assert start_times.describe_expectation(plan) is None
    start_times.record_start(plan, {})
    (start,) = history.read_starts(baseline.plan.facts)
    for seconds in (40, 44):
        history.add_start(
            baseline.plan.facts, replace(start, phases={"loading weights": seconds - 10, "compiling": 10})
        )
    assert start_times.describe_expectation(plan) == "Expect about 42 s; last time, 34 s went on loading weights."
    other = replace(plan, settings=replace(plan.settings, context=2048))
    assert start_times.describe_expectation(other) == "With other settings, a start took up to 44 s."


def test_up_times_its_phases_and_says_what_to_expect(cli, model, child_engine):
    def start():
        said = cli("up", model(), "-d", "--engine-path", child_engine, "--port", free_port()).err
        assert cli("down").code == 0
        return said

    assert ["Expect up to" in start() for _ in range(2)] == [False, True]
    latest = history.read_starts(plans.plan_model(str(model()), make_options(engine_path=child_engine)).plan.facts)[-1]
    assert list(latest.phases)[-3:] == ["answering a first request", "answering a first batch", "checking its answers"]
