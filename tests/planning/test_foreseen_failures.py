"""A failure that can be seen in a command is found before the start, in its signature's words."""

import io
import shlex

import pytest

from sparkserve import disk
from sparkserve.catalog import documents, folders, profiles
from sparkserve.diagnosis.causes import diagnose_stream
from support import checkpoints

NGRAM = "--spec-method ngram --spec-tokens 3"
EAGLE = "--speculative-algorithm NEXTN"
FRAME = 'Traceback (most recent call last):\n  File "/env/site-packages/%s", line 1, in run\n'
SEGMENTS = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"


def write_blocks(folder):
    tensors = checkpoints.tensors_of(checkpoints.MODELS["tiny"][0])
    layer = "model.layers.0.mlp.up_proj"
    tensors |= {f"{layer}.weight": ("F8_E4M3", [256, 256]), f"{layer}.weight_scale_inv": ("F32", [2, 2])}
    return checkpoints.write(folder / "blocks", tensors=tensors, quantization_config={"quant_method": "fp8"})


@pytest.fixture
def check(cli, model, tmp_path):
    models = {
        "DENSE": lambda: model(),
        "HYBRID": lambda: model("hybrid"),
        "GEMMA": lambda: checkpoints.write(tmp_path / "gemma", model_type="gemma2"),
        "BLOCKS": lambda: write_blocks(tmp_path),
        "MODELOPT": lambda: checkpoints.write(
            tmp_path / "modelopt", quantization_config={"quant_method": "modelopt", "quant_algo": "FP8"}
        ),
    }

    def run(line, version, on="rtx-pro-6000"):
        words = [models[word]() if word in models else word for word in shlex.split(line)]
        return cli("check", "--json", "--hardware", on, "--engine-version", version, "--", *words)

    return run


# The code; the release; a command that fails; and what to put in place of its last word so that it does not.
CASES = [
    ("no-expert-parallel", "0.35.0", "vllm serve DENSE --enable-expert-parallel", ""),
    ("no-float16", "0.35.0", "vllm serve GEMMA --dtype half", "bfloat16"),
    ("draft-scheduling", "0.32.0", f"vllm serve DENSE {NGRAM} --async-scheduling", ""),
    ("missing-flag", "0.35.0", "vllm serve DENSE --enable-log-outputs", "--enable-log-outputs --enable-log-requests"),
    ("connector-allocator", "0.35.0", f"{SEGMENTS} vllm serve DENSE --kv-transfer-config.kv_connector=Some", ""),
    ("bad-draft", "0.35.0", "vllm serve DENSE --spec-method=ngram", NGRAM),
    ("bad-draft", "0.35.0", f"vllm serve DENSE {NGRAM} -sc.tensor_parallel_size=1", ""),
    ("no-tool-parser", "0.35.0", "vllm serve DENSE --enable-auto-tool-choice", ""),
    ("wrong-quantization", "0.35.0", "vllm serve DENSE --quantization awq", "fp8"),
    ("wrong-quantization", "0.35.0", "vllm serve BLOCKS --quantization gptq", "fp8"),
    ("bad-kv-dtype", "0.35.0", "vllm serve BLOCKS --kv-cache-dtype fp8_e5m2", "fp8"),
    ("no-pipeline", "0.25.1", "vllm serve HYBRID --spec-method mtp --spec-tokens 1 -pp 2", "1"),
    ("draft-state-cache", "0.5.10", f"sglang serve HYBRID {EAGLE}", "NEXTN --disable-radix-cache"),
    ("no-multiplexing", "0.5.23", "sglang serve DENSE --enable-pdmux", ""),
    ("draft-shape", "1.0.1", f"sglang serve HYBRID {EAGLE} --speculative-num-steps=3", ""),
    ("draft-shape", "1.0.1", f"sglang serve HYBRID {EAGLE} --speculative-eagle-topk=1", ""),
    ("draft-pipeline", "1.0.1", "sglang serve DENSE --pp-size 2 --speculative-algorithm=NGRAM", ""),
    ("cache-conflict", "1.0.1", "sglang serve DENSE --enable-hierarchical-cache --disable-radix-cache", ""),
]


