"""The default policy and the rules, through `sparkserve plan`."""

import json
import shlex
from dataclasses import asdict

import pytest

import sparkserve
from sparkserve.core.units import GIB
from sparkserve.engines.transformers import Transformers
from support import checkpoints
from support.engines import environment


@pytest.fixture
def plan(cli, model):
    def run(name, *words, on="h100", engine="vllm", version="0.32.0"):
        folder = model(name) if isinstance(name, str) else name
        return cli("plan", folder, "--json", "--hardware", on, "--engine", engine, "--engine-version", version, *words)

    return run


def test_discrete_gpu_is_taken_whole(plan):
    result = plan("dense-8b")
    assert (result.code, result.json["verdict"]) == (0, "fits")
    wanted = {"--max-model-len": "131072", "--gpu-memory-utilization": "0.92", "--host": "127.0.0.1"}
    assert wanted.items() <= result.flags.items()
    assert not {"--kv-cache-dtype", "--trust-remote-code"} & result.flags.keys()
    assert all(decision["why"] and decision["source"] for decision in result.json["decisions"])
    # 8.03 G parameters less the embedding, at 2 bytes each, over 3,350 GB/s
    assert result.json["decode_ceiling_tok_s"] == pytest.approx(3350 / (2 * 7.505), rel=0.01)


def test_fraction_is_of_what_others_leave(plan):
    assert plan("dense-8b", "--free-memory", "40GiB").flags["--gpu-memory-utilization"] == "0.46"
    sglang = plan("dense-8b", "--free-memory", "70GiB", engine="sglang", version="0.5.23")
    assert sglang.flags["--mem-fraction-static"] == "0.92"


def test_unified_memory_gets_only_the_need(plan):
    result = plan("dense-8b", on="dgx-spark")
    assert 0.3 < float(result.flags["--gpu-memory-utilization"]) < 0.4
    assert (result.json["env"]["CUTE_DSL_ARCH"], result.json["env"]["MAX_JOBS"]) == ("sm_121a", "4")
    assert plan("dense-8b", "--memory", "max", on="dgx-spark").flags["--gpu-memory-utilization"] == "0.83"
    assert plan("dense-8b", "--memory", "61GiB", on="dgx-spark").flags["--gpu-memory-utilization"] == "0.5"
    assert plan("dense-8b", "--memory", "109GiB", on="dgx-spark").json["verdict"] == "no"


def test_context_shrinks_to_the_ladder_unless_it_was_given(plan):
    assert plan("dense-105b-nvfp4", version="0.25.1").flags["--max-model-len"] == "24576"
    refused = plan("dense-105b-nvfp4", "--context", "128K")
    assert (refused.code, refused.flags["--max-model-len"]) == (3, "131072")
    assert refused.json["memory"]["weights_bytes"] > 57 * GIB
    assert "--context 24576" in refused.advice
    assert "--gpus 2" in refused.advice
    assert "--context 49152, which turns FP8 KV on" in refused.advice
    assert plan("dense-105b-nvfp4", "--context", "49152").json["verdict"] == "fits"


def test_the_expected_kernel_follows_the_plans_own_variables(plan):
    made = plan("dense-105b-nvfp4", on="dgx-spark", version="0.20.2").json
    assert made["env"]["VLLM_NVFP4_GEMM_BACKEND"] == "marlin"
    assert "picks Marlin" in next(each["why"] for each in made["decisions"] if each["setting"] == "gemm_backend")


def test_fp8_kv_only_when_needed_and_enough(plan):
    def dtype(*words):
        return plan("dense-105b-nvfp4", "--context", "32K", *words, on="dgx-spark").flags.get("--kv-cache-dtype")

    assert [dtype(), dtype("--users", "4"), dtype("--users", "64")] == [None, "fp8", None]
    assert dtype("--users", "4", "--", "--kv-cache-dtype", "auto") == "auto"
    assert plan("hybrid", engine="sglang", version="1.0.1").flags["--kv-cache-dtype"] == "fp8_e4m3"


def test_says_how_many_users_fit(plan):
    result = plan("dense-8b", "--users", "32")
    assert (result.json["verdict"], result.flags["--max-num-seqs"]) == ("fits", "32")
    assert "Of 32 users, 3.5 fit" in result.advice


def test_users_share_the_pool_before_they_lose_the_draft(plan):
    small = ("--total-memory", "32GiB")
    alone, several = plan("hybrid", *small), plan("hybrid", *small, "--users", "5")
    assert several.flags["--speculative-config"] == alone.flags["--speculative-config"]
    assert (several.flags["--max-model-len"], several.flags["--max-num-seqs"]) == (alone.flags["--max-model-len"], "5")
    assert "--draft off" in several.advice


