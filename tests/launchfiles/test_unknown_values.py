"""`check` never takes a value that it cannot know for one that is absent."""

from pathlib import Path

import pytest

SHARE = "--gpu-memory-utilization"


@pytest.fixture
def check(cli, model):
    def run(flags, hardware="dgx-spark"):
        Path("start.sh").write_text(f"#!/bin/bash\nvllm serve {model('dense-8b')} {flags}\n")
        return cli("check", "start.sh", "--json", "--offline", "--hardware", hardware).json

    return run


@pytest.mark.parametrize(
    ("known", "unknown"),
    [
        ("--max-model-len 8192", f"{SHARE} $(pick)"),
        ("--max-model-len 8192", "$(cat flags)"),
        ("--max-model-len 8192", "--config not-here.yaml"),
        (f"{SHARE} 0.17", "--max-model-len $LENGTH"),
        (f"{SHARE} 0.1", "--quantization $(pick)"),
        (f"{SHARE} 0.5 --enable-auto-tool-choice", "--tool-call-parser $(pick)"),
    ],
)
def test_an_unknown_value_may_prevent_an_error(check, known, unknown):
    assert check(known)["verdict"] == "no"
    assert check(f"{known} {unknown}")["verdict"] == "tight"


@pytest.mark.parametrize(
    "flags",
    [
        f"{SHARE} 0.99 --max-model-len $(pick)",
        f"{SHARE} 0.99 $(cat flags)",
        f"{SHARE} 0.05 --max-model-len $(pick)",
        f"{SHARE} $(pick) --no-such-flag",
    ],
)
def test_an_error_that_no_value_would_prevent_stands(check, flags):
    assert check(flags)["verdict"] == "no"


def test_the_correction_keeps_a_flag_whose_value_is_not_known(check):
    argv = check(f"{SHARE} 0.5 --enable-auto-tool-choice --tool-call-parser $PARSER")["argv"]
    assert argv[-3:] == ["--enable-auto-tool-choice", "--tool-call-parser", "$PARSER"]


def test_a_pods_variable_from_another_object_is_unknown(cli, model):
    flags = f"[{model('dense-8b')}, --max-model-len, $(LENGTH)]"
    pod = f"containers:\n- image: vllm/vllm-openai\n  envFrom: [configMapRef: {{name: far}}]\n  args: {flags}"
    Path("pod.yaml").write_text(pod)
    assert cli("check", "pod.yaml", "--json", "--hardware", "h100").json["verdict"] == "tight"
