"""A draft's gain differs from prompt to prompt, and that is not noise."""

import random

from sparkserve.bench import noise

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
