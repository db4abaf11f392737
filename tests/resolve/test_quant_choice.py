"""Which GGUF build a name with no QUANT gets, judged by the plan that is then made of it."""

import functools

import pytest

import sparkserve
from support import gguf_files

TYPES = {"Q2_K": (10, 256, 84), "Q3_K": (11, 256, 110), "Q4_1": (3, 32, 20)}
QUANTS = ("Q2_K", "Q3_K", "Q4_K", "Q4_1", "Q6_K", "Q8_0", "F16")


@pytest.fixture(scope="module")
def write_builds(tmp_path_factory):
    @functools.cache
    def write(shape):
        folder, (metadata, tensors) = tmp_path_factory.mktemp(shape), gguf_files.SHAPES[shape]()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(gguf_files, "TYPES", gguf_files.TYPES | TYPES)
            for quant in QUANTS:
                typed = [(name, dtype if dtype == "F32" else quant, sizes) for name, dtype, sizes in tensors]
                gguf_files.write_gguf(folder / f"Model-{quant}.gguf", metadata, typed)
        return folder

    return write


@pytest.mark.parametrize(
    ("shape", "gib", "options", "quant", "spills"),
    [
        ("qwen3-8b", 24, {}, "Q8_0", False),  # F16 would fit too
        ("qwen3-8b", 24, {"users": 4}, "Q8_0", False),
        ("qwen3-8b", 8, {}, "Q4_K", False),  # with a shorter context, rather than fewer bits
        ("qwen3-30b-a3b", 24, {}, "Q4_K", False),  # not Q4_1, which is larger and older
        ("qwen3-30b-a3b", 16, {}, "Q4_K", True),  # Q3_K would fit whole
        ("gemma-3-27b", 16, {}, "Q3_K", False),
        ("gemma-3-27b", 12, {}, "Q4_K", True),
    ],
)
def test_the_plan_bears_out_the_reason(write_builds, shape, gib, options, quant, spills):
    plan = sparkserve.plan(write_builds(shape), hardware="rtx-4090", total_memory=f"{gib}GiB", **options)
    decisions = {each.setting: each for each in plan.decisions}
    assert (plan.verdict, decisions["quant"].value) == ("fits", f"Model-{quant}")
    assert ("host's RAM" in decisions["quant"].why) == spills
    is_whole = "cpu_expert_layers" not in decisions and decisions["gpu_layers"].why.startswith("All")
    assert is_whole != spills and plan.context >= 8192
