"""Plans agree with what the engines' source allows: kernels by family, drafts' contexts and borrowed code."""

import pytest

from sparkserve.resolve import plans
from sparkserve.runtime.log_reader import LogReader
from sparkserve.startup import plan_vs_log
from support import checkpoints
from support.projects import make_options

FAMILIES = {
    "gpt_oss": "GptOssForCausalLM",
    "gemma3": "Gemma3ForConditionalGeneration",
    "gemma4": "Gemma4ForConditionalGeneration",
}
LONGER = "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"
H100 = ("--hardware", "h100")


def write_family(folder, family):
    tensors = checkpoints.tensors_of(checkpoints.MODELS["tiny"][0])
    tensors |= checkpoints.linear("model.vision_tower.mlp", 8, 8) if family != "gpt_oss" else {}
    return checkpoints.write(folder / family, tensors=tensors, model_type=family, architectures=[FAMILIES[family]])


def read_log(folder, plan, *lines):
    (folder / "engine.log").write_text("".join(f"{line}\n" for line in lines))
    log = LogReader(folder / "engine.log", plan.facts.engine)
    log.catch_up()
    return log


def plan_for(folder, hardware="dgx-spark", **options):
    return plans.plan_model(str(folder), make_options(hardware=hardware, **options)).plan


@pytest.mark.parametrize(
    ("family", "engine", "version", "line"),
    [
        *((family, "vllm", "0.25.1", "Using TRITON_ATTN attention backend out of") for family in FAMILIES),
        ("gpt_oss", "vllm", "0.32.0", "Using FLASHINFER attention backend out of"),
        ("gpt_oss", "sglang", "1.0.1", "server_args={'attention_backend': 'triton'}"),
        ("gemma4", "sglang", "0.5.23", "server_args={'attention_backend': 'triton'}"),
    ],
)
def test_the_kernel_that_a_family_needs_is_no_fallback(tmp_path, family, engine, version, line):
    plan = plan_for(write_family(tmp_path, family), engine=engine, engine_version=version)
    log = read_log(tmp_path, plan, line)
    assert log.kernels["attention_backend"]
    assert list(plan_vs_log.compare_with_log(plan, log, None)) == []


@pytest.mark.parametrize(
    ("family", "engine", "kernel", "refused_on"),
    [
        *((family, "vllm", "flash_attn", ["rtx-pro-6000"]) for family in FAMILIES),
        ("gpt_oss", "sglang", "flashinfer", ["h100", "rtx-pro-6000"]),
        ("gemma4", "sglang", "flashinfer", ["h100", "rtx-pro-6000"]),
        ("gemma3", "sglang", "flashinfer", []),
    ],
)
def test_a_kernel_that_cannot_run_a_family_is_refused(tmp_path, family, engine, kernel, refused_on):
    folder = write_family(tmp_path, family)
    planned = {
        hardware: plan_for(folder, hardware, engine=engine, args=("--attention-backend", kernel))
        for hardware in ("h100", "rtx-pro-6000")
    }
    assert [name for name, plan in planned.items() if "unfit-kernel" in {f.code for f in plan.findings}] == refused_on


@pytest.mark.parametrize("form", ["{}='{}'", "'{}': '{}'"])
def test_sglangs_kernels_are_read_from_either_form_of_its_settings(model, tmp_path, form):
    settings = {
        "decode_attention_backend": "fa4",
        "attention_backend": "triton",
        "speculative_moe_runner_backend": "triton",
        "moe_runner_backend": "marlin",
        "fp4_gemm_runner_backend": "auto",
    }
    line = f"server_args=({', '.join(form.format(*each) for each in settings.items())})"
    log = read_log(tmp_path, plan_for(model(), engine="sglang"), line)
    assert log.kernels == {"attention_backend": ["triton"], "moe_backend": ["marlin"]}


