"""A draft's gain differs from prompt to prompt, and that is not noise."""

import random
from types import SimpleNamespace

import pytest

from sparkserve.bench import noise, prompts, tuning
from sparkserve.bench.candidates import Aim
from sparkserve.resolve import plans
from support.projects import make_options

UNEVEN = [104, 640, 110, 125, 106, 150]  # tok/s against a baseline of 100, on six prompts


def test_a_gain_that_six_prompts_all_show_is_no_noise_however_uneven():
    assert noise.beats(UNEVEN, [100] * 6)
    assert not noise.beats([100] * 6, UNEVEN)


def test_an_uneven_gain_on_fewer_prompts_or_with_a_loss_is_a_tie():
    assert noise.ties(UNEVEN[:5], [100] * 5)
    assert noise.ties([90, *UNEVEN[1:]], [100] * 6)


def test_equal_servers_seldom_beat_each_other():
    dice = random.Random(0)
    runs = ([[dice.lognormvariate(0, 0.2) for _ in range(6)] for _ in "ab"] for _ in range(2000))
    assert sum(noise.beats(*run) for run in runs) / 2000 < 0.04


@pytest.mark.parametrize(("given", "expected"), [({}, (6, (256,))), ({"repeats": 3}, (3, (512,)))])
def test_drafts_are_tried_on_six_shorter_prompts_unless_the_user_chose(model, given, expected):
    baseline = plans.plan_model(str(model("dense-8b")), make_options(hardware="h100", engine_version="0.35.0"))
    aim, options = Aim("latency"), tuning.TuneOptions("latency", 600, given)
    sweep = tuning._choose_sweep(baseline, aim, options, tuning._find_offers(baseline, aim))
    assert (sweep.repeats, sweep.output_tokens) == expected


def test_a_seed_gives_the_same_prompts_again_and_none_twice():
    def write(seed):
        endpoint = SimpleNamespace(count_tokens=lambda _: None)
        writer = prompts.Writer(endpoint, "prose", 0, 0.25, random.Random(seed))
        return [writer.write_passage(50, "place") for _ in range(2)]

    first, second = write(0)
    assert write(0) == [first, second]
    assert first != second
