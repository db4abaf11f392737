"""What guards a build, with the real worker and keeper. The tool's libraries are stand-ins that fail or wait."""

import shutil
import signal
from dataclasses import replace
from types import SimpleNamespace

import pytest

from sparkserve.engines.installed import compressor
from sparkserve.hardware import detect, named
from support import checkpoints, engines
from support.commands import finish, spawn
from support.engines import is_alive, wait_for

PACKAGES = ("compressed_tensors-0.20.1", "transformers-5.21.0", "torch-2.13.0")
WAIT = "import os, time\nopen(os.environ['CHILD_REPORT'], 'w').write(f'{os.getpid()}\\n')\ntime.sleep(60)\n"
FORMAT = ("--format", "fp8", "-o", "build", "--json")


def make_tool(folder, on_import="raise MemoryError('no room')", version=compressor.VERSION):
    engines.environment(folder, "llmcompressor", version, PACKAGES)
    (next(folder.glob("lib/*/site-packages")) / "compressed_tensors.py").write_text(on_import)
    return folder


@pytest.fixture(scope="module")
def failing(tmp_path_factory):
    return make_tool(tmp_path_factory.mktemp("failing"))


@pytest.fixture(scope="module")
def waiting(tmp_path_factory):
    return make_tool(tmp_path_factory.mktemp("waiting"), WAIT)


def read_all(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_failure_of_the_tool_leaves_no_build_and_the_source_as_it_was(cli, model, failing, tmp_path):
    before = read_all(model())
    result = cli("quantize", model(), *FORMAT, "--tool-path", failing)
    assert "could not convert the model: MemoryError: no room." in result.advice
    assert (result.code, (tmp_path / "build").exists(), read_all(model())) == (1, False, before)


def test_another_recipe_does_not_resume(cli, model, failing, tmp_path):
    words = ("quantize", model(), *FORMAT, "--tool-path", failing)
    cli(*words)
    (part := tmp_path / ".build.unfinished" / "model-00001-of-00001.safetensors").touch()
    assert "Resuming: 1 of 1 file" in cli(*words).err
    assert "Resuming" not in cli(*words, "--keep", "mlp").err
    assert not part.exists()


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_one_build_runs_at_a_time_and_its_worker_ends_with_it(cli, model, waiting, tmp_path, children, how):
    words = ("quantize", model(), *FORMAT, "--tool-path", waiting)
    process = spawn(*words)
    (worker,) = wait_for(children)
    assert cli(*words).codes[0] == "busy"
    process.send_signal(how)
    finish(process)
    wait_for(lambda: not is_alive(worker))
    assert not (tmp_path / "build").exists()


def test_short_memory_is_refused_and_if_forced_the_guard_still_kills(cli, model, waiting):
    words = ("quantize", model(), *FORMAT, "--tool-path", waiting, "--min-free", "9000G")
    assert cli(*words).codes[0] == "host-memory"
    assert cli(*words, "--force").codes[0] == "memory-guard"


@pytest.mark.parametrize(("hardware", "code"), [("dgx-spark", "host-memory"), ("h100", "no-engine")])
def test_unified_memory_is_one_pool(cli, tmp_path, monkeypatch, hardware, code):
    """A matrix of 1 GiB takes 12 while it is converted, which a GPU with memory of its own spares the host."""
    config = checkpoints.MODELS["tiny"][0]
    tensors = checkpoints.tensors_of(config) | checkpoints.linear("model.layers.0.mlp.down_proj", 2**15, 2**14)
    machine = replace(named.load_machine(hardware), host_free_bytes=16 * 2**30)
    monkeypatch.setattr(detect, "detect_machine", lambda *_: machine)
    words = (checkpoints.write(tmp_path / "m", tensors=tensors), "--hardware", hardware, "--min-free", "4G")
    assert cli("quantize", *words, *FORMAT).codes[0] == code


def test_the_disk_is_checked_before_anything_is_installed(cli, model, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**30))
    assert cli("quantize", model("dense-8b"), *FORMAT).codes[0] == "disk-full"
    assert "disk-full" in cli("quantize", model("dense-8b"), *FORMAT, "--dry-run").codes


@pytest.mark.parametrize("taken", ["build", ".build.unfinished"])
def test_a_folder_of_the_users_is_never_replaced(cli, model, failing, tmp_path, taken):
    (tmp_path / taken).mkdir()
    (tmp_path / taken / "notes").write_text("mine")
    assert cli("quantize", model(), *FORMAT, "--tool-path", failing).codes[0] == "output-exists"
    assert read_all(tmp_path / taken) == {"notes": b"mine"}


def test_a_build_is_not_put_inside_its_source(cli, model):
    assert cli("quantize", model(), "-o", model() / "build", "--json").codes[0] == "output-in-source"


def test_another_release_of_the_tool_is_refused(cli, model, tmp_path):
    result = cli("quantize", model(), *FORMAT, "--tool-path", make_tool(tmp_path / "tool", version="0.14.0"))
    assert "has llm-compressor 0.14.0" in result.advice
    assert cli("engine", "install", "llm-compressor==0.14.0").code == 2
