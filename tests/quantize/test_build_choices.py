"""What a dry run chooses and expects, from the headers alone."""

import os
import re
from dataclasses import replace

import msgspec
import pytest

from sparkserve.checkpoint import cache
from sparkserve.core.options import Options
from sparkserve.core.project import Project
from sparkserve.core.units import GIB
from sparkserve.hardware import named
from sparkserve.quantize.calibration import read_calibration
from sparkserve.quantize.preview import BuildRequest, preview_build
from support import checkpoints, repos
from support.checkpoints import linear

SPARK = ("--hardware", "dgx-spark")
TINY = checkpoints.MODELS["tiny"][0]


def list_qwen_layer(prefix, *, is_recurrent, experts):
    """A layer of Qwen3.5-35B-A3B."""
    if is_recurrent:
        block, rows = "linear_attn", {"in_proj_qkv": 8192, "in_proj_z": 4096, "in_proj_b": 32, "in_proj_a": 32}
    else:
        block, rows = "self_attn", {"q_proj": 8192, "k_proj": 512, "v_proj": 512}
    shapes = {f"{block}.{name}.weight": [count, 2048] for name, count in rows.items()}
    shapes[f"{block}.{'out' if is_recurrent else 'o'}_proj.weight"] = [2048, 4096]
    shapes |= {"linear_attn.A_log": [32], "linear_attn.conv1d.weight": [8192, 1, 4]} if is_recurrent else {}
    shapes |= {"mlp.experts.gate_up_proj": [experts, 1024, 2048], "mlp.experts.down_proj": [experts, 2048, 512]}
    shapes |= {f"mlp.shared_expert.{name}_proj.weight": [512, 2048] for name in ("gate", "up")}
    shapes |= {"mlp.shared_expert.down_proj.weight": [2048, 512], "mlp.shared_expert_gate.weight": [1, 2048]}
    shapes |= {"mlp.gate.weight": [experts, 2048], "input_layernorm.weight": [2048]}
    return {f"{prefix}.{name}": ("BF16", shape) for name, shape in shapes.items()}


def write_qwen(folder, layers=40, experts=256):
    tensors = linear("model.language_model.embed_tokens", 248320, 2048) | linear("lm_head", 248320, 2048)
    for number in range(layers):
        prefix = f"model.language_model.layers.{number}"
        tensors |= list_qwen_layer(prefix, is_recurrent=number % 4 < 3, experts=experts)
    tensors |= list_qwen_layer("mtp.layers.0", is_recurrent=False, experts=experts) | linear("mtp.fc", 2048, 4096)
    for number in range(27):
        for name, rows in {"attn.qkv": 3456, "attn.proj": 1152, "mlp.linear_fc1": 4304, "mlp.linear_fc2": 4304}.items():
            tensors |= linear(f"model.visual.blocks.{number}.{name}", rows, 1152)
    sizes = {
        "num_hidden_layers": layers,
        "num_experts": experts,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 512,
    }
    return checkpoints.write(folder, "hybrid", tensors=tensors, quantization_config=None, **sizes)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_qwen(tmp_path_factory.mktemp("builds") / "hybrid", layers=4, experts=4)


@pytest.fixture
def preview(tmp_path):
    def run(folder, format="nvfp4a16", **asked):
        options = Options(project=Project(tmp_path, tmp_path / "sparkserve.toml"), hardware="dgx-spark")
        return preview_build(str(folder), BuildRequest(format, **asked), options)

    return run


def name_converted(made):
    return {re.sub(r".*layers\.\d+\.|(?<=experts)\.\d+", "", matrix.module) for matrix in made.recipe.matrices}


def test_qwens_35b_comes_out_as_the_published_build(preview, tmp_path):
    """peterhdd/Qwen3.6-35B-A3B-NVFP4A16 has 24 GiB, and only these layers in 4 bits."""
    made = preview(write_qwen(tmp_path / "qwen"), None)
    assert made.recipe.format.name == "nvfp4a16"
    assert abs(made.bytes - 24 * GIB) < GIB
    mlps = {f"mlp.{part}.{name}_proj" for part in ("experts", "shared_expert") for name in ("gate", "up", "down")}
    assert name_converted(made) == mlps | {f"self_attn.{name}_proj" for name in "qkvo"}
    assert all(matrix.module.startswith("model.language_model.") for matrix in made.recipe.matrices)
    assert made.after.settings.speculation == "mtp"
    assert max(part.source_bytes for part in made.job.parts) <= 2 * GIB


def test_a_dry_run_gives_each_reason_and_writes_nothing(cli, hybrid, tmp_path):
    out = cli("quantize", hybrid, "--dry-run", *SPARK).out
    for part in ("linear attention", "MTP layers", "embeddings", "output head", "vision and audio", "routers"):
        assert re.search(rf"(?m)^{part} .* unchanged +\w", out)
    assert re.search(r"(?m)^build +fits .* nvfp4-w4a16 +262,144 .*~\d+", out)
    assert os.listdir(tmp_path) in ([], ["home"])


def test_a_dry_run_downloads_no_weights(cli, hub):
    commit = repos.publish(hub)
    assert cli("quantize", repos.REPO, "--dry-run", *SPARK, "--json").json["commit"] == commit
    assert repos.weight_bytes(hub) == 0
    assert not cache.locate_root().exists()


@pytest.mark.parametrize(
    ("hardware", "format"), [("b200", "nvfp4"), ("h100", "fp8"), ("rtx-pro-6000", "nvfp4a16"), ("cpu", "fp8")]
)
def test_the_default_format_suits_the_gpu(cli, model, hardware, format):
    assert cli("quantize", model(), "--dry-run", "--hardware", hardware, "--json").json["format"] == format


