"""The output check and a recovery, through real vLLM on the CPU."""

import json
import random
import shutil
from pathlib import Path

import pytest

from support.commands import TEST_MODEL, run
from support.engines import free_port

pytestmark = pytest.mark.full

QUICKLY = ("--", "--enforce-eager")


@pytest.fixture
def up(real_engines):
    def start(folder, *flags):
        words = ("-d", "--json", "--engine-path", real_engines / "vllm-cpu", "--port", free_port(), *QUICKLY)
        return run("up", folder, *words, *flags, seconds=900)

    return start


def copy_of(repo, folder):
    from huggingface_hub import snapshot_download

    source = snapshot_download(
        repo, allow_patterns=["*.json", "merges.txt", "model.safetensors"], ignore_patterns="*/*"
    )
    return Path(shutil.copytree(source, folder))


def scramble(path):
    """Shuffle the rows of every matrix, so that the file stays valid and its numbers stay of the usual size."""
    data, chance = bytearray(path.read_bytes()), random.Random(6)
    start = 8 + int.from_bytes(data[:8], "little")
    for tensor in json.loads(data[8:start]).values():
        if len(tensor.get("shape", ())) == 2:
            first, last = (start + offset for offset in tensor["data_offsets"])
            width = (last - first) // tensor["shape"][0]
            rows = [data[at : at + width] for at in range(first, last, width)]
            chance.shuffle(rows)
            data[first:last] = b"".join(rows)
    path.write_bytes(data)


def test_scrambled_weights_fail(up, tmp_path):
    folder = copy_of(TEST_MODEL, tmp_path / "scrambled")
    scramble(folder / "model.safetensors")
    result = up(folder)
    print(result.err)
    assert (result.code, result.codes) == (1, ["gibberish"])
    assert run("ps", "--json").json["servers"] == []


def test_gpt2_passes_after_a_recovery(up, real_engines, tmp_path):
    """vLLM takes its limit from a config override, which the planner does not interpret."""
    folder = copy_of("openai-community/gpt2", tmp_path / "gpt2")
    result = up(folder, "--hf-overrides", '{"max_target_positions": 512}')
    print(result.err, result.json.get("output_check"))
    assert result.code == 0
    assert "Retry 1 of 2, with context 512 (was 1024)" in result.err
    assert result.json["output_check"]["verdict"] == "passed"
    assert run("doctor", "--url", result.json["url"], "--json").json["output_check"]["verdict"] == "passed"
    assert run("plan", folder, "--json", "--engine-path", real_engines / "vllm-cpu").json["context"] == 512
