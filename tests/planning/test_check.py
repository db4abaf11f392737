"""`sparkserve check`, on typed lines and on scripts."""

import json

import pytest


@pytest.fixture
def check(cli):
    def run(*words, on="h100", version="0.32.0"):
        release = ("--engine-version", version) if version else ()
        return cli("check", "--json", "--hardware", on, *release, "--", *words)

    return run


def test_good_command_is_left_alone(check, model):
    words = ["vllm", "serve", str(model("dense-8b")), "--host", "127.0.0.1", "-tp", "1", "-O3", "--max-model-len", "-1"]
    result = check(*words)
    assert (result.code, result.json["verdict"], result.codes, result.json["argv"]) == (0, "fits", [], words)


@pytest.mark.parametrize(
    "words",
    [
        "vllm serve {} --max-model-len 32768",
        "/opt/env/bin/vllm serve --max_model_len=32K --enforce-eager {}",
        "env A=1 nohup python3.12 -u -m vllm.entrypoints.openai.api_server --model {} --max-model-l 32K",
        "uv run --with x vllm serve {} --max-model-len 1 --max-model-len 32768",
        "sglang serve --model-path {} --context-length 32768",
        "python -m sglang.launch_server --model {} --context-length=32Ki",
    ],
)
def test_spellings(check, model, words):
    line = words.format(model("dense-8b"))
    for typed in (line.split(), [line]):
        result = check(*typed, version=None)
        assert (result.code, result.json["context"]) == (0, 32768)


def test_dead_variables_become_flags(check, model):
    old = ("VLLM_NVFP4_GEMM_BACKEND=flashinfer-cutlass", "VLLM_NONSENSE=1", "MAX_JOBS=2")
    result = check(*old, "vllm", "serve", model("dense-105b-nvfp4"), "--max-model-len", "8K", on="rtx-pro-6000")
    assert (result.code, result.codes.count("dead-variable")) == (0, 2)
    assert (result.json["env"], result.flags["--linear-backend"]) == ({"MAX_JOBS": "2"}, "flashinfer_cutlass")


@pytest.mark.parametrize(
    ("variables", "flags", "backend"),
    [
        ("VLLM_FLASHINFER_MOE_BACKEND=latency VLLM_USE_FLASHINFER_MOE_FP4=1", "", "flashinfer_cutlass"),
        ("VLLM_MXFP4_USE_MARLIN=1 VLLM_USE_FLASHINFER_MOE_FP4=1", "", "marlin"),
        ("VLLM_USE_FLASHINFER_MOE_FP4=1", "--moe-backend marlin", "marlin"),
    ],
)
def test_dead_variables_get_no_conflicting_advice(check, model, variables, flags, backend):
    result = check(*variables.split(), "vllm", "serve", model("hybrid"), *flags.split(), on="rtx-pro-6000")
    assert result.flags["--moe-backend"] == backend
    assert result.advice.count("Use --moe-backend") == (0 if flags else 1)


@pytest.mark.parametrize(
    ("version", "typed", "corrected"),
    [
        ("1.0.1", "sglang --cuda-graph-max-bs 8", "--cuda-graph-max-bs-decode 8"),
        ("1.0.1", "sglang --tool-call-parser qwen25", "--tool-call-parser qwen"),
        ("0.5.9", "sglang --kv-cache-dtype fp8", "--kv-cache-dtype fp8_e4m3"),
        ("0.5.9", "sglang --context_length 32K", "--context-length 32768"),
        ("0.25.1", "vllm --swap-space 4 --seed 1", "--seed 1"),
        ("0.25.1", "vllm --gpu-memory-utilization 85", "--gpu-memory-utilization 0.85"),
        ("0.25.1", "vllm --attention-backend FLASHINFER_MLA --seed 1", "--seed 1"),
    ],
)
def test_corrections(check, model, version, typed, corrected):
    engine, *flags = typed.split()
    start = ["sglang", "serve", "--model-path"] if engine == "sglang" else ["vllm", "serve"]
    result = check(*start, model("dense-8b"), *flags, version=version)
    assert (result.code, result.json["corrected_verdict"]) == (3, "fits")
    assert result.json["argv"][len(start) + 1 :] == corrected.split()


def test_unknown_flag_is_refused_only_by_an_exact_table(check, model):
    words = ("vllm", "serve", model(), "--max-model-lne", "1")
    assert check(*words).code == 3
    assert "--max-model-len" in check(*words).advice
    assert check(*words, version="0.33.0").code == 0


@pytest.mark.parametrize(
    "flags",
    [
        ("--max-model-len", "0"),
        ("--max-num-seqs",),
        ("--max-model-len.x", "4"),
        ("--gpu-memory-utilization", "nan"),
        ("-tp", "3"),
        ("--speculative-config", "{method:mtp}"),
        ("--speculative-config", "[" * 5000),
        ("--speculative-config", '{"method": "ngram", "num_speculative_token": 3}'),
        ("--enable-auto-tool-choice",),
    ],
)
def test_values_that_cannot_start(check, model, flags):
    assert check("vllm", "serve", model(), *flags).code == 3


def test_unfit_kernel(check, model):
    words = ("vllm", "serve", model("hybrid-w4a16"), "--max-num-seqs", "8", "--moe-backend", "flashinfer_cutlass")
    result = check(*words, on="rtx-pro-6000")
    assert (result.codes[0], result.flags["--moe-backend"]) == ("unfit-kernel", "marlin")


