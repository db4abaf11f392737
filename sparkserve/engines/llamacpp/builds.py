"""Recognises a build of llama.cpp, and installs conda-forge's."""

import contextlib
import functools
import os
import platform
import re
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from sparkserve import disk
from sparkserve.core.build import Build
from sparkserve.core.finding import Finding
from sparkserve.core.machine import Machine
from sparkserve.core.packaging import ImageTag, Installer, Packaging
from sparkserve.core.release import Install, label_build
from sparkserve.core.table import Table
from sparkserve.engines.installed import binaries, conda
from sparkserve.engines.llamacpp import conda_builds, image_names

NAME, PROGRAM = "llama.cpp", "llama-server"
# A build's number counts the commits in its checkout, so a shallow clone or an archive gives a small one.
_FIRST_SERVER = 3000
_UNKNOWN = "b0"
_HAS_AVX = "print(library.ggml_cpu_has_avx())"  # as it was compiled; a build for every processor has no such library


class LlamaBuilds(Packaging):
    image_programs = (image_names.SERVER, PROGRAM)

    def describe(self, executable: Path) -> Install | None:
        if record := _find_conda_record(executable):  # that program calls itself version 1
            release, has_cuda = f"b{record[1]}", record[2].startswith("cuda")
        elif release := read_release(said := _ask_version(executable)):
            has_cuda = "cuda" in said.lower() or bool(find_library(executable, "ggml-cuda"))
        else:
            return None
        return Install(NAME, label_build(release, cpu=not has_cuda), executable, None, executable, {})

    def scan(self, install: Install) -> Build:
        library = find_library(install.executable, "ggml-cuda")
        return binaries.scan_kernels(library) if library else Build()

    def list_offers(self, machine: Machine) -> Mapping[str, Installer]:
        variants = conda_builds.choose_variants(conda.list_builds(NAME), machine)
        cuda = (machine.cuda or "13.0") if machine.gpus else None
        specs = {f"b{number}": f"{NAME} =={number} {variant}_*" for number, variant in variants.items()}
        return {release: functools.partial(conda.create_environment, spec, cuda) for release, spec in specs.items()}

    def check(self, install: Install) -> list[Finding]:
        try:
            run_program(install.executable, "--version")
        except OSError as error:
            fix = f"Mend or remove it. For another build, run: sparkserve engine install {NAME}"
            return [Finding("error", "no-engine", f"{install.executable} does not run: {error}", fix)]
        if platform.machine() == "x86_64" and ask_library(install.executable, "ggml-cpu", _HAS_AVX) == ["0"]:
            message = f"This build of {NAME} uses no AVX, which slows the layers and experts that run on the CPU."
            fix = "For those, use its makers' image, or put your own build on PATH."
            return [Finding("note", "slow-build", message, fix)]
        return []

    def read_image(self, image: str) -> ImageTag | None:
        return image_names.read_name(image)

    def choose_image(self, machine: Machine, release: str | None) -> str:
        return image_names.choose_name(machine, release)

    def probe(self, ask: Callable[[str], str]) -> Table | None:
        from sparkserve.engines.llamacpp.help_text import read_help

        release = read_release(ask("--version"))
        return read_help(ask("--help"), release) if release else None


def read_release(said: str) -> str:
    """Return the release in the output of `--version`, or "" if that is not llama.cpp's."""
    if not (match := re.search(r"(?m)^version: (?:\S+ \(build )?b?(\d{1,9})\b(?!\.)", said)):
        return ""
    return f"b{match[1]}" if int(match[1]) >= _FIRST_SERVER else _UNKNOWN


def find_library(executable: Path, name: str) -> Path | None:
    """Return one of a build's shared libraries, which lie beside its programs or in its lib folder."""
    top = executable.parent.parent
    folders = executable.parent, top / "lib", top / "lib64"
    return next((path for folder in folders for path in sorted(folder.glob(f"lib{name}.so*"))), None)


def ask_library(executable: Path, name: str, code: str) -> list[str]:
    """Run Python code on one of a build's libraries, in another process. Return the words that it prints, if any."""
    if library := find_library(executable, name):
        script = f"import ctypes, sys\nlibrary = ctypes.CDLL(sys.argv[1])\n{code}"
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            command = [sys.executable, "-I", "-S", "-c", script, str(library)]
            return subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout.split()
    return []


def run_program(executable: Path, flag: str) -> str:
    """Return all that llama-server prints for a flag. Raise OSError if it fails."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}  # a bad one stops it
    try:
        done = subprocess.run([executable, flag], stdin=subprocess.DEVNULL, capture_output=True, env=env, timeout=60)
    except subprocess.TimeoutExpired:
        raise OSError(f"{executable.name} {flag} gave no answer") from None
    said = (done.stderr + done.stdout).decode(errors="replace")
    if done.returncode:
        raise OSError(said.strip()[-400:] or f"{executable.name} {flag} ended with code {done.returncode}")
    return said


def _find_conda_record(executable: Path) -> re.Match[str] | None:
    """Match the name of the record of the conda package that an executable is from: its number, and its variant."""
    names = (path.stem for path in (executable.parent.parent / "conda-meta").glob(f"{NAME}-*.json"))
    matches = (re.fullmatch(r".*-(\d{1,9})-(\w+)", name) for name in names if executable.parent.name == "bin")
    return next(filter(None, matches), None)


def _ask_version(executable: Path) -> str:
    with contextlib.suppress(OSError):
        # The release is compiled into a library, which a new build may change while the program stays.
        paths = filter(None, (executable, find_library(executable, "llama-common")))
        key = [(str(path), path.stat().st_mtime_ns) for path in paths]
        return disk.cache_result("versions", key, str, lambda: run_program(executable, "--version"))
    return ""