@pytest.mark.parametrize(
    ("on", "engine", "version"),
    [
        ("h100", "vllm", "0.25.1"),
        ("h100", "vllm", "0.35.0"),
        ("dgx-spark", "vllm", "0.35.0"),
        ("cpu", "vllm", "0.32.0"),
        ("h100", "sglang", "1.0.1"),
        ("dgx-spark", "sglang", "1.0.1"),
    ],
)
@pytest.mark.parametrize("gib", [1, 8, 500])
def test_memory_is_kept_to_or_refused(plan, on, engine, version, gib):
    result = plan("tiny", "--memory", f"{gib}GiB", "--total-memory", "64GiB", on=on, engine=engine, version=version)
    memory = result.json["memory"]
    taken = memory["weights_bytes"] + memory["overhead_bytes"] + memory["kv_bytes"]
    assert result.code == 3 or gib - 1 < taken / GIB < gib + 0.25


@pytest.mark.parametrize(
    ("on", "engine", "version"),
    [("h100", "transformers", "5.27.1"), ("cpu", "transformers", "5.27.1"), ("cpu", "sglang", "1.0.1")],
)
def test_memory_is_refused_where_no_flag_limits_it(plan, on, engine, version):
    result = plan("tiny", "--memory", "8GiB", on=on, engine=engine, version=version)
    assert (result.code, "bad-memory" in result.codes) == (3, True)
    assert "You asked for 8" not in result.out


@pytest.mark.parametrize("flag", [("--gpu-memory-utilization", "0.9"), ("--kv-cache-memory-bytes", "40G")])
def test_a_flag_outranks_memory_and_the_plan_says_so(plan, flag):
    result = plan("dense-8b", "--memory", "30GiB", "--", *flag)
    assert "memory-unused" in result.codes
    assert "You asked for 30" not in result.out


def test_mtp_needs_tensors_and_few_users(plan, tmp_path):
    assert json.loads(plan("hybrid").flags["--speculative-config"]) == {"method": "mtp", "num_speculative_tokens": 2}
    for words in (("--users", "9"), ("--draft", "off")):
        assert "--speculative-config" not in plan("hybrid", *words).flags
    tensors = checkpoints.tensors_of(*checkpoints.MODELS["hybrid"])
    stripped = checkpoints.write(tmp_path / "m", "hybrid", tensors={k: v for k, v in tensors.items() if "mtp" not in k})
    assert "--speculative-config" not in plan(stripped).flags
    assert plan(stripped, "--draft", "mtp").codes[0] == "no-mtp"


def test_named_draft_is_counted_and_never_dropped(plan, model):
    alone, drafted = plan("dense-8b"), plan("dense-8b", "--draft", model("dflash"))
    config = json.loads(drafted.flags["--speculative-config"])
    assert config == {"method": "dflash", "model": str(model("dflash")), "num_speculative_tokens": 7}
    assert drafted.json["memory"]["weights_bytes"] - alone.json["memory"]["weights_bytes"] > 1.7 * GIB
    cramped = plan("dense-8b", "--draft", model("dflash"), "--context", "48K", "--total-memory", "24GiB")
    assert cramped.json["verdict"] != "fits"
    assert "--draft off" in cramped.advice
    assert plan("dense-8b", "--draft", model("dflash"), engine="sglang", version="0.5.9").code == 3


def test_dflash_gets_a_batch_that_holds_its_slots(plan, model):
    result = plan("dense-8b", "--draft", model("dflash"), "--users", "512", on="dgx-spark", version="0.25.1")
    assert int(result.flags["--max-num-batched-tokens"]) > 6 * 512


def test_text_only_saves_the_tower(plan):
    saved = (
        plan("hybrid").json["memory"]["weights_bytes"] - plan("hybrid", "--text-only").json["memory"]["weights_bytes"]
    )
    assert saved == GIB / 2
    sglang = plan("hybrid", "--text-only", engine="sglang", version="1.0.1")
    assert (sglang.code, sglang.codes) == (0, ["text-only"])
    assert "--language-model-only" not in sglang.flags


@pytest.mark.parametrize(
    ("name", "words", "place"),
    [
        ("hybrid", (), {}),  # it has a vision tower
        ("dense-8b", ("--gpus", 2), {}),
        ("dense-8b", ("--trust-remote-code",), {}),
        ("dense-8b", ("--", "--mm-tensor-ipc", "torch_shm"), {}),
        ("dense-8b", (), {"version": "0.32.0"}),
    ],
)
def test_the_engine_is_not_forked_where_that_may_hang(plan, name, words, place):
    variable = "VLLM_WORKER_MULTIPROC_METHOD"
    assert plan("dense-8b", version="0.25.1").json["env"][variable] == "fork"
    assert variable not in plan(name, *words, **{"version": "0.25.1"} | place).json["env"]


