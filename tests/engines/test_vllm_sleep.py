"""vLLM sleeps only where a wake brings everything back."""

from dataclasses import replace

import pytest

from sparkserve.engines.behaviours import read_behaviours
from sparkserve.engines.vllm import behaviours
from sparkserve.engines.vllm.sleep import find_sleep_method
from sparkserve.resolve import plans
from support import checkpoints
from support.projects import make_options

FP8 = ("--kv-cache-dtype", "fp8")
SCALES = {"model.layers.0.self_attn.k_scale": ("F32", [1])}


def plan_for(folder, version, *args):
    options = make_options(hardware="h100", engine="vllm", engine_version=version, args=args)
    return plans.plan_model(str(folder), options).plan


def list_levels(plan):
    return [level for level in (1, 2) if find_sleep_method(plan, level)]


@pytest.mark.parametrize(
    ("version", "scales", "args", "levels"),
    [
        ("0.20.2", SCALES, FP8, []),
        ("0.28.0", SCALES, FP8, []),
        ("0.29.0", SCALES, FP8, [1, 2]),
        ("0.25.1", SCALES, (), [1, 2]),
        ("0.25.1", {}, FP8, [1, 2]),
        ("0.25.1", {}, (*FP8, "--calculate-kv-scales"), []),
    ],
)
def test_calibrated_kv_scales_are_never_reset(tmp_path, version, scales, args, levels):
    folder = checkpoints.write(tmp_path / "m", tensors=checkpoints.tensors_of(checkpoints.MODELS["tiny"][0]) | scales)
    assert list_levels(plan_for(folder, version, *args)) == levels


@pytest.mark.parametrize(("source", "keeps"), [("k_scale_val, v_scale_val = 1.0, 1.0", False), ("pass", True)])
def test_the_source_shows_whether_a_wake_resets_scales(tmp_path, source, keeps):
    (tmp_path / "v1/worker").mkdir(parents=True)
    (tmp_path / "v1/worker/gpu_model_runner.py").write_text(source)
    assert (behaviours.WAKE_KEEPS_KV_SCALES.name in read_behaviours(tmp_path, behaviours.ALL)) is keeps


@pytest.mark.parametrize(("version", "levels"), [("0.31.0", [1]), ("0.32.0", [1, 2])])
def test_a_draft_is_dropped_only_where_it_can_be_preserved(model, version, levels):
    assert list_levels(plan_for(model("hybrid"), version)) == levels


def test_an_embedders_dense_layers_are_never_dropped(model):
    plan = plan_for(model("tiny"), "0.34.0")
    checkpoint = replace(plan.facts.checkpoint, modules=("sentence_transformers.models.Dense",))
    assert list_levels(replace(plan, facts=replace(plan.facts, checkpoint=checkpoint))) == [1]
