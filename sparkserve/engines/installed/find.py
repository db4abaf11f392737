"""Finds installed engines and their versions, without importing them."""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from sparkserve import disk
from sparkserve.core.engine import Engine
from sparkserve.core.machine import Machine
from sparkserve.core.release import Install, label_build, parse_version

OWN = "sparkserve engine install"
_PROBE_SECONDS = 5
_recent_probes: dict[tuple[Path, str, str | None], tuple[float, str | None, list[str]]] = {}
# find_spec locates a top-level package without running it. The working folder is dropped from the path first.
_PROBE = """
import importlib.util, json, sys
sys.path[:] = [entry for entry in sys.path if entry]
spec = importlib.util.find_spec(sys.argv[1])
print(json.dumps([spec and spec.origin, sys.path]))
"""


def locate_own_folder() -> Path:
    """Return the folder in which sparkserve installs engines."""
    return disk.locate_data_folder() / "engines"


def locate_own_install(engine: Engine, version: str, machine: Machine) -> Path:
    """Return the folder that sparkserve installs a release in. A program's builds for CPU and GPU lie side by side."""
    release = label_build(version.partition("+")[0], cpu=not machine.gpus) if engine.packaging else version
    return locate_own_folder() / f"{engine.name}-{release}"


def make_own_pattern(engine: Engine) -> str:
    """Return the glob for the names of those folders."""
    return f"{engine.name}-{engine.release_prefix}[0-9]*"


def list_installs(engine: Engine) -> Iterator[Install]:
    """Yield each install of an engine on this machine, the preferred one first."""
    seen = set()
    for place, found_by in _list_places(engine):
        if (install := find_at(engine, place, found_by)) and install.package not in seen:
            seen.add(install.package)
            yield install


def find_at(engine: Engine, place: Path, found_by: str | None = None) -> Install | None:
    """Return the engine's install at a path, or None.

    The path may be an environment's folder, its bin folder, its Python or the engine's executable. With no `found_by`,
    the user named it, so even a wrapper script is asked for its version.
    """
    place = Path(os.path.expanduser(place)).absolute()
    folder = next((path for path in (place / "bin", place) if path.is_dir()), place.parent)
    names_another = place.is_file() and not place.name.startswith((engine.program, "python"))
    executable = place if place.is_file() and place.name.startswith(engine.program) else folder / engine.program
    if names_another or not place.exists() or not executable.is_file():
        return None
    executable = executable.resolve() if executable.is_symlink() else executable  # as pipx and uv link them
    if engine.packaging:
        install = engine.packaging.describe(executable)
        return install and replace(install, found_by=found_by or "--engine-path")
    python = _find_interpreter(executable)
    origin, search_path = _probe_python(python, engine.name) if python else (None, [])
    packages = _list_distributions(search_path)
    version = packages.get(engine.name) or packages.get(f"{engine.name}-cpu")
    if not version and not found_by:
        version = _ask_version(executable)
    if not python or not version or not version[0].isdigit() or not all(name in packages for name in engine.companions):
        return None
    package = Path(origin).parent if origin else executable
    return Install(engine.name, version, executable, python, package, packages, found_by or "--engine-path")


def list_packages(python: Path, package: str) -> dict[str, str]:
    """Return the version of each package that a Python has, or nothing if it cannot import this one."""
    origin, search_path = _probe_python(python, package)
    return _list_distributions(search_path) if origin else {}


def _list_places(engine: Engine) -> Iterator[tuple[Path, str]]:
    """Yield each path where the engine may be installed, with how it was found, in order of preference."""
    for prefix in filter(None, (os.environ.get("VIRTUAL_ENV"), os.environ.get("CONDA_PREFIX"), sys.prefix)):
        yield Path(prefix), "the active environment"
    for folder in filter(None, os.get_exec_path()):
        if found := shutil.which(engine.program, path=folder):
            yield Path(found), "PATH"
    own = locate_own_folder().glob(make_own_pattern(engine))
    for path in sorted(own, key=lambda path: parse_version(path.name.rpartition("-")[2]), reverse=True):
        yield path, OWN


def _find_interpreter(executable: Path) -> Path | None:
    """Return the Python that a console script runs under."""
    try:
        with executable.open("rb") as file:
            first = os.fsdecode(file.readline(1024))
        words = shlex.split(first[2:]) if first.startswith("#!") else []
    except (OSError, ValueError):
        return None
    beside = [str(executable.with_name(name)) for name in ("python", "python3")]
    # The engine is started with its own folder first on PATH, so `env python3` looks there first.
    named = [word for word in words if "python" in Path(word).name]
    candidates = [*(word for word in named if "/" in word), *beside, *named, sys.executable]
    return next((Path(found) for word in candidates if (found := shutil.which(word))), None)


def _probe_python(python: Path, package: str) -> tuple[str | None, list[str]]:
    """Return where a package is, and the Python's sys.path. A find is reused briefly, since each plan asks."""
    key = python, package, os.environ.get("PYTHONPATH")
    when, origin, search_path = _recent_probes.get(key, (0.0, None, []))
    if not (origin and time.monotonic() - when < _PROBE_SECONDS and Path(origin).exists()):
        origin, search_path = _ask_python(python, package)
        _recent_probes[key] = time.monotonic(), origin, search_path
    return origin, list(search_path)


def _ask_python(python: Path, package: str) -> tuple[str | None, list[str]]:
    """Ask a Python where a package is, and for its sys.path, without importing the package."""
    try:
        done = subprocess.run([python, "-c", _PROBE, package], capture_output=True, text=True, timeout=30, cwd="/")
        origin, search_path = json.loads(done.stdout.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        return None, []
    return origin, search_path


def _ask_version(executable: Path) -> str | None:
    """Return the version that `--version` prints, for a wrapper script whose environment we cannot see.

    It takes seconds, so the answer is cached.
    """

    def ask() -> str:
        command = [str(executable), "--version"]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=120, check=True)
        return str(re.findall(r"(?m)(?:^|\s)v?(\d+\.\d+[\w.+]*)\s*$", done.stdout.decode(errors="replace"))[-1])

    with contextlib.suppress(OSError, subprocess.SubprocessError, IndexError):
        return disk.cache_result("versions", (str(executable), executable.stat().st_mtime_ns), str, ask)
    return None


def _list_distributions(search_path: list[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for folder in search_path:
        for path in sorted(Path(folder).glob("*.dist-info")):
            name, _, version = path.stem.partition("-")
            found.setdefault(re.sub(r"[_.]+", "-", name).lower(), version)
    return found