def test_kernels_follow_the_release(plan):
    old = plan("dense-105b-nvfp4", on="dgx-spark", version="0.20.2rc1.dev53+g01b9b5af6")
    assert (old.json["env"]["VLLM_NVFP4_GEMM_BACKEND"], old.flags["--attention-backend"]) == ("marlin", "flashinfer")
    assert "VLLM_NVFP4_GEMM_BACKEND" not in plan("dense-105b-nvfp4", on="dgx-spark").json["env"]
    assert plan("dense-105b-nvfp4", on="dgx-spark", version="0.19.0").codes[0] == "engine-too-old"
    hybrid = plan("hybrid", "--draft", "off", on="rtx-pro-6000", engine="sglang", version="0.5.9")
    assert (hybrid.flags["--attention-backend"], hybrid.flags["--fp4-gemm-backend"]) == ("triton", "flashinfer_cudnn")
    assert int(hybrid.flags["--max-mamba-cache-size"]) == 3 * int(hybrid.flags["--max-running-requests"])


def test_users_flags_win_and_count(plan):
    result = plan("dense-8b", "--context", "8K", "--", "--max_model_len=4K", "--kv-cache-dtype", "fp8", "--novel", "1")
    assert result.json["argv"][-5:] == ["--max_model_len=4K", "--kv-cache-dtype", "fp8", "--novel", "1"]
    assert "--max-model-len" not in result.flags
    assert result.json["memory"]["request_bytes"] == 4096 * 32 * 8 * 256
    assert (result.code, result.codes[0]) == (0, "unknown-flag")


def test_shell_variables_are_the_users_too(plan, monkeypatch):
    monkeypatch.setenv("MAX_JOBS", "9")
    monkeypatch.setenv("VLLM_API_KEY", "s3cret")
    result = plan("dense-8b", on="dgx-spark")
    assert result.json["env"]["MAX_JOBS"] == "9"
    assert "s3cret" not in result.out


def test_several_gpus(plan):
    assert plan("dense-105b-nvfp4", "--gpus", "4", on="rtx-5090").flags["--tensor-parallel-size"] == "4"
    uneven = plan("dense-105b-nvfp4", "--gpus", "3", on="rtx-5090").flags
    assert (uneven.get("--tensor-parallel-size"), uneven["--pipeline-parallel-size"]) == (None, "3")
    assert plan("dense-8b", "--gpus", "2", on="dgx-spark").code == 2
    assert plan("tiny", "--nodes", "3", on="cpu").codes[0] == "bad-parallel"


def test_detected_machine_uses_the_fewest_and_freest(plan, cli, tmp_path):
    machine = cli("hardware", "--hardware", "rtx-5090", "--json").json
    gpus = [machine["gpus"][0] | {"index": index} for index in range(4)]
    gpus[0]["free_bytes"] -= 4 * GIB
    (tmp_path / "four.json").write_text(json.dumps(machine | {"gpus": gpus, "detected": True}))
    small = plan("dense-8b", on="four.json")
    assert (small.json["env"]["CUDA_VISIBLE_DEVICES"], small.flags.get("--tensor-parallel-size")) == ("1", None)
    assert plan("dense-105b-nvfp4", on="four.json").flags["--tensor-parallel-size"] == "4"


def test_remote_code(plan, tmp_path):
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    assert plan(checkpoints.write(tmp_path / "native", auto_map=auto_map)).code == 0
    own = checkpoints.write(tmp_path / "own", auto_map=auto_map, architectures=["OwnForCausalLM"], model_type="own")
    assert (plan(own).code, plan(own).codes[0]) == (3, "remote-code")
    assert "--trust-remote-code" in plan(own).advice
    assert "--trust-remote-code" in plan(own, "--trust-remote-code").flags


def test_unknown_is_a_warning_and_too_old_a_refusal(plan, tmp_path):
    novel = checkpoints.write(tmp_path / "novel", architectures=["NovelForCausalLM"], layer_types=["warp", "warp"])
    assert (plan(novel).code, sorted(plan(novel).codes)) == (0, ["unknown-architecture", "unknown-cache"])
    laguna = checkpoints.write(tmp_path / "laguna", architectures=["LagunaForCausalLM"])
    assert plan(laguna, version="0.20.2").code == 3
    assert "0.25.1" in plan(laguna, version="0.20.2").advice
    for nearest_only in ("0.22.0", "0.1.dev1+g9759e3b06"):
        result = plan(laguna, version=nearest_only)
        assert (result.code, "unknown-release" in result.codes) == (0, True)


