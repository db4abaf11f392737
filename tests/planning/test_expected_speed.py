"""The rate that a plan expects for one stream."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import sparkserve
from sparkserve.cli.views.plan import summarize_plan
from sparkserve.core.planned import PlanInputs
from sparkserve.hardware import named
from sparkserve.reporting import speeds
from sparkserve.resolve import plans
from sparkserve.store.history import Rate
from support.projects import make_options

H100 = ("--hardware", "h100", "--engine-version", "0.25.1")


def test_the_constants_are_the_fits_and_predict_rows_left_out():
    script = Path(__file__).parents[2] / "benchmarks" / "decode_rates.py"
    assert subprocess.run([sys.executable, script], check=False).returncode == 0


def test_text_json_and_the_api_give_one_estimate(cli, model):
    folder = model("dense-8b")
    report = cli("plan", folder, *H100, "--json").json
    speed = report["expected_speed"]
    assert speed["tok_s"] == pytest.approx(145, rel=0.1)  # Qwen3-8B, which reads as many bytes
    assert speed["low_tok_s"] < speed["tok_s"] < speed["high_tok_s"] <= report["decode_ceiling_tok_s"]
    assert speed["basis"] == "estimated"
    assert "One stream: about 135 tok/s (102 to 169, estimated)" in cli("plan", folder, *H100).out
    assert sparkserve.plan(folder, hardware="h100").expected_speed.tok_s == speed["tok_s"]


@pytest.mark.parametrize("flags", [["--enforce-eager"], ["--cpu-offload-gb", "4"]])
def test_there_is_no_estimate_where_bandwidth_does_not_set_the_pace(cli, model, flags):
    report = cli("plan", model("dense-8b"), *H100, "--json", "--", *flags).json
    assert report["expected_speed"] is None and report["decode_ceiling_tok_s"]


def test_a_measurement_replaces_the_estimate_only_for_its_own_settings(model):
    detected = PlanInputs(machine=replace(named.load_machine("h100"), detected=True))
    folder, options = str(model("dense-8b")), make_options(engine="vllm", engine_version="0.25.1")
    plain = plans.plan_model(folder, options, detected).plan
    speeds.record_rate(plain, Rate(151.04, 150, 152, "short prompts"))
    assert "151 tok/s (150 to 152), measured here with short prompts" in " ".join(summarize_plan(plain))
    for other in (replace(options, draft="ngram"), replace(options, hardware="h100")):
        assert speeds.expect_speed(plans.plan_model(folder, other, detected).plan).basis == "estimated"
