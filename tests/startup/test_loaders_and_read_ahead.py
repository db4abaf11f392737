"""The loader, the variables that shorten a start, and reading the weights ahead."""

import threading
import time
from dataclasses import replace

import psutil
import pytest

from sparkserve.core.units import GIB, MIB
from sparkserve.diagnosis import signatures
from sparkserve.diagnosis.causes import Cause
from sparkserve.resolve import plans
from sparkserve.runtime.log_reader import LogReader
from sparkserve.sharing import allotting, needs, swap_costs
from sparkserve.startup import read_ahead, retry
from support import checkpoints
from support.projects import make_options


@pytest.fixture
def model_for(tmp_path):
    def plan(hardware, version, *args, shards=4, name="dense-8b", **more):
        folder = checkpoints.write(tmp_path / f"{name}-{shards}", name, shards=shards)
        engine = "sglang" if version.startswith("0.5") else "vllm"
        options = make_options(hardware=hardware, engine=engine, engine_version=version, args=args, **more)
        return plans.plan_model(str(folder), options)

    return plan


@pytest.fixture
def plan_for(model_for):
    return lambda *args, **more: model_for(*args, **more).plan


@pytest.mark.parametrize(
    ("hardware", "version", "args", "shards", "strategy"),
    [
        ("dgx-spark", "0.25.1", (), 8, "eager"),
        ("dgx-spark", "0.5.23", (), 8, "eager"),
        ("dgx-spark", "0.35.0", (), 8, None),
        ("h100", "0.25.1", (), 8, None),
        ("dgx-spark", "0.25.1", (), 1, None),
        ("dgx-spark", "0.25.1", ("--load-format", "dummy"), 8, None),
        ("dgx-spark", "0.25.1", ("--safetensors-load-strategy", "lazy"), 8, "lazy"),
    ],
)
def test_files_are_read_whole_only_where_mapping_is_slow(plan_for, hardware, version, args, shards, strategy):
    assert plan_for(hardware, version, *args, shards=shards).settings.load_strategy == strategy


def test_the_loader_never_costs_a_plan_its_fit(plan_for):
    plan = plan_for("dgx-spark", "0.25.1", free_memory=32 * GIB)
    assert (plan.verdict, plan.settings.load_strategy) == ("fits", None)


def test_a_loaders_buffers_count_on_unified_memory(plan_for):
    eager = ("--safetensors-load-strategy", "eager")
    assert plan_for("dgx-spark", "0.25.1", *eager, shards=1).memory.buffer_bytes > 2 * 14.9 * GIB
    short = plan_for("dgx-spark", "0.25.1", *eager, shards=1, free_memory=45 * GIB)
    assert (short.verdict, short.findings[0].code) == ("no", "loader-buffers")
    assert plan_for("h100", "0.25.1", *eager, shards=1, free_memory=45 * GIB).verdict == "fits"
    plain, instant = (
        plan_for("dgx-spark", "0.35.0", "--load-format", name) for name in ("safetensors", "instanttensor")
    )
    assert instant.memory.overhead_bytes - plain.memory.overhead_bytes == pytest.approx(4.4 * GIB)


@pytest.mark.parametrize(
    ("hardware", "version", "more", "loader"),
    [
        ("dgx-spark", "0.34.0", {}, "instanttensor"),
        ("dgx-spark", "0.25.1", {}, None),
        ("h100", "0.34.0", {}, None),
        ("dgx-spark", "0.34.0", {"name": "tiny"}, None),
        ("dgx-spark", "0.34.0", {"memory": 30 * GIB}, None),
        ("dgx-spark", "0.34.0", {"free_memory": 40 * GIB}, None),
    ],
)
def test_weights_are_read_directly_where_the_pool_can_spare_the_buffers(plan_for, hardware, version, more, loader):
    plan = plan_for(hardware, version, **more)
    assert (plan.verdict, plan.settings.load_format) == ("fits", loader)


def test_the_direct_loader_is_no_part_of_a_models_need(model_for):
    direct, mapped = (model_for("dgx-spark", "0.34.0", *args) for args in ((), ("--load-format", "safetensors")))
    assert needs.measure_need(direct).fixed == pytest.approx(needs.measure_need(mapped).fixed, abs=MIB)


@pytest.mark.parametrize("code", ["loader-failed", "memory-guard", "gibberish"])
def test_a_failure_with_the_direct_loader_falls_back(model_for, tmp_path, code):
    failed = model_for("dgx-spark", "0.34.0")
    known = next(each for each in signatures.load_signatures() if each.code == code)
    cause, log = (
        Cause("cause", "error", code, "", "", "", retry=known.retry),
        LogReader(tmp_path / "log", failed.plan.facts.engine),
    )
    settings = retry.plan_retry(failed, cause, log).plan.settings
    assert (settings.load_format, settings.eager) == (None, None)


def test_a_swaps_time_follows_the_loader(model_for):
    def estimate(*args):
        (allotment,) = allotting.allot_memory([model_for("dgx-spark", "0.34.0", *args)]).allotments.values()
        return swap_costs.estimate_cost(allotment).return_seconds

    assert estimate() < estimate("--load-format", "safetensors") / 3