def test_engines_defaults_count(check, model):
    too_long = check("vllm", "serve", model("dense-105b-nvfp4"))
    assert (too_long.code, too_long.flags["--max-model-len"], too_long.json["corrected_verdict"]) == (
        3,
        "24576",
        "fits",
    )
    for version, code in (("0.32.0", "fraction-too-high"), ("0.35.0", "host-memory")):
        greedy = check("vllm", "serve", model("dense-8b"), on="dgx-spark", version=version)
        assert (greedy.code, code in greedy.codes) == (3, True)
        assert float(greedy.flags["--gpu-memory-utilization"]) < 0.5


def test_hybrid_needs_state(check, model):
    many = check("vllm", "serve", model("hybrid"), "--max-model-len", "8K", "--gpu-memory-utilization", "0.4")
    assert many.codes[0] == "state-too-small"
    start = ("python", "-m", "sglang.launch_server", "--model-path", model("hybrid"), "--attention-backend", "triton")
    starved = check(*start, "--max-mamba-cache-size", "2", on="rtx-pro-6000", version="0.5.9")
    assert (starved.code, starved.json["corrected_verdict"]) == (3, "fits")
    assert "capture_bs=[0]" in starved.advice


def test_draft_method_is_added_and_other_keys_kept(check, model, tmp_path):
    (tmp_path / "renamed").symlink_to(model("dflash"))
    config = {"model": "renamed", "num_speculative_tokens": 3, "max_model_len": 4096}
    result = check("vllm", "serve", model("dense-8b"), "--speculative-config", json.dumps(config))
    assert json.loads(result.flags["--speculative-config"]) == config | {"method": "dflash"}


def test_engines_config_file_counts(check, model, tmp_path):
    (tmp_path / "c.yaml").write_text(f"model: {model('dense-8b')}\nmax_model_len: 4096\nenforce-eager: true\n")
    result = check("vllm", "serve", "--config", "c.yaml")
    assert (result.json["context"], result.json["argv"]) == (4096, ["vllm", "serve", "--config", "c.yaml"])


SCRIPT = """#!/usr/bin/env bash
set -euo pipefail
# vllm serve commented/out, and it's got a quote
export MAX_JOBS=4 HF_TOKEN=hf_s3cret   # why not
export PATH="$(dirname "$0")/bin:$PATH"
touch was-run
LENGTH=${LENGTH:-16384}
cat <<EOF
don't vllm serve this
EOF
ARGS=(
  --max-model-len "$LENGTH"  # tokens
  --override-generation-config '{"temperature": 0.7}'
)
echo vllm serve nothing
if true; then
  OTHER=1 exec vllm serve "${MODEL}" \\
    "${ARGS[@]}" \\
    --served-model-name "a b#c" "$@" >log 2>&1 &
fi
"""


@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16")])
def test_script(cli, model, tmp_path, newline, encoding):
    text = SCRIPT.replace("set -euo pipefail", f"MODEL='{model('dense-8b')}'")
    (tmp_path / "start.sh").write_text(text, encoding, newline=newline)
    result = cli("check", "start.sh", "--json", "--hardware", "h100")
    assert result.json["argv"][3:] == [
        *("--max-model-len", "16384", "--override-generation-config", '{"temperature": 0.7}'),
        *("--served-model-name", "a b#c"),
    ]
    assert (result.json["env"]["MAX_JOBS"], result.json["env"]["OTHER"]) == ("4", "1")
    assert "s3cret" not in result.out
    assert not (tmp_path / "was-run").exists()


@pytest.mark.parametrize(
    "rest",
    [
        "vllm/vllm-openai:v0.25.1 /models/dense-8b --max-model-len 8K",
        "--entrypoint vllm vllm/vllm-openai:v0.25.1 serve /models/dense-8b --max-model-len 8K",
        "vllm/vllm-openai:v0.25.1 --model /models/dense-8b --max-model-len 8K",
        "--entrypoint bash vllm/vllm-openai:v0.25.1 -c 'pip list && vllm serve /models/dense-8b --max-model-len 8K'",
    ],
)
def test_docker_line(check, model, rest):
    mount = f"{model('dense-8b').parent}:/models:ro"
    result = check(f"sudo docker run -it --rm --gpus all -e VLLM_USE_V1=1 -v {mount} {rest}", version=None)
    assert (result.json["engine_version"], result.json["context"], result.codes) == ("0.25.1", 8192, ["dead-variable"])


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("ls -l", "No engine's command"),
        ("missing.sh", "missing.sh"),
        ("vllm serve", "no model"),
        ("vllm serve $(touch was-run)", "$(touch was-run)"),
        ("vllm serve $UNSET_MODEL", "$UNSET_MODEL"),
        ("vllm serve 'open", "quote"),
    ],
)
def test_bad_input(check, line, named, tmp_path):
    result = check(line)
    assert (result.code, named in result.advice) == (2, True)
    assert not (tmp_path / "was-run").exists()


def test_text_shows_the_corrected_line(cli, model):
    result = cli("check", "--hardware", "h100", "--", "vllm", "serve", model(), "--gpu-memory-utilization", "85")
    assert result.out.rstrip().endswith("--gpu-memory-utilization 0.85")


@pytest.mark.parametrize(
    ("flag", "plugin"),
    [("--tool-call-parser", "--tool-parser-plugin"), ("--reasoning-parser", "--reasoning-parser-plugin")],
)
def test_an_unknown_parser_may_be_a_plug_ins(check, model, flag, plugin):
    serve = ("vllm", "serve", model(), flag, "my_own")
    assert f"If a plug-in adds it, name its file with {plugin}" in check(*serve).advice
    assert "bad-value" not in check(*serve, plugin, "/opt/parser.py").codes