def test_context_beyond_the_model(plan, tmp_path):
    assert plan("tiny", "--context", "4096").codes == ["context-too-long"]
    yarn = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 2048}
    assert plan(checkpoints.write(tmp_path / "m", rope_scaling=yarn), "--context", "8K").code == 0


def test_chooses_between_installed_engines(cli, model, tmp_path, monkeypatch):
    folders = [environment(tmp_path / "a", "vllm", "0.20.2"), environment(tmp_path / "b", "sglang", "0.5.23")]
    monkeypatch.setenv("PATH", ":".join(f"{folder}/bin" for folder in folders))
    laguna = checkpoints.write(tmp_path / "laguna", architectures=["LagunaForCausalLM"])
    for folder, engine in ((model(), "vllm"), (laguna, "sglang")):
        result = cli("plan", folder, "--hardware", "h100", "--json").json
        assert result["engine"] == engine
        assert "installed too" in result["decisions"][0]["why"]


def test_without_a_gpu_the_demo_engine_is_named_as_one(cli, model):
    result = cli("plan", model(), "--json")
    assert (result.json["argv"][:3], result.codes) == (["transformers", "serve", str(model())], ["demo-engine"])
    assert "--served-model-name" not in result.flags


def test_older_demo_engine_gets_no_flag_that_it_lacks(cli, model, tmp_path):
    engine = environment(tmp_path / "old", "transformers", "5.19.0", [f"{name}-1" for name in Transformers.companions])
    result = cli("plan", model(), "--json", "--engine-path", engine)
    assert (result.code, "--max-model-len" in result.flags) == (0, False)


def test_text_is_one_screen_with_a_command_to_paste(cli, tmp_path):
    words = ("plan", checkpoints.write(tmp_path / "it's $(a) [b]", "hybrid"), "--hardware", "dgx-spark")
    text, document = cli(*words).out, cli(*words, "--json").json
    assert len(text.splitlines()) <= 40
    assert all(part in text for part in ("fits: it's $(a) [b]", "█ weights", "tok/s"))
    assert shlex.split(text.split("\n\n")[2].replace("\\\n", ""))[len(document["env"]) :] == document["argv"]


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (("--context", "lots"), "--context"),
        (("--users", "0"), "--users"),
        (("--memory", "60"), "60GiB"),
        (("--hardware", "dgx-sprak"), "dgx-spark"),
        (("--engine", "vlm"), "vllm"),
        (("--engine-version", "latest"), "0.25.1"),
        (("--engine-path", "nowhere"), "nowhere"),
        (("--free-memory", "1TiB"), "--free-memory"),
        (("--max-model-len", "1"), "after --"),
        (("--", "stray"), "stray"),
        (("--", "--port", "http"), "port"),
    ],
)
def test_bad_options(cli, model, words, named):
    result = cli("plan", model(), "--json", "--hardware", "h100", *words)
    assert (result.code, result.json["schema"]) == (2, 1)
    assert named in result.advice


def test_a_snapshot_given_as_a_folder_goes_by_its_repo(cli, tmp_path):
    folder = checkpoints.write(tmp_path / "models--org--small" / "snapshots" / ("a" * 40))
    assert cli("plan", folder, "--hardware", "h100", "--json").flags["--served-model-name"] == "org/small"
    assert cli("add", folder, "--json").json["name"] == "small"


def test_python_api(cli, model):
    options = {"hardware": "h100", "context": "1K", "args": ["--seed", 7]}
    made = sparkserve.plan(model(), **options)
    assert isinstance(made, sparkserve.Plan)
    assert (made.verdict, made.context, made.memory.max_concurrency > 1) == ("fits", 1024, True)
    printed = cli("plan", model(), "--json", "--hardware", "h100", "--context", "1K", "--", "--seed", "7").json
    printed["memory"] |= {"host_bytes": 0, "offloaded_bytes": 0}  # like `nodes`, printed only where there are any
    assert json.loads(json.dumps(asdict(made))) | {"schema": 1} == printed | {"nodes": []}
    checked = sparkserve.check(made.argv, hardware="h100")
    assert (checked.verdict, checked.corrected_verdict, checked.argv) == ("fits", "fits", made.argv)
    assert [node.rank for node in sparkserve.plan(model(), hardware="dgx-spark", nodes=2).nodes] == [0, 1]
    for unknown in ("contxt", "idle"):
        with pytest.raises(sparkserve.SparkserveError, match=f"{unknown} is not an option"):
            sparkserve.plan(model(), **{unknown: 1})