def test_vllms_table_of_backends_is_read(model, tmp_path):
    rows = [
        "layer     | count | backend                        | modules",
        "attention |    27 | FLASH_ATTN                     | visual.blocks.[0-26].attn",
        "attention |    10 | FLASHINFER [kv_cache=fp8]      | model.layers.[0-9].self_attn.attn",
        "linear    |     2 | unquantized [w=bfloat16]       | model.embed_tokens, lm_head",
        "linear    |    40 | MarlinNvFp4LinearKernel        | model.layers.[0-9].self_attn.{o_proj,qkv_proj}",
        "moe       |    10 | MarlinExperts [w=nvfp4, a=bf16] | model.layers.[0-9].mlp.experts",
    ]
    lines = (f"(EngineCore pid=7) INFO 12-25 17:56:57 [utils.py:415]   {row}" for row in rows)
    assert read_log(tmp_path, plan_for(model(), engine="vllm"), *lines).kernels == {
        "attention_backend": ["FLASHINFER"],
        "gemm_backend": ["MarlinNvFp4LinearKernel"],
        "moe_backend": ["MarlinExperts"],
    }


@pytest.mark.parametrize(("method", "codes"), [("ngram_gpu", []), ("suffix", []), ("mtp", ["dead-draft"])])
def test_a_look_up_draft_is_not_dead_for_finding_nothing_to_look_up(model, tmp_path, method, codes):
    config = f'{{"method": "{method}", "num_speculative_tokens": 3}}'
    plan = plan_for(model("hybrid"), engine="vllm", args=("--speculative-config", config))
    assert [each.code for each in plan_vs_log.compare_with_log(plan, read_log(tmp_path, plan), 1.0)] == codes


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize(
    ("name", "changes", "context"),
    [
        ("tiny", {}, 32768),
        ("dflash", {}, 131072),
        ("dflash", {"rope_scaling": {"rope_type": "yarn", "factor": 1}}, 32768),
    ],
)
def test_a_short_draft_caps_the_context_unless_it_can_be_stretched(
    cli, model, tmp_path, engine, name, changes, context
):
    draft = checkpoints.write(tmp_path / "draft", name, max_position_embeddings=32768, **changes)
    result = cli("plan", model("dense-8b"), *H100, "--engine", engine, "--draft", draft, "--json").json
    assert (result["verdict"], result["context"]) == ("fits", context)
    assert (LONGER in result["env"]) == (engine == "sglang" and name == "dflash")


@pytest.mark.parametrize(("code", "offline"), [("modeling.Model", True), ("acme/base--modeling.Model", False)])
def test_code_from_another_repo_keeps_the_hub_in_reach(cli, tmp_path, monkeypatch, code, offline):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    checkpoints.write(tmp_path / "hub/models--acme--tiny/snapshots" / ("a" * 40), auto_map={"AutoModel": code})
    result = cli("plan", f"acme/tiny@{'a' * 40}", *H100, "--trust-remote-code", "--json")
    assert ("HF_HUB_OFFLINE" in result.json["env"], "borrowed-code" in result.codes) == (offline, not offline)


def test_compose_restarts_an_engine_that_exits_with_success(cli, model):
    assert "\n    restart: unless-stopped\n" in cli("emit", "compose", model(), *H100).out


@pytest.mark.parametrize("name", ["hybrid", "hybrid-w4a16"])
def test_nvfp4_is_refused_on_a_cpu(cli, model, child_engine, name):
    result = cli("plan", model(name), "--engine-path", child_engine, "--json")
    assert (result.code, result.codes[0]) == (3, "no-gpu")


def test_block_scaled_fp8_on_a_cpu_is_said_to_need_amx(cli, child_engine, tmp_path):
    tensors = checkpoints.tensors_of(checkpoints.MODELS["tiny"][0])
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors |= {name: ("F8_E4M3", tensors[name][1]), f"{name}_scale_inv": ("F32", [2, 2])}
    folder = checkpoints.write(tmp_path / "m", tensors=tensors, quantization_config={"quant_method": "fp8"})
    result = cli("plan", folder, "--engine-path", child_engine, "--json")
    assert (result.code, "needs-amx" in result.codes) == (0, True)
