"""What llama-fit-params printed for the shapes of gguf_files, and what sparkserve estimates for the same flags."""

import tomllib
from pathlib import Path

import pytest

from sparkserve.core.options import Options
from sparkserve.core.units import MIB
from sparkserve.engines.llamacpp import memory
from sparkserve.resolve import plans
from sparkserve.store import config_search
from support import gguf_files

CASES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())["cases"]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['shape']} {case['flags']}")


def write_shape(case):
    return gguf_files.write_model(Path.cwd() / "model.gguf", case["shape"])


def require_agreement(path, flags, devices):
    """`devices` has the MiB of model, context and compute for each GPU, and last for the host."""
    hardware = "h100" if devices[1:] else "cpu"
    project = config_search.find_current_project()
    options = Options(project=project, hardware=hardware, engine_version="b9222", args=tuple(flags.split()))
    plan = plans.plan_model(str(path), options).plan
    held, tokens = memory.measure_holdings(plan.facts, plan.effective), plan.effective.kv_cache_tokens
    for ours, (model, context, compute) in zip([*held.gpus, held.host], devices, strict=True):
        assert ours.weights / MIB == pytest.approx(model, rel=0.02, abs=1)
        assert (ours.token * tokens + ours.state) / MIB == pytest.approx(context, rel=0.02, abs=1)
        assert ours.measure(tokens) / MIB >= model + context + compute
    assert plan.memory.used_bytes / MIB >= max(map(sum, devices[:-1] or devices))
