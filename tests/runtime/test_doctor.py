"""Doctor's checks, on environments, tools and system folders that are made for them."""

import getpass
import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from sparkserve import disk
from sparkserve.core.units import GIB
from sparkserve.hardware import detect, named
from sparkserve.resolve import plans
from sparkserve.runtime.doctor import gpu, host, toolchain
from sparkserve.store import history
from support import engines
from support.engines import free_port, wait_for
from support.projects import make_options


def codes(findings):
    return [finding.code for finding in findings]


def tool(folder, name, script):
    disk.write(folder / name, f"#!/bin/sh\n{script}\n", 0o755)


@pytest.fixture
def spark(monkeypatch, tmp_path):
    """This machine passes for a Spark, with nothing on PATH but what a test puts in tmp_path/bin."""
    machine = replace(named.load_machine("dgx-spark"), detected=True, driver="570.1", cuda="12.8")
    monkeypatch.setattr(detect, "detect_machine", lambda _: machine)
    monkeypatch.setattr(gpu, "_CDI_FOLDERS", ())
    for name, value in {"PATH": tmp_path / "bin", "CUDA_HOME": tmp_path, "HOME": tmp_path / "home"}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("CC", raising=False)
    return machine


def environment(folder, cuda, *packages):
    engines.environment(folder, version=f"0.32.0+cu{cuda.replace('.', '')}", packages=packages)
    disk.write(next(folder.glob("lib/*/site-packages")) / "torch/version.py", f"cuda: Optional[str] = '{cuda}'\n")
    return folder


def test_a_broken_spark_and_a_sound_one(cli, spark, tmp_path):
    broken = environment(tmp_path / "a", "13.0", "flashinfer_python-0.6.3", "flashinfer_cubin-0.6.2")
    tool(tmp_path / "bin", "nvcc", "echo 'Cuda compilation tools, release 12.8, V12.8.93'")
    result = cli("doctor", "--engine-path", broken, "--json")
    faults = {"driver-too-old", "flashinfer-mismatch", "nvcc-too-old", "no-ninja", "no-compiler"}
    assert (result.code, faults - set(result.codes)) == (1, set())
    assert all(finding["fix"] for finding in result.json["findings"])

    sound = environment(tmp_path / "b", "12.9", "flashinfer_python-0.6.3", "flashinfer_jit_cache-0.6.3+cu129")
    for name in ("nvcc", "ninja", "gcc"):
        tool(tmp_path / "bin", name, "echo 'release 13.0'")
    result = cli("doctor", "--engine-path", sound, "--json")
    assert (result.code, faults & set(result.codes)) == (0, set())
    assert "no-kernel-image" in cli("doctor", "--engine-path", environment(tmp_path / "c", "12.6"), "--json").codes


def test_up_refuses_what_doctor_is_sure_of(cli, spark, model, children, tmp_path):
    words = ("up", model(), "-d", "--json", "--port", free_port(), "--min-free", "1MiB")
    result = cli(*words, "--engine-path", environment(tmp_path / "a", "13.0"))
    assert (result.code, result.codes, children()) == (1, ["driver-too-old"], [])
    assert cli(*words, "--engine-path", tmp_path / "a", "--force").code == 0


def test_observed_overhead_corrects_the_next_plan(cli, spark, model, tmp_path):
    words = (model("dense-8b"), "--json", "--engine-path", environment(tmp_path / "a", "12.8"))
    first = cli("up", *words, "-d", "--port", free_port(), "--min-free", "1MiB").json["memory"]
    second = cli("plan", *words).json["memory"]
    shortfall = first["kv_bytes"] - 1.5 * GIB  # the child reports a pool of 1.5 GiB
    assert second["overhead_bytes"] == first["overhead_bytes"] + shortfall
    assert second["kv_bytes"] > second["request_bytes"]

    (kept,) = (disk.locate_state_folder() / "lessons").iterdir()
    kept.write_text('{"version": 2}')
    assert cli("plan", *words).codes == ["newer-format"]
    kept.write_text("{damaged")
    assert cli("plan", *words).json["memory"] == first


def test_a_pool_sized_by_hand_on_a_busy_gpu_teaches_nothing(cli, spark, model, tmp_path, monkeypatch):
    """As an H100 logged it with --num-gpu-blocks-override, while other servers loaded."""
    monkeypatch.setenv("CHILD_POOL", "Available KV cache memory: -47.91 GiB\nGPU KV cache size: 9,600 tokens")
    words = (model("dense-8b"), "--json", "--engine-path", environment(tmp_path / "a", "12.8"))
    first = cli("up", *words, "-d", "--port", free_port(), "--min-free", "1MiB")
    assert "kv-differs" not in first.codes
    assert cli("plan", *words).json["memory"] == first.json["memory"]