@pytest.mark.parametrize(
    ("hardware", "level", "is_capped"), [("dgx-spark", 2, True), ("dgx-spark", 0, False), ("h100", 2, False)]
)
def test_a_pool_that_sleeps_on_unified_memory_is_capped(model_for, hardware, level, is_capped):
    model = model_for(hardware, "0.34.0", memory="max", sleep_level=level)
    (allotment,) = allotting.allot_memory([model]).allotments.values()
    assert (allotment.model.plan.memory.kv_bytes <= 32 * GIB) == is_capped


@pytest.mark.parametrize(("hardware", "name"), [("dgx-spark", "dense-8b"), ("dgx-spark", "hybrid"), ("h100", "hybrid")])
def test_unified_memory_and_vision_towers_are_forked_too(plan_for, hardware, name):
    assert plan_for(hardware, "0.34.0", name=name).env["VLLM_WORKER_MULTIPROC_METHOD"] == "fork"


def test_check_takes_out_a_loader_that_would_fill_the_host(cli, model):
    serve = ("vllm", "serve", model("dense-105b-nvfp4"), "--max-model-len", 4096, "--gpu-memory-utilization", 0.7)
    result = cli("check", "--json", "--hardware", "dgx-spark", "--", *serve, "--safetensors-load-strategy", "eager")
    assert (result.json["verdict"], result.json["corrected_verdict"]) == ("no", "fits")
    assert "eager" not in result.json["argv"]


def test_sglangs_threads_each_hold_a_file(plan_for):
    ours = plan_for("dgx-spark", "0.5.23", shards=16)
    typed = plan_for("dgx-spark", "0.5.23", "--weight-loader-disable-mmap", shards=16)
    assert ours.settings.load_options == {"enable_multithread_load": False}
    assert typed.memory.buffer_bytes - ours.memory.buffer_bytes > 8 * 0.9 * GIB


@pytest.mark.parametrize(("version", "method"), [("0.25.1", "fork"), ("0.32.0", None), ("0.35.0", "fork")])
def test_the_engine_is_forked_where_that_is_safe(plan_for, version, method):
    assert plan_for("h100", version).env.get("VLLM_WORKER_MULTIPROC_METHOD") == method


@pytest.mark.parametrize(
    ("version", "more", "value"),
    [
        ("0.25.1", {}, "1"),
        ("0.35.0", {}, None),
        ("0.25.1", {"name": "hybrid"}, None),
        ("0.25.1", {"workload": "code"}, None),
        ("0.25.1", {"quantize": "fp8"}, None),
        ("0.25.1", {"env": {"VLLM_USE_STANDALONE_COMPILE": "0"}}, None),
        ("0.25.1", {"env": {"VLLM_USE_MEGA_AOT_ARTIFACT": "0"}}, "0"),
    ],
)
def test_the_compiled_model_is_kept_in_one_piece_where_that_was_tried(plan_for, version, more, value):
    assert plan_for("h100", version, **more).env.get("VLLM_USE_MEGA_AOT_ARTIFACT") == value


@pytest.mark.parametrize(
    ("hardware", "version", "more", "is_kept"),
    [
        ("h100", "0.32.0", {}, True),
        ("h100", "0.32.0", {"memory": 40 * GIB}, False),
        ("h100", "0.32.0", {"memory": "max"}, False),
        ("h100", "0.32.0", {"free_memory": 60 * GIB}, False),
        ("dgx-spark", "0.32.0", {}, False),
        ("h100", "0.25.1", {}, False),
        ("h100", "0.35.0", {}, False),
    ],
)
def test_only_a_whole_gpu_reuses_the_last_pool_size(plan_for, hardware, version, more, is_kept):
    assert ("VLLM_ENABLE_STARTUP_PLAN" in plan_for(hardware, version, **more).env) == is_kept


def test_reading_ahead_keeps_to_the_loading_order_and_the_free_memory(plan_for):
    plan = plan_for("h100", "0.25.1")
    whole, part = (read_ahead.list_pieces(plan, count * GIB) for count in (100, 13))
    assert whole == sorted(whole) and len({path for path, _ in whole}) == 4
    assert part == whole[: len(part)] and len(part) * 256 * MIB == pytest.approx(5 * GIB, abs=256 * MIB)
    assert read_ahead.list_pieces(plan, 4 * GIB) == []
    assert read_ahead.list_pieces(plan_for("dgx-spark", "0.25.1"), 100 * GIB) == []
    assert read_ahead.list_pieces(replace(plan, settings=replace(plan.settings, load_format="dummy")), 100 * GIB) == []


def test_the_weights_are_read_until_the_start_ends(plan_for, monkeypatch):
    monkeypatch.setattr(read_ahead.memory_guard, "measure_memory", lambda: (100 * GIB, 0))
    plan, process, deadline = plan_for("h100", "0.25.1"), psutil.Process(), time.monotonic() + 60
    before = process.io_counters().read_chars
    with read_ahead.read_ahead(plan):
        while process.io_counters().read_chars - before < 32 * MIB and time.monotonic() < deadline:
            time.sleep(0.005)
    for thread in threading.enumerate():
        if thread.name.startswith("read-ahead"):
            thread.join()
    assert 32 * MIB <= process.io_counters().read_chars - before < 14 * GIB
