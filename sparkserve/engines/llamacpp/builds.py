"""Recognises a build of llama.cpp: its release, and whether it is for CUDA."""

import contextlib
import os
import re
import subprocess
from pathlib import Path

from sparkserve import disk
from sparkserve.core.packaging import Packaging
from sparkserve.core.release import Install, label_build

NAME, PROGRAM = "llama.cpp", "llama-server"
# A build's number counts the commits in its checkout, so a shallow clone or an archive gives a small one.
_FIRST_SERVER = 3000
_UNKNOWN = "b0"


class LlamaBuilds(Packaging):
    def describe(self, executable: Path) -> Install | None:
        if record := next((executable.parents[1] / "conda-meta").glob(f"{NAME}-*.json"), None):
            _, number, variant = record.stem.rsplit("-", 2)  # the program calls itself version 1
            release, has_cuda = f"b{number}", variant.startswith("cuda")
        elif release := read_release(said := _ask_version(executable)):
            has_cuda = "cuda" in said.lower() or bool(find_library(executable, "ggml-cuda"))
        else:
            return None
        return Install(NAME, label_build(release, cpu=not has_cuda), executable, None, executable, {})


def read_release(said: str) -> str:
    """Return the release in the output of `--version`, or "" if that is not llama.cpp's."""
    if not (match := re.search(r"(?m)^version: (?:\S+ \(build )?b?(\d{1,9})\b(?!\.)", said)):
        return ""
    return f"b{match[1]}" if int(match[1]) >= _FIRST_SERVER else _UNKNOWN


def find_library(executable: Path, name: str) -> Path | None:
    """Return one of a build's shared libraries, which lie beside its programs or in its lib folder."""
    top = executable.parents[1]
    folders = executable.parent, top / "lib", top / "lib64"
    return next((path for folder in folders for path in sorted(folder.glob(f"lib{name}.so*"))), None)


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


def _ask_version(executable: Path) -> str:
    with contextlib.suppress(OSError):
        # The release is compiled into a library, which a new build may change while the program stays.
        paths = filter(None, (executable, find_library(executable, "llama-common")))
        key = [(str(path), path.stat().st_mtime_ns) for path in paths]
        return disk.cache_result("versions", key, str, lambda: run_program(executable, "--version"))
    return ""
