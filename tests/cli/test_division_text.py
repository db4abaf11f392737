"""What `plan --serve` prints for a person."""

import re

ON_SPARK = ("--hardware", "dgx-spark", "--engine-version", "0.34.0", "--offline")


def test_a_swap_has_one_rounded_time(cli, model):
    for name in "abc":
        cli("add", model("dense-8b"), "--name", name, "--memory", "80GiB", "--", "--load-format", "safetensors")
    times = re.findall(r"A swap to it takes about (.*)", cli("plan", "--serve", *ON_SPARK).out)
    assert times == ["2 min."] * 3


def test_a_model_larger_than_the_shared_memory_is_explained(cli, model):
    cli("add", model("dense-8b"), "--name", "large", "--memory", "104.5GiB")
    cli("add", model(), "--name", "small")
    assert "may take more: large." in cli("plan", "--serve", *ON_SPARK).out
