import math
from dataclasses import replace
from pathlib import Path

import pytest

from sparkserve.bench import fidelity, measure, subjects
from sparkserve.core.errors import SparkserveError
from sparkserve.core.fidelity import PassageScores
from sparkserve.resolve import plans
from support.engines import free_port

SMALL = ("--prompt-tokens", 60, "--output-tokens", 4, "--repeats", 1, "--warmup", 0, "--streams", 1, "--fidelity")


def test_figures_cover_the_fixed_text_and_the_continuation_until_it_parts():
    baseline = PassageScores(tuple("abwxyz"), (-1, -2, -1, -1, -1, -1), tuple("aqwxyz"), written=4)
    variant = PassageScores(tuple("abwxQz"), (-1.3, -1.9, -5, -1.5, -9, -9), tuple("arwxQz"), written=4)
    found = fidelity.compare_readings([variant], [baseline])
    assert (found.tokens, found.top_agreement, found.logprob_change, found.decode_logprob_change) == (2, 0.5, 0.2, 0.5)
    assert found.perplexity_change == pytest.approx(math.expm1(0.1), abs=1e-5)
    assert fidelity.compare_readings([PassageScores(tuple("cw"), (-1, -1), tuple("cw"), 1)], [baseline]) is None


def test_a_tie_for_first_place_is_read_alike_in_either_order():
    def read(top):
        figures = {"tokens": ["a", "b", "c"], "token_logprobs": [None, -1, -1], "top_logprobs": [None, top, top]}
        return fidelity.parse_reading({"choices": [{"logprobs": figures}], "usage": {"completion_tokens": 1}})

    assert read({"x": -1, "b": -1}) == read({"b": -1, "x": -1})


def test_a_server_without_log_probabilities(serve):
    with pytest.raises(SparkserveError, match="gave no log-probabilities"):
        fidelity.read_passages(subjects.reach_url(serve(echoes=False).url, None).endpoint)


def test_a_lossy_flag_is_held_against_two_starts_without_it(cli, model, engine, children, monkeypatch):
    monkeypatch.setenv("PACED_SKEW", "--kv-cache-dtype")
    where = ("--engine-path", engine, "--port", free_port(), "--force")
    result = cli("bench", model(), *where, *SMALL, "--json", "--", "--kv-cache-dtype", "fp8", "--seed", 7)
    variant, noise = result.json["fidelity"]
    assert (variant["kind"], variant["logprob_change"]) == ("variant", 0.1)
    assert variant["top_agreement"] == pytest.approx(0.9, abs=0.01)
    assert (noise["kind"], noise["logprob_change"], noise["top_agreement"]) == ("restart", 0, 1)
    started = [("--kv-cache-dtype" in child["argv"], "--seed" in child["argv"]) for child in children()]
    assert started == [(False, True), (True, True), (False, True)]


def test_a_baseline_that_is_up_is_read_twice_and_says_so(cli, model, engine, monkeypatch):
    entries = (f'[models.{name}]\nmodel = "{model()}"\nengine_path = "{engine}"\n' for name in ("whole", "small"))
    Path("sparkserve.toml").write_text("version = 1\n" + "".join(entries))
    monkeypatch.setenv("PACED_SKEW", "name small")
    assert cli("up", "whole", "-d", "--port", free_port()).code == 0
    assert cli("bench", "whole", *SMALL, "--json").codes == ["no-baseline"]
    printed = cli("bench", "whole", "small", "--port", free_port(), *SMALL, "-o", "r.html").out
    variant, noise = printed.partition("Fidelity to whole")[2].splitlines()[2:4]
    assert variant.split()[::2] == ["small", "0.1000", "+10.52%"]
    assert noise.startswith("noise: the same server again")
    assert "+10.52%" in Path("r.html").read_text()


def test_one_lossless_model_has_nothing_to_be_compared_with(cli, model, engine, children):
    result = cli("bench", model(), "--engine-path", engine, *SMALL, "--json")
    assert (result.code, result.codes, children()) == (2, ["no-baseline"], [])


def test_the_baseline_of_a_quantized_plan_is_the_plan_without(baseline):
    variant = plans.replan(baseline, options=replace(baseline.options, quantize="fp8"))
    assert measure._plan_without_loss(variant).plan.settings == baseline.plan.settings != variant.plan.settings
