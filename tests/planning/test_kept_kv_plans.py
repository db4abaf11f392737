"""Which plans keep KV, and what it takes of the machine."""

import pytest

from sparkserve.core.plan import Request
from sparkserve.core.units import GIB
from sparkserve.planning import kept_kv
from sparkserve.resolve import plans
from sparkserve.sharing import allotting
from support.projects import make_options


@pytest.fixture
def alone(model):
    def plan(name="a", kind="dense-8b", hardware="h200", engine_version="0.34.0", **options):
        options = make_options(name=name, hardware=hardware, engine_version=engine_version, **options)
        return plans.plan_model(str(model(kind)), options)

    return plan


def find(plan, code):
    return next(finding for finding in plan.findings if finding.code == code)


def test_nothing_is_kept_on_disk_unasked(alone):
    allotment = allotting.allot_memory([alone(workload="code")]).allotments["a"]
    assert allotment.model.plan.settings.kv_disk_bytes is None


@pytest.mark.parametrize(
    ("options", "keeps"),
    [
        ({"workload": "chat"}, True),
        ({"workload": "code"}, True),
        ({"workload": "batch"}, False),
        ({}, False),
        ({"workload": "chat", "keep_kv": "off"}, False),
        ({"workload": "chat", "sleep_level": 0}, False),
        ({"workload": "chat", "resident": True}, False),
        ({"workload": "chat", "engine_version": "0.32.0"}, False),
        ({"workload": "chat", "hardware": "dgx-spark", "sleep_level": 2}, False),
    ],
)
def test_a_sleeper_that_holds_conversations_keeps_them_in_ram(alone, options, keeps):
    plan = allotting.allot_memory([alone(**options)]).allotments["a"].model.plan
    assert bool(plan.settings.kv_ram_bytes) is keeps


def test_the_sleepers_weights_and_kv_fit_the_hosts_ram_together(alone):
    models = [alone(name, workload="chat", draft="off") for name in "abcdefghijkl"]
    allotments = allotting.allot_memory(models).allotments.values()
    weights = sum(each.model.plan.memory.weights_bytes * 1.5 for each in allotments if each.level == 1)
    kept = [each.model.plan.settings.kv_ram_bytes or 0 for each in allotments]
    assert weights + sum(kept) < 0.9 * models[0].plan.facts.machine.host_free_bytes


def test_unified_memory_counts_the_ram_through_which_the_disk_is_read(alone):
    plain, keeping = (alone(hardware="dgx-spark", context="32K", keep_kv=size).plan for size in ("off", "50GiB"))
    assert keeping.memory.used_bytes - plain.memory.used_bytes == keeping.settings.kv_ram_bytes > GIB


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"args": ["--load-format", "dummy"]}, "dummy loader"),
        ({"args": ["--no-enable-prefix-caching"]}, "Prefix caching"),
        ({"args": ["--pipeline-parallel-size", "2"]}, "by layers"),
        ({"args": ["--kv-offloading-size", "8"]}, "of your own"),
        ({"env": {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}}, "adapter change"),
        ({"env": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}}, "expandable"),
        ({"engine_version": "0.25.1"}, "too old"),
        ({"engine": "sglang", "engine_version": "0.5.23"}, "SGLang"),
        ({"task": "embed"}, "no conversations"),
    ],
)
def test_in_doubt_nothing_is_kept_and_the_plan_says_why(alone, options, reason):
    plan = alone(keep_kv="50GiB", **options).plan
    assert plan.settings.kv_ram_bytes is plan.settings.kv_disk_bytes is None
    assert reason in find(plan, "kv-not-kept").message


def test_keeping_kv_across_hosts_is_refused(alone):
    assert find(alone(hardware="dgx-spark", nodes=2, keep_kv="50GiB").plan, "kv-not-kept").level == "error"


@pytest.mark.parametrize(
    ("tflops", "code"), [(989, "kv-disk-slower"), (125, "kv-disk-gains"), (None, "kv-disk-unknown")]
)
def test_the_plan_says_whether_the_disk_beats_prefill(alone, tflops, code):
    request = Request(keep_kv=50 * GIB, disk_bytes_s=1.5e9, gpu_tflops=tflops)
    assert [each.code for each in kept_kv.list_findings(request, alone(keep_kv="50GiB", context="32K").plan)] == [code]


def test_a_size_that_holds_no_whole_conversation_is_pointed_out(alone):
    assert "Raise keep_kv" in find(alone(keep_kv="1GiB", context="32K").plan, "kv-kept-in-part").fix
