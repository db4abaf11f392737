"""Checks an engine's environment: its CUDA build, and the tools that it compiles kernels with while it starts."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from sparkserve.core.finding import Finding, Level
from sparkserve.core.machine import Machine
from sparkserve.core.release import Install, Version, parse_version
from sparkserve.engines import registry
from sparkserve.engines.installed import flashinfer, releases
from sparkserve.hardware import named

_HEADERS = "import sys, sysconfig; print(sysconfig.get_path('include')); print('%d.%d' % sys.version_info[:2])"


def check_presence(installs: list[Install]) -> Iterator[Finding]:
    """Warn if no engine is installed."""
    if not installs:
        yield Finding("warning", "no-engine", "No engine is installed.", "Run: sparkserve up MODEL --yes")


def check_kernels(machine: Machine, install: Install) -> Iterator[Finding]:
    """Yield an error if the driver cannot run the engine's compiled kernels."""
    engine = registry.find_engine(install.engine)
    yield from releases.check_driver(engine, releases.describe_build(engine, install), machine, "error")


def check_cuda_build(machine: Machine, install: Install) -> Iterator[Finding]:
    """Yield an error if the engine's PyTorch is built for a CUDA that the driver or the GPU cannot run."""
    if not (build := _read_torch_cuda(install)):
        return
    built, major = f"{install.engine} {install.version} is built for CUDA {build}", parse_version(build)[0]
    # Within one major version, torch's native code runs on an older driver.
    if machine.cuda and parse_version(machine.cuda)[0] < major:
        message = f"{built}, and driver {machine.driver} runs only CUDA {machine.cuda}."
        fix = f"Install a driver for which nvidia-smi shows CUDA {build} or later, or a build for CUDA {machine.cuda}."
        yield Finding("error", "driver-too-old", message, fix)
    least = (named.find_chip(machine.sm) or named.Chip()).first_cuda
    if parse_version(build) < parse_version(least):
        fix = f"Install a build for CUDA {least} or later: sparkserve engine install {install.engine}"
        yield Finding("error", "no-kernel-image", f"{built}, which has no code for sm_{machine.sm}.", fix)
    if major >= 13 and (machine.sm or 0) < 75:
        message = f"{built}, which dropped sm_{machine.sm}."
        yield Finding("error", "no-kernel-image", message, "Install a build of the engine for CUDA 12.")


def check_cuda_compiler(machine: Machine, install: Install, env: Mapping[str, str]) -> Iterator[Finding]:
    prebuilt = all(flashinfer.has_kernels(install, gpu.sm) for gpu in machine.gpus)
    level: Level = "note" if prebuilt else "warning"
    least = (named.find_chip(machine.sm) or named.Chip()).first_nvcc
    toolkit = f"Install CUDA toolkit {least} or later and set CUDA_HOME to it"
    home = env.get("CUDA_HOME") or env.get("CUDA_PATH")
    nvcc = shutil.which(f"{home}/bin/nvcc") if home else shutil.which("nvcc", path=env["PATH"])
    if not nvcc:
        where = f"in {home}/bin" if home else "on PATH or in /usr/local/cuda"
        message = f"There is no nvcc {where}, so FlashInfer cannot compile a kernel that it lacks."
        fetch = f"{shlex.quote(str(install.python))} -m flashinfer download-kernels"
        other_way = "" if prebuilt else f", or install the kernels of {flashinfer.CACHE} with: {fetch}"
        yield Finding(level, "no-nvcc", message, f"{toolkit}{other_way}.")
    elif (release := _read_nvcc_release(nvcc)) and release < parse_version(least):
        message = f"{nvcc} is CUDA {release[0]}.{release[1]}, too old to compile for sm_{machine.sm}."
        yield Finding(level, "nvcc-too-old", message, f"{toolkit}.")
    if not shutil.which("ninja", path=env["PATH"]):
        yield Finding(
            level,
            "no-ninja",
            "FlashInfer builds with ninja, which is missing.",
            f"Run: {_build_pip_command(install)} ninja",
        )


def check_c_compiler(install: Install, env: Mapping[str, str]) -> Iterator[Finding]:
    names = env["CC"].split()[:1] if env.get("CC") else ["gcc", "clang"]
    if not any(shutil.which(name, path=env["PATH"]) for name in names):
        message = f"No C compiler ({' or '.join(names)}) is on PATH, and the engine compiles code while it starts."
        yield Finding("warning", "no-compiler", message, "Install build-essential, or point CC at a compiler.")
    include, version = [*capture_output([str(install.python), "-I", "-c", _HEADERS]).splitlines(), "", ""][:2]
    if version and not Path(include, "Python.h").exists():
        message = f"{include} has no Python.h, which Triton needs to compile its launcher."
        yield Finding("warning", "no-python-headers", message, f"Install the headers: apt install python{version}-dev")


def check_flashinfer(install: Install, env: Mapping[str, str]) -> Iterator[Finding]:
    """Yield a finding for each FlashInfer kernel package whose version differs from flashinfer-python's."""
    wanted = install.packages["flashinfer-python"].partition("+")[0]
    for name in flashinfer.list_kernel_packages(install):
        if (version := install.packages[name]).partition("+")[0] != wanted:
            message = f"{name} is {version} and flashinfer-python is {wanted}; FlashInfer needs them equal."
            fix = f"Run: {_build_pip_command(install)} {name}=={wanted} (or uninstall {name})."
            bypassed = env.get("FLASHINFER_DISABLE_VERSION_CHECK")
            yield Finding("warning" if bypassed else "error", "flashinfer-mismatch", message, fix)


def capture_output(argv: Sequence[str | os.PathLike[str]]) -> str:
    """Run a command and return its output, or "" if the program is missing or slow."""
    try:
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=1.2, cwd="/")
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return (done.stdout + done.stderr if done.returncode else done.stdout).decode(errors="replace")


def _read_torch_cuda(install: Install) -> str | None:
    try:
        text = (install.package.parent / "torch" / "version.py").read_text(errors="replace")
    except OSError:
        text = ""
    if match := re.search(r"""^cuda\b.*= *['"](\d+\.\d+)""", text, re.MULTILINE):
        return match[1]
    tag = re.search(r"\+cu(\d\d)(\d)", install.packages.get("torch", ""))
    return f"{tag[1]}.{tag[2]}" if tag else None


def _read_nvcc_release(nvcc: str) -> Version | None:
    match = re.search(r"release (\d+\.\d+)", capture_output([nvcc, "--version"]))
    return parse_version(match[1]) if match else None


def _build_pip_command(install: Install) -> str:
    return f"uv pip install --python {shlex.quote(str(install.python))}"
