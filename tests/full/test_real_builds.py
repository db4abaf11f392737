"""Small real models through the real llm-compressor, on the CPU."""

import functools
import json
import os
import re
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from huggingface_hub import snapshot_download

from support.commands import TEST_MODEL, finish, run, spawn

pytestmark = pytest.mark.full

# Rounding to E2M1 in groups of 16 costs normal weights about 9.5%, and rounding to E4M3 about 2.6%.
MOST_ERROR = {"nvfp4a16": 0.11, "nvfp4": 0.11, "fp8": 0.03, "fp8-block": 0.03}


@pytest.fixture(scope="module")
def tool(real_engines):
    if not (folder := real_engines / "llm-compressor").exists():
        pytest.skip("llm-compressor is not installed")
    return folder


@pytest.fixture(scope="module")
def probe(tool):
    def call(*words):
        command = [tool / "bin" / "python", Path(__file__).with_name("build_probe.py"), *words]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])

    return call


@pytest.fixture(scope="module")
def sources(probe, tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    probe("make", snapshot_download(TEST_MODEL, allow_patterns=["*.json", "*.txt"]), root / "hybrid", root / "mixtral")
    (root / "hybrid" / "LICENSE").write_text("Use it well.")
    return root


@pytest.fixture(scope="module")
def build(tool, sources):
    """Gives the report of a source's build, which lies beside it."""

    @functools.cache
    def make(kind, format, *more):
        words = ("--format", format, "-o", sources / f"{kind}-{format}", "--tool-path", tool, *more)
        result = run("quantize", sources / kind, *words, "--hardware", "dgx-spark", "--json", seconds=600)
        assert result.code == 0, result.err
        return result.json

    return make


def read_all(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize("format", MOST_ERROR)
def test_a_hybrid_moe_is_converted_and_its_mtp_head_is_not(cli, build, probe, sources, format):
    before = read_all(sources / "hybrid")
    report = build("hybrid", format, *(["--linear-attention"] if format == "nvfp4a16" else []))
    (found,), after = probe("compare", sources / "hybrid", report["folder"]), read_all(report["folder"])
    assert read_all(sources / "hybrid") == before
    assert abs(report["written_bytes"] / report["build"]["bytes"] - 1) < 0.02
    assert len(found["errors"]) == 2 * (4 + 1) * 3 + 4 + (5 if format == "nvfp4a16" else 0)
    assert max(found["errors"].values()) < MOST_ERROR[format]
    kept = {name for name in found["source"] if re.search(r"^mtp\.|visual|embed_tokens|lm_head|gate\.weight", name)}
    assert "mtp.fc.weight" in kept and kept <= {*found["unchanged"]}
    assert all(after[name] == before[name] for name in ("LICENSE", "tokenizer.json", "chat_template.jinja"))
    assert b"llmcompressor 0.15.0" in after["README.md"]
    assert cli("verify", report["folder"], "--scales").code == 0
    assert "mtp" in cli("plan", report["folder"], "--hardware", "dgx-spark", "--json").flags["--speculative-config"]

    scales = found["scales"]
    for name, scale in scales.items():
        for one, other in {
            "k_proj": "q_proj",
            "up_proj": "gate_proj",
            "proj_z": "proj_qkv",
            "proj_b": "proj_a",
        }.items():
            assert scales[name.replace(f"{one}.", f"{other}.")] == scale
    inputs = [scale for name, scale in scales.items() if "input" in name]
    assert len(inputs) == (len(found["errors"]) if format == "nvfp4" else 0)
    assert format != "nvfp4" or (min(inputs) > 1 and len(set(inputs)) > 10)


def test_experts_that_transformers_renames_are_calibrated(build):
    index = json.loads(Path(build("mixtral", "nvfp4")["folder"], "model.safetensors.index.json").read_text())
    assert sum(name.endswith(".w2.input_global_scale") for name in index["weight_map"]) == 12 * 4


def test_after_a_kill_the_next_run_gives_the_same_bytes(build, tool, sources, tmp_path):
    unbroken = read_all(build("mixtral", "nvfp4a16")["folder"])
    count = sum(name.endswith(".safetensors") for name in unbroken)
    words = ("quantize", sources / "mixtral", "--format", "nvfp4a16", "-o", "build", "--tool-path", tool)
    process = spawn(*words)
    while len(list(tmp_path.glob(".build.unfinished/*.safetensors"))) < count // 2:
        assert process.poll() is None
        time.sleep(0.005)
    for each in [*reversed(psutil.Process(process.pid).children(recursive=True)), process]:
        each.kill()
    finish(process)
    done = {path.name: path.stat().st_mtime_ns for path in tmp_path.glob(".build.unfinished/*.safetensors")}
    assert len(done) < count and not (tmp_path / "build").exists()
    assert run(*words, seconds=600).code == 0
    assert read_all("build") == unbroken
    assert done == {name: (tmp_path / "build" / name).stat().st_mtime_ns for name in done}


def test_a_build_from_the_hub_names_its_commit_and_answers(tool, probe):
    result = run("quantize", TEST_MODEL, "--format", "fp8", "-o", "build", "--tool-path", tool, "--json", seconds=600)
    card = Path("build", "README.md").read_text()
    assert result.json["commit"] in card and "license: apache-2.0" in card and os.getcwd() not in card
    assert "Paris" in probe("ask", "build")[0]
