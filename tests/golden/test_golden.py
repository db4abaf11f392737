"""The whole output of plan, check and emit, held against the files beside this one.

After a change that is meant, rewrite them with `scripts/test tests/golden --update-golden`, and read the diff.
"""

import getpass
import json
import shlex
import sys
from pathlib import Path

import pytest

from support import checkpoints, consumers, gguf_files

SPARK = "--hardware dgx-spark --engine-version 0.25.1"
H100 = "--hardware h100 --engine-version 0.25.1"
SGLANG = "--engine sglang --engine-version 0.5.23"
COMMANDS = {
    "plan-dense": f"plan dense-8b {H100}",
    "plan-cached-repo": "plan acme/tiny --hardware cpu --engine vllm --engine-version 0.32.0 --port 9000",
    "plan-hybrid-spark": f"plan hybrid {SPARK} --users 4",
    "plan-hybrid-sglang": f"plan hybrid --hardware rtx-pro-6000 {SGLANG} --gpus 2",
    "plan-sliding-sglang": f"plan sliding --hardware dgx-spark {SGLANG} -- --api-key sesame",
    "plan-latent": "plan latent --hardware h100 --engine-version 0.35.0 --memory max --context 32K",
    "plan-draft": f"plan dense-8b {H100} --draft dflash --env A=1 -- --seed 7",
    "plan-demo": "plan tiny --hardware cpu",
    "plan-refused": "plan dense-105b-nvfp4 --hardware rtx-5090 --engine-version 0.25.1",
    "plan-nodes": f"plan dense-105b-nvfp4 {SPARK} --nodes 2",
    "plan-gguf-spark": "plan gpt-oss-120b.gguf --hardware dgx-spark --engine-version b9222",
    "plan-gguf-offloaded": "plan gpt-oss-120b.gguf --hardware rtx-4090 --engine-version b7700",
    "plan-gguf-cpu": "plan qwen3-8b.gguf --hardware cpu --engine-version b9222",
    "plan-together-spark": f"plan --together dense-8b hybrid {SPARK}",
    "plan-together-h100": f"plan --together dense-8b sliding --hardware h100 {SGLANG}",
    "check-stale": f"check {SPARK} -- VLLM_NVFP4_GEMM_BACKEND=marlin vllm serve dense-105b-nvfp4 --swap-space 4",
    "check-sglang": "check --hardware h100 -- docker run lmsysorg/sglang:v0.5.9 sglang serve --model-path hybrid",
    "emit-shell": f"emit shell acme/tiny {H100} -- --api-key sesame",
    "emit-llama-swap": f"emit llama-swap dense-8b acme/tiny {SPARK} --ttl 60",
    "emit-systemd": f"emit systemd dense-8b {SPARK} --system",
    "emit-guarded": f"emit shell dense-8b {SPARK} --guard --context 8K --users 2 --text-only --min-free 4GiB --env A=1",
    "emit-docker": "emit docker dense-8b --hardware jetson-thor --engine-version 0.25.1",
    "emit-podman": f"emit podman dense-105b-nvfp4 {SPARK} --nodes 2",
    "emit-compose": f"emit compose acme/tiny --hardware h100 {SGLANG}",
}


@pytest.fixture
def output(cli, tmp_path, monkeypatch):
    """Gives a command's JSON as text, with nothing in it that depends on this machine."""
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("SPARKSERVE_CONTAINER_TOOL", "docker")
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("SUDO_USER", raising=False)
    monkeypatch.setattr(getpass, "getuser", lambda: "owner")
    consumers.cached_repo(tmp_path / "hub")

    def run(line):
        command, *words = shlex.split(line)
        for name in set(words) & checkpoints.MODELS.keys():
            checkpoints.write(tmp_path / name, name)
        for name in (word for word in words if word.endswith(".gguf")):
            gguf_files.write_model(tmp_path / name, name.removesuffix(".gguf"))
        result = cli(command, "--json", *words)
        printed = {"exit_code": result.code, **result.json}
        for file in printed.get("files", ()):
            file["text"] = file["text"].split("\n")
        text = json.dumps(printed, indent=1) + "\n"
        return text.replace(str(tmp_path), "/TMP").replace(str(Path(sys.executable).parent), "/BIN")

    return run


@pytest.mark.parametrize("name", COMMANDS)
def test_the_output_is_as_recorded(output, request, name):
    path, text = Path(__file__).with_name(f"{name}.json"), output(COMMANDS[name])
    if request.config.getoption("--update-golden"):
        path.write_text(text)
    assert text == path.read_text()
