"""Plans for GGUF models, on sparse files of full size."""

import functools
from dataclasses import replace

import pytest

from sparkserve.core.settings import Settings
from sparkserve.core.table import Flag
from sparkserve.core.units import GIB
from sparkserve.engines import registry
from sparkserve.engines.installed import releases
from sparkserve.hardware import detect
from support import fit_params, gguf_files

LLAMA = registry.find_engine("llama.cpp")


@pytest.fixture(scope="module")
def shape(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    return functools.cache(lambda name: gguf_files.write_model(folder / name / f"{name}.gguf", name))


@pytest.fixture(autouse=True)
def shared_cache(isolated, tmp_path_factory, monkeypatch):
    """Parses the profiles and each header once for all these tests."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "gguf-cache"))


@pytest.fixture
def plan(cli, shape):
    def run(line, hardware="h100", release="b9222"):
        name, *words = line.split()
        return cli("plan", shape(name), "--json", "--hardware", hardware, "--engine-version", release, *words)

    return run


@fit_params.each_case
def test_the_estimate_agrees_with_what_llama_fit_params_printed(shape, case):
    fit_params.require_agreement(shape(case["shape"]), case["flags"], case["mib"])


def test_the_format_picks_the_engine_and_the_wrong_one_is_refused(cli, shape, model):
    assert cli("plan", shape("tiny"), "--json", "--hardware", "h100").json["argv"][0] == "llama-server"
    for path, engine, other in ((shape("tiny"), "vllm", "llama.cpp"), (model(), "llama.cpp", "vLLM")):
        refused = cli("plan", path, "--hardware", "h100", "--engine", engine)
        assert refused.code == 2
        assert f"to use {other}" in refused.err


def test_the_defaults_are_closed_and_the_key_is_not_in_the_command(plan):
    result = plan("tiny -- --api-key sesame")
    assert {"--host": "127.0.0.1", "--fit": "off", "--no-slots": "", "--no-ui": ""}.items() <= result.flags.items()
    assert "--api-key" not in result.flags
    assert "LLAMA_API_KEY" in result.json["env"]
    assert "sesame" not in result.out
    assert {"--no-ui", "--no-webui", "--no-slots"}.isdisjoint(plan("tiny -- --webui --slots").flags)


def test_each_build_gets_its_own_spellings(plan, shape):
    flags = plan(f"tiny --draft {shape('tiny')}", "dgx-spark", "b7700").flags
    assert {"--no-webui", "--direct-io", "--model-draft"} <= flags.keys()
    assert "--spec-type" not in flags
    table = releases.load_table(LLAMA, "b9222")
    later = {name: flag for name, flag in table.flags.items() if "mmap" not in name and "direct-io" not in name}
    table = replace(table, flags=later | {"--load-mode": Flag("one", ("-lm",))})
    assert [each.words for each in LLAMA.spell(Settings(load_strategy="dio"), table)] == [("--load-mode", "dio")]
    assert LLAMA.read(["-lm", "mmap"], {}, table).settings.load_strategy == "mmap"


def test_a_request_is_held_to_the_context_where_the_build_can():
    table, settings = releases.load_table(LLAMA, "b9222"), Settings(context=1000, kv_cache_tokens=8192, shared_kv=True)
    later = replace(table, flags={**table.flags, "--kv-unified-per-slot": Flag("one")})
    added = [each.words for each in LLAMA.spell(settings, later) if each not in LLAMA.spell(settings, table)]
    assert added == [("--kv-unified-per-slot", "1000")]


def test_experts_leave_the_gpu_before_layers_and_no_more_than_must(plan):
    result = plan("gpt-oss-120b", "rtx-4090")
    assert (result.flags["--n-gpu-layers"], result.flags["--n-cpu-moe"]) == ("37", "25")
    assert plan("gpt-oss-120b -- -ngl 37 -c 32768 --n-cpu-moe 23", "rtx-4090").json["verdict"] == "no"


def test_a_dense_model_gives_up_context_and_then_16_bits_before_layers(plan):
    free, asked = plan("gemma-3-27b", "rtx-4090").flags, plan("gemma-3-27b --context 80K", "rtx-4090").flags
    assert free["--n-gpu-layers"] == asked["--n-gpu-layers"] == "63"
    assert "--cache-type-k" not in free
    assert asked["--cache-type-k"] == asked["--cache-type-v"] == "q8_0"
    assert int(plan("gemma-3-27b --total-memory 12GiB", "rtx-4090").flags["--n-gpu-layers"]) < 63


def test_the_hosts_caches_count_on_unified_memory(plan):
    def measure(flags):
        return plan(f"gemma-3-27b -- -c 8192 -np 2 {flags}", "dgx-spark").json["memory"]["overhead_bytes"]

    bare = measure("--cache-ram 0 --ctx-checkpoints 0")
    assert measure("--cache-ram 4096 --ctx-checkpoints 0") - bare > 4 * GIB
    # 52 sliding layers keep 1,024 tokens and a batch of 512, at 8 KiB each.
    assert measure("--cache-ram 0 --ctx-checkpoints 3") - bare == 2 * 3 * 52 * 1536 * 8192


@pytest.mark.parametrize("hardware", ["dgx-spark", "rtx-pro-6000"])
def test_the_plan_keeps_to_the_memory_that_was_asked_for(plan, hardware):
    memory = plan("qwen3-8b --memory 10GiB", hardware).json["memory"]
    taken = sum(memory[f"{part}_bytes"] for part in ("weights", "overhead", "state", "kv"))
    assert 9 * GIB < taken <= 10 * GIB


@pytest.mark.parametrize(
    ("words", "context"),
    [
        ("-- -c 32768", 32768),
        ("-- -c 32768 -np 4", 8192),
        ("-- -c 32768 -np 4 -kvu", 32768),
        ("-- -c 131072", 40960),
        ("-- -c 131072 --override-kv qwen3.context_length=int:131072", 131072),
        ("-- --override-kv qwen3.context_length=int:8192", 8192),
        ("--env LLAMA_ARG_CTX_SIZE=4096", 4096),
    ],
)
def test_typed_sizes_give_the_context_that_a_slot_really_gets(plan, words, context):
    result = plan(f"tiny {words}")
    assert result.code == 0
    assert result.json["context"] == context


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("--users 257", "at most 256 slots"),
        ("--nodes 2", "cannot span machines"),
        ("--context 128K", "--override-kv qwen3.context_length=int:131072"),
        ("--lora a=a.gguf", "-- --lora a.gguf"),
        ("--draft mtp", "no MTP tensors"),
        ("--task embed", "--pooling mean"),
        ("--task rerank", "no head that gives scores"),
        ("-- -c 32k", "digits alone"),
        ("-- --ctx-size=8192", "Write --ctx-size 8192"),
        ("-- -fa off -ctv q8_0", "needs flash attention"),
    ],
)
def test_what_llama_cpp_cannot_do_is_refused(plan, words, advice):
    result = plan(f"tiny {words}", "dgx-spark")
    assert result.code in (2, 3)
    assert advice in result.advice


def test_a_projector_beside_the_model_is_loaded_unless_it_is_text_only(cli, tmp_path):
    path, projector = gguf_files.write_model(tmp_path / "a.gguf"), gguf_files.write_projector(tmp_path / "mmproj.gguf")
    words = "plan", path, "--json", "--hardware", "h100"
    assert cli(*words).flags["--mmproj"] == str(projector)
    assert "--mmproj" not in cli(*words, "--text-only").flags


def test_a_shells_variable_that_stands_for_a_flag_is_left_out_with_a_note(plan, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "512")
    result = plan("tiny")
    assert result.json["context"] == 40960
    assert "variable-left-out" in result.codes


@pytest.mark.parametrize(("quota", "cores"), [("max 100000", None), ("250000 100000", 2), ("50000 100000", 1)])
def test_a_containers_quota_limits_the_threads(tmp_path, monkeypatch, quota, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16))
    monkeypatch.setattr("os.cpu_count", lambda: 16)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 8)
    (tmp_path / "cpu.max").write_text(quota)
    assert detect.find_cpu_limit(tmp_path / "cpu.max") == cores