def test_a_format_that_needs_a_gpu_is_made_without_one_but_with_a_warning(cli, model):
    result = cli("quantize", model(), "--format", "nvfp4a16", "--dry-run", "--json")
    assert (result.code, result.codes) == (0, ["no-gpu"])


def test_a_model_too_large_in_8_bits_gets_4(cli, model):
    words = ("--dry-run", "--hardware", "h100", "--total-memory", "11G", "--json")
    report = cli("quantize", model("dense-8b"), *words).json
    assert (report["format"], report["source"]["verdict"]) == ("nvfp4a16", "no")
    assert report["why"].startswith("As fp8 it would not fit here.")


def test_layers_that_an_engine_fuses_are_converted_as_one(preview, hybrid):
    groups = preview(hybrid, linear_attention=True).recipe.groups
    leaves = {"+".join(each.module.rpartition(".")[2] for each in group) for group in groups if len(group) > 1}
    assert leaves == {"q_proj+k_proj+v_proj", "gate_proj+up_proj", "in_proj_qkv+in_proj_z", "in_proj_b+in_proj_a"}


def test_keeping_one_layer_keeps_all_that_is_fused_with_it(preview, hybrid):
    converted = name_converted(preview(hybrid, keep=("k_proj", "experts.0.down_proj")))
    assert converted == {"self_attn.o_proj", *(f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down"))}


def test_a_shape_that_the_format_cannot_take_stays(preview, hybrid):
    made = preview(hybrid, "fp8-block", linear_attention=True)
    assert {"linear_attn.in_proj_z", "linear_attn.in_proj_b"} & name_converted(made) == {"linear_attn.in_proj_z"}
    assert any("multiples of 128" in keep.why for keep in made.sum_kept())


def test_experts_that_are_stored_transposed_are_found(preview, tmp_path):
    stacks = {"gate_up_proj": ("BF16", [2, 64, 96]), "down_proj": ("BF16", [2, 48, 64])}
    tensors = checkpoints.tensors_of(TINY) | {f"model.layers.0.ffn.experts.{n}": each for n, each in stacks.items()}
    matrices = preview(checkpoints.write(tmp_path / "m", tensors=tensors)).recipe.matrices
    found = [(each.rows, each.columns, each.first_row) for each in matrices if each.expert == 1 and each.transposed]
    assert found == [(48, 64, 0), (48, 64, 48), (64, 48, 0)]


@pytest.mark.parametrize("keep", [(), ("layers.1.mlp",), ("layers.3.mlp.experts", "self_attn")])
def test_the_ignore_list_matches_what_is_kept_under_any_prefix(preview, hybrid, keep):
    made = preview(hybrid, keep=keep)
    patterns = [each.removeprefix("re:") for each in made.job.ignore if each.startswith("re:")]
    kept = {name.removesuffix(".weight") for name, why in made.recipe.kept.items() if "norms" not in why.name}
    kept = {name for name in kept if not name.endswith(("norm", "A_log"))}
    kept.add("model.language_model.layers.0.linear_attn.in_proj_qkvz")  # as vLLM fuses two of them
    for prefix in ("model.language_model.", "language_model.model.", "model."):
        names = {name.replace("model.language_model.", prefix): True for name in kept}
        names |= {each.module.replace("model.language_model.", prefix): False for each in made.recipe.matrices}
        assert {name: any(re.match(each, name) for each in patterns) for name in names} == names


def test_an_embedding_model_is_planned_from_its_sources_side_files(cli, tmp_path):
    (checkpoints.write(tmp_path / "m") / "modules.json").write_text("[]")
    assert cli("quantize", "m", "--dry-run", *SPARK).code == 0


@pytest.mark.parametrize(
    ("name", "words", "code"),
    [
        ("hybrid", (), "already-quantized"),
        ("tiny", ("--format", "int3"), "bad-format"),
        ("tiny", ("--keep", "nothing"), "bad-keep"),
        ("tiny", ("--keep", "layers"), "nothing-to-convert"),
    ],
)
def test_what_cannot_be_built_is_refused(cli, model, name, words, code):
    result = cli("quantize", model(name), *words, *SPARK, "--json")
    assert (result.code, result.codes) == (2, [code])


def test_a_format_that_the_gpu_cannot_run_is_refused(cli, model, tmp_path):
    machine = named.load_machine("h100")
    (tmp_path / "old.json").write_bytes(msgspec.json.encode(replace(machine, gpus=(replace(machine.gpus[0], sm=70),))))
    result = cli("quantize", model(), "--format", "fp8", "--hardware", "old.json", "--json")
    assert (result.code, result.codes[0]) == (1, "format-unsupported")


@pytest.mark.parametrize("content", [b"", b"too short", "text".encode("utf-16-le") * 999])
def test_a_bad_calibration_text_is_refused(cli, model, tmp_path, content):
    (tmp_path / "text").write_bytes(content)
    assert cli("quantize", model(), "--calibration", "text", *SPARK, "--json").codes == ["bad-calibration"]


def test_a_long_text_is_sampled_from_start_to_end(tmp_path):
    (path := tmp_path / "text").write_text("".join(f"line {number}\n" for number in range(100_000)))
    samples = read_calibration(path).samples
    assert len(samples) == 256
    assert samples[0].startswith("line 0\n") and int(samples[-1].split()[-1]) > 99_000


def test_plan_names_the_command_only_where_a_build_is_the_cure(cli, model):
    def advise(*words):
        return cli("plan", model("dense-8b"), "--hardware", "h100", *words, "--json").advice

    assert f"sparkserve quantize {model('dense-8b')} --format nvfp4a16" in advise("--total-memory", "11G")
    assert "sparkserve quantize" not in advise("--total-memory", "5G")
    assert "sparkserve quantize" not in advise("--total-memory", "24G", "--context", "128K")
