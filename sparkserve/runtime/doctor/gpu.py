"""Checks the GPU: that it is seen, that it runs at speed, and that containers can reach it."""

import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import pynvml

from sparkserve.core.finding import Finding
from sparkserve.core.machine import Machine
from sparkserve.runtime.doctor.toolchain import capture_output

_BUSY_PERCENT = 80
_CDI_FOLDERS = ("/etc/cdi", "/var/run/cdi")


def check_presence(machine: Machine, root: Path = Path("/")) -> Iterator[Finding]:
    """Yield a note if no NVIDIA GPU is visible."""
    if machine.gpus:
        return
    if (root / ".dockerenv").exists() or (root / "run/.containerenv").exists():
        fix = "If the host has one, start this container with --gpus all."
    else:
        fix = "If there is one, see what nvidia-smi says, and check CUDA_VISIBLE_DEVICES."
    yield Finding("note", "no-gpu", "No NVIDIA GPU is visible, so only CPU engines can run.", fix)


def check_clock(machine: Machine) -> Iterator[Finding]:
    """Warn if the GPU's clock is stuck low.

    A GB10 can stick near 800 MHz and give no throttle reason. Only a busy one shows it.
    """
    try:
        pynvml.nvmlInit()
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(machine.gpus[0].index)
            most, readings = pynvml.nvmlDeviceGetMaxClockInfo(handle, pynvml.NVML_CLOCK_SM), []
            for _ in range(4):
                time.sleep(0.1)
                if pynvml.nvmlDeviceGetUtilizationRates(handle).gpu >= _BUSY_PERCENT:
                    readings.append(pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM))
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        yield Finding("note", "clock-unknown", f"The clock cannot be read: {error}.", "See: nvidia-smi -q -d CLOCK")
        return
    if len(readings) < 3:
        message = "The GPU is not busy, so a stuck clock would not show."
        yield Finding("note", "clock-unknown", message, "Run sparkserve doctor again during a long answer.")
    elif max(readings) < 0.4 * most:
        message = f"The GPU is busy at {max(readings)} MHz, of {most}: it seems stuck in a low power state."
        fix = "Shut down, unplug the power supply for a minute, and start again. Locking the clocks does not help."
        yield Finding("warning", "clock-stuck", message, fix)


def check_containers() -> Iterator[Finding]:
    """Yield a finding if Docker is missing, cannot be used, or cannot give a container the GPU."""
    if not (docker := shutil.which("docker")):
        yield Finding("note", "no-docker", "Docker is not installed.", "Install it only if you want to run images.")
        return
    answer = capture_output([docker, "info", "--format", "runtimes: {{range $name, $_ := .Runtimes}}{{$name}} {{end}}"])
    runtimes = answer.partition("runtimes:")[2].partition("\n")[0].split()
    has_cdi = any(any(Path(folder).glob("nvidia*")) for folder in _CDI_FOLDERS)
    if "permission denied" in answer.lower():
        fix = "Have yourself added to the docker group (usermod -aG docker $USER), then log in again."
        yield Finding("warning", "docker-denied", "You may not use the Docker daemon.", fix)
    elif not runtimes:
        yield Finding("warning", "docker-down", "The Docker daemon does not answer.", "See: systemctl status docker")
    elif "nvidia" not in runtimes and not has_cdi and not shutil.which("nvidia-container-runtime-hook"):
        fix = "Install nvidia-container-toolkit, run nvidia-ctk runtime configure --runtime=docker, and restart Docker."
        yield Finding("warning", "no-container-gpu", "Docker has no way to give a container the GPU.", fix)