def test_a_shortfall_within_the_error_keeps_the_context(spark, model):
    options = make_options(free_memory=36 * GIB, engine_version="0.25.1+cu129")
    planned = plans.plan_model(str(model("dense-8b")), options)
    first = planned.plan
    assert first.effective.context < first.facts.checkpoint.shape.context
    history.write_lesson(first.facts, history.Lesson(overhead_bytes=3 * GIB))
    second = plans.replan(planned).plan
    assert second.memory.overhead_bytes == first.memory.overhead_bytes + 3 * GIB
    assert second.memory.error_bytes == GIB // 2  # two like starts still differ by this much
    assert (second.verdict, second.settings) == ("fits", first.settings)


def test_missing_python_headers(tmp_path):
    tool(tmp_path, "python", f"echo {tmp_path}; echo 3.12")
    install, env = SimpleNamespace(python=tmp_path / "python"), {"PATH": os.defpath, "CC": "sh"}
    assert [finding.fix for finding in toolchain.check_c_compiler(install, env)] == [
        "Install the headers: apt install python3.12-dev"
    ]
    (tmp_path / "Python.h").touch()
    assert not list(toolchain.check_c_compiler(install, env))


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / ".triton").touch()
    (finding,) = (
        f for f in host.check_folders({"HOME": str(tmp_path)}, ["vllm"], has_gpu=True) if f.level == "warning"
    )
    assert "TRITON_CACHE_DIR" in finding.fix


def test_little_disk_and_shared_memory(monkeypatch, tmp_path):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=GIB // 2))
    assert set(codes(host.check_disk_space())) == {"disk-low"}
    assert [codes(host.check_shared_memory(gpus, tmp_path)) for gpus in (1, 2)] == [[], ["shared-memory"]]


def test_a_worker_is_left_over_only_without_its_server(tmp_path):
    worker = tmp_path / "VLLM::EngineCore"
    worker.symlink_to(sys.executable)
    argv = [str(worker), "-c", "input()"]
    with (
        subprocess.Popen(argv, stdin=subprocess.PIPE, env={"PYTHONHOME": sys.base_prefix}) as served,
        subprocess.Popen(
            ["sh", "-c", '"$@"; :', "sh", *argv], stdin=subprocess.PIPE, env={"PYTHONHOME": sys.base_prefix}
        ) as shell,
    ):
        (orphan,) = wait_for(lambda: [p for p in psutil.Process(shell.pid).children() if p.name().startswith("VLLM")])
        fixes = [finding.fix for finding in host.check_leftovers(detect.detect_host())]
    assert f"End it: kill {orphan.pid}" in fixes
    assert (f"End it: kill {served.pid}" in fixes) == ("python" not in psutil.Process().name())


def test_swap_and_page_cache(monkeypatch):
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(total=16 * GIB))
    monkeypatch.setattr(
        psutil, "virtual_memory", lambda: SimpleNamespace(total=120 * GIB, available=110 * GIB, free=20 * GIB)
    )
    assert codes([*host.check_swap(), *host.check_page_cache(), *host.check_page_cache(10 * GIB)]) == [
        "swap-on",
        "page-cache",
    ]


def test_logout(tmp_path):
    (tmp_path / "run/systemd/system").mkdir(parents=True)
    disk.write(tmp_path / "etc/systemd/logind.conf", "[Login]\n#RemoveIPC=no\n")
    assert [codes(host.check_logout(tmp_path, uid)) for uid in (1000, 0)] == [["remove-ipc"], []]
    disk.write(tmp_path / "etc/systemd/logind.conf.d/ipc.conf", "[Login]\nRemoveIPC=no\n")
    assert codes(host.check_logout(tmp_path, 1000)) == ["no-linger"]
    disk.write(tmp_path / "var/lib/systemd/linger" / getpass.getuser(), "")
    assert codes(host.check_logout(tmp_path, 1000)) == []


@pytest.mark.parametrize(
    ("busy", "mhz", "found"), [(96, 800, ["clock-stuck"]), (96, 2400, []), (0, 208, ["clock-unknown"])]
)
def test_clock(spark, monkeypatch, busy, mhz, found):
    answers = {"Init": None, "Shutdown": None, "DeviceGetHandleByIndex": 0, "DeviceGetMaxClockInfo": 3003}
    answers |= {"DeviceGetClockInfo": mhz, "DeviceGetUtilizationRates": SimpleNamespace(gpu=busy)}
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", lambda *_, answer=answer: answer)
    assert codes(gpu.check_clock(spark)) == found


@pytest.mark.parametrize(
    ("script", "found"),
    [
        ("echo runtimes: nvidia runc", []),
        ("echo runtimes: runc", ["no-container-gpu"]),
        ("echo runtimes:; echo permission denied >&2; exit 1", ["docker-denied"]),
        ("exit 1", ["docker-down"]),
    ],
)
def test_containers(spark, tmp_path, script, found):
    tool(tmp_path / "bin", "docker", script)
    assert codes(gpu.check_containers()) == found


def test_no_engine(cli, spark, tmp_path):
    assert cli("doctor", "--engine-path", tmp_path, "--json").code == 2
    assert "no-engine" in cli("doctor", "--engine", "sglang", "--json").codes
