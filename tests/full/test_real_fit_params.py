"""llama.cpp's memory estimate, against the real llama-fit-params on sparse files of full size."""

import subprocess

import pytest

from support import fit_params

pytestmark = pytest.mark.full


@fit_params.each_case
def test_the_estimate_agrees_with_llama_fit_params(real_engines, monkeypatch, case):
    program, gpus = real_engines / "llama-cpp/bin/llama-fit-params", len(case["mib"]) - 1
    driver = next(real_engines.glob("lavapipe/share/vulkan/icd.d/*.json"), None)
    if not program.exists() or (gpus and not driver):
        pytest.skip("needs llama.cpp, and lavapipe for a GPU")
    if gpus:
        monkeypatch.setenv("VK_DRIVER_FILES", str(driver))
        monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", ",".join("0" * gpus))
    path = fit_params.write_shape(case)
    words = [program, "-m", path, *case["flags"].split(), "--fit-print", "on", *([] if gpus else ["--device", "none"])]
    lines = subprocess.run(words, capture_output=True, text=True, check=True).stdout.splitlines()
    assert len(lines) == gpus + 1
    fit_params.require_agreement(path, case["flags"], [[*map(int, line.split()[1:])] for line in lines])