@pytest.mark.parametrize(("code", "version", "line", "mend"), CASES)
def test_a_failure_is_refused_and_its_neighbour_is_not(check, code, version, line, mend):
    assert code in [each["code"] for each in check(line, version).json["findings"] if each["level"] == "error"]
    assert code not in check(f"{line.rpartition(' ')[0]} {mend}", version).codes


def test_check_and_diagnose_give_one_cause_and_fix(check):
    (cause,) = diagnose_stream(io.BytesIO(b"ValueError: Number of experts in the model must be greater than 0 when"))
    before = check("vllm serve DENSE --enable-expert-parallel", "0.35.0").json["findings"][0]
    assert (before["code"], before["message"], before["fix"]) == (cause.code, cause.why, cause.fix)


@pytest.mark.parametrize(
    ("log", "code"),
    [
        ("ValueError: The model type 'gemma2' does not support float16.", "no-float16"),
        ("NotImplementedError: Pipeline parallelism is not supported for this model.", "no-pipeline"),
        ("AssertionError: n_physical_experts=64 must be divisible by ep_size=3.", "bad-split"),
        ("NotImplementedError: New attention requires a BF16 main KV cache", "bad-kv-dtype"),
        (
            f"{FRAME % 'sglang/srt/multiplex/pdmux_context.py'}ValueError: Unsupported compute capability: 10.0",
            "no-multiplexing",
        ),
        (
            f"{FRAME.replace('run', '_handle_eagle_family') % 'sglang/srt/a.py'}AssertionError",
            "draft-shape",
        ),
        (f"Directly load the compiled graph\n{FRAME % 'torch/_inductor/a.py'}IndexError: 3", "stale-compile-cache"),
        (f"{FRAME % 'torch/_inductor/a.py'}IndexError: 3", "unknown-error"),
        (
            f'Application startup complete.\n"GET /health HTTP/1.1" 500\n{FRAME % "new/a.py"}KeyError: 1',
            "unknown-error",
        ),
    ],
)
def test_diagnose_knows_them_afterwards(log, code):
    assert diagnose_stream(io.BytesIO(log.encode()))[0].code == code


def test_a_checkpoint_that_overrides_the_flag_is_not_refused(check):
    assert "wrong-quantization" not in check("vllm serve MODELOPT --quantization fp8", "0.35.0").codes


def test_check_adds_the_variable_that_cures_a_failure(check):
    result = check("vllm serve BLOCKS", "0.24.0")
    assert (result.codes[0], result.json["env"]) == ("deep-gemm", {"VLLM_USE_DEEP_GEMM": "0"})


def test_a_plan_cures_it_and_is_not_refused(cli, tmp_path):
    folder = write_blocks(tmp_path)
    result = cli("plan", folder, "--json", "--hardware", "rtx-pro-6000", "--engine-version", "0.24.0")
    assert (result.code, result.json["env"]["VLLM_USE_DEEP_GEMM"]) == (0, "0")


def test_shipped_conditions_are_valid_rules():
    for path, document in profiles.load("failures"):
        cases = [case for failure in document["failure"] for case in failure.get("foresee", [])]
        rules = [{key: case[key] for key in ("when", "unless", "set", "env") if key in case} for case in cases]
        documents.validate(
            {"rule": [each | {"why": "", "source": ""} for each in rules]}, documents.load_schema("rules"), path
        )


def test_a_signature_of_the_user_is_foreseen_and_a_bad_condition_is_named(check):
    own = folders.locate_user_folder("profiles") / "failures" / "own.toml"
    entry = "[[failure]]\ncode='mine'\nmatch=['xyz']\nwhy='w'\nfix='Lower {@context} to {n|less}.'\nsource='s'\n"
    disk.write(own, f"{entry}foresee = [{{ when = {{ sm = 120 }} }}]")
    assert check("vllm serve DENSE", "0.35.0").json["findings"][0]["fix"] == "Lower --max-model-len to less."
    disk.write(own, f"{entry}foresee = [{{ when = {{ gpu = 120 }} }}]")
    assert "own.toml" in check("vllm serve DENSE", "0.35.0").advice
