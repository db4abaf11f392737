"""Builds an engine's environment, with uv unless the engine has its own packaging."""

import contextlib
import itertools
import os
import re
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from sparkserve import disk
from sparkserve.core.build import Shortfall
from sparkserve.core.engine import Engine
from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.core.machine import Machine
from sparkserve.core.release import Install, parse_version
from sparkserve.engines.installed import find, flashinfer, programs, releases, staging

Say = Callable[[str], None]

PYTHON = "3.12"
_CUDA_BUILDS = ((13, 0), (12, 9), (12, 8), (12, 6))  # of torch


class _UvFailed(Exception):
    pass


class _CannotRun(Exception):
    def __init__(self, shortfall: Shortfall) -> None:
        self.shortfall = shortfall


def choose_torch_build(machine: Machine) -> str | None:
    """Return the newest build of torch that the driver runs, or None if PyPI's own, for CUDA 13, will do."""
    if not machine.gpus:
        return "cpu"
    driver = parse_version(machine.cuda or "13.0")
    major, minor = next((build for build in _CUDA_BUILDS if build <= driver), _CUDA_BUILDS[-1])
    return None if major == 13 else f"cu{major}{minor}"


def list_default_versions(engine: Engine, machine: Machine) -> list[str]:
    """Return the newest release that runs on the machine, and then the one to take if that cannot be had."""
    return list(itertools.islice(releases.list_runnable(engine, machine), 2)) or [releases.find_newest(engine)]


def check_version(engine: Engine, version: str) -> str:
    """Return a release's name as the engine spells it, or refuse what cannot be one."""
    release = engine.spell_release(version)
    if not re.fullmatch(rf"{engine.release_prefix}\d[\w.+]*", release, re.ASCII):
        fix = f"Give one such as {engine.name}=={releases.find_newest(engine)}."
        raise InputError(f"{version!r} is not a version.", fix)
    return release


def install_engine(engine: Engine, version: str | None, machine: Machine, say: Say) -> Install:
    """Install a release. A named one may have kernels that the driver cannot run; the default one may not."""
    version = version and check_version(engine, version)
    if engine.packaging:
        return programs.install_program(engine, engine.packaging, version, machine, say)
    versions = [version] if version else list_default_versions(engine, machine)
    return _install_first(engine, versions, machine, say, all_kernels=not version)


def _install_first(engine: Engine, versions: list[str], machine: Machine, say: Say, *, all_kernels: bool) -> Install:
    """Install the first of these versions that can be had and that the driver runs.

    With `all_kernels` the driver must run every kernel, and otherwise only the basic ones.
    """
    version, *fallbacks = versions
    try:
        return _install_release(engine, version, machine, say, all_kernels=all_kernels)
    except _CannotRun as error:
        message = error.shortfall.explain(f"{engine.title} {version}", machine)
        if fallbacks:
            say(f"{message} So taking {fallbacks[0]}")
            return _install_first(engine, fallbacks, machine, say, all_kernels=all_kernels)
        runnable = next((each for each in releases.list_runnable(engine, machine) if each != version), None)
        raise SparkserveError(message, error.shortfall.advise(engine.name, runnable), code="driver-too-old") from None
    except (_UvFailed, OSError) as error:
        if fallbacks and "No solution found" in str(error):
            say(f"the index lacks what {engine.title} {version} needs, so taking {fallbacks[0]}")
            return _install_first(engine, fallbacks, machine, say, all_kernels=all_kernels)
        older = [each for each in releases.list_versions(engine) if parse_version(each) < parse_version(version)]
        other = f", or take an older release: sparkserve engine install {engine.name}=={older[-1]}" if older else "."
        message = f"Could not install {engine.title} {version}; nothing of it was kept.\n{error}"
        raise SparkserveError(message, f"Check the version, network and disk{other}", code="install") from None


def install_tool(target: Path, label: str, requirement: str, machine: Machine, say: Say) -> None:
    """Build an environment for a package that needs torch and is no engine. Call it under the target's lock."""
    try:
        with staging.stage_folder(target) as folder:
            _make_environment(folder, label, [requirement], choose_torch_build(machine), say)
    except (_UvFailed, OSError) as error:
        message = f"Could not install {label}; nothing of it was kept.\n{error}"
        raise SparkserveError(message, "Check the network and the disk.", code="install") from None


def add_packages(install: Install, names: Sequence[str]) -> None:
    try:
        _run_uv("pip", "install", "--python", str(install.python), *names)
    except (_UvFailed, OSError) as error:
        message = f"Could not install {', '.join(names)} beside {install.engine} {install.version}.\n{error}"
        raise SparkserveError(message, "Check the network and the disk.", code="install") from None


def build_uv_environment() -> dict[str, str]:
    """Return the variables that make uv trust the system's certificates and follow pip's index setting."""
    env = {"UV_SYSTEM_CERTS": "1", "UV_HTTP_TIMEOUT": "180"}
    env |= {"UV_DEFAULT_INDEX": os.environ["PIP_INDEX_URL"]} if "PIP_INDEX_URL" in os.environ else {}
    return env | dict(os.environ)


def _install_release(engine: Engine, version: str, machine: Machine, say: Say, *, all_kernels: bool) -> Install:
    def require_driver(shortfall: Shortfall | None) -> None:
        if shortfall and (all_kernels or shortfall.is_total):
            raise _CannotRun(shortfall)

    target = find.locate_own_install(engine, version, machine)
    with disk.hold_lock(target, lambda: say("waiting for another install of the same release")):
        if existing := find.find_at(engine, target, find.OWN):
            return existing
        require_driver(releases.describe_version(engine, version).build.find_shortfall(machine))
        with staging.stage_folder(target) as folder:
            # The index may serve another build than the one in our table, or a release that has none.
            fresh = _EnvironmentBuilder(engine, machine, folder, say).run(version)
            require_driver(releases.find_shortfall(engine, fresh, machine))
    built = find.find_at(engine, target, find.OWN)
    assert built
    return built


@dataclass(frozen=True)
class _EnvironmentBuilder:
    """Builds one engine's environment in a folder."""

    engine: Engine
    machine: Machine
    folder: Path
    say: Say

    def run(self, version: str) -> Install:
        """Make the environment, and install this release of the engine in it."""
        torch, label = choose_torch_build(self.machine), f"{self.engine.title} {version}"
        packages = [f"{self.engine.requirement}=={version}", *self.engine.extra_packages]
        _make_environment(self.folder, label, packages, torch, self.say)
        if (kernels := self._describe().packages.get("flashinfer-python")) and self.machine.gpus:
            self._add_kernels(kernels, f"{flashinfer.INDEX}/{torch or 'cu130'}")
        return self._describe()

    def _describe(self) -> Install:
        if not (built := find.find_at(self.engine, self.folder)):
            raise _UvFailed(f"the install finished, but it holds no working {self.engine.name}")
        return built

    def _add_kernels(self, version: str, index: str) -> None:
        """Install FlashInfer's prebuilt kernels, which spare the first start its compilers. It works without them."""
        self._add_if_found(flashinfer.CUBINS, version, flashinfer.INDEX)
        self._add_if_found(flashinfer.CACHE, version, index)
        built = self._describe()
        # The cache package depends on the kernels of every GPU, so only those of this machine's are taken.
        offered = flashinfer.list_offered_providers(built)
        for sm in sorted({gpu.sm for gpu in self.machine.gpus}):
            if provider := flashinfer.choose_provider(offered, sm):
                self._add_if_found(provider, built.packages[flashinfer.CACHE], index)
            elif offered:
                self.say(f"FlashInfer has no prebuilt kernels for sm_{sm}, and will compile them at first use")

    def _add_if_found(self, name: str, version: str, index: str) -> None:
        """Install a kernel package from the user's own folder of wheels, or else from FlashInfer's page for it."""
        self.say(f"installing {name} {version}")
        # Of these names FlashInfer holds only the cubins' on PyPI. Anyone could publish the others there.
        own = [] if name == flashinfer.CUBINS else ["--no-index"]
        for where in (own, ["--no-index", "--find-links", f"{index}/{name}/"]):
            with contextlib.suppress(_UvFailed):
                _install(self.folder, f"{name}=={version}", "--no-deps", *where)
                return
        self.say(f"{name} {version} cannot be had; FlashInfer will fetch or compile at first use")


def _make_environment(folder: Path, label: str, packages: list[str], torch: str | None, say: Say) -> None:
    say("making the environment")
    try:
        # uv's own Python has the headers that Triton needs, and DGX OS's has not.
        _run_uv("venv", "--relocatable", "--managed-python", "--python", PYTHON, str(folder))
    except _UvFailed:
        say("making the environment from this Python, since uv's own cannot be had")
        _run_uv("venv", "--relocatable", "--clear", "--python", sys.executable, str(folder))
    say(f"installing {label} (several GB) and compiling its bytecode")
    _add_with_torch(folder, packages, torch)


def _add_with_torch(folder: Path, packages: list[str], torch: str | None, *more: str) -> None:
    """Install packages that need torch, and retry with pre-releases or with PyPI's torch where that can help."""
    try:
        _install(folder, *packages, "--compile-bytecode", *more, *(["--torch-backend", torch] if torch else []))
    except _UvFailed as error:
        if "pre-release" in str(error) and not more:  # some SGLang releases depend on one
            _add_with_torch(folder, packages, torch, "--prerelease=allow")
        elif torch == "cpu":  # PyPI's torch is larger, but runs on a CPU too
            _add_with_torch(folder, packages, None, *more)
        else:
            raise


def _install(folder: Path, *words: str) -> None:
    _run_uv("pip", "install", "--python", str(folder), *words)


def _run_uv(*words: str) -> None:
    import uv

    # It runs away from the working folder, whose project settings are not meant for an engine.
    command = [uv.find_uv_bin(), *words]
    done = subprocess.run(
        command, env=build_uv_environment(), cwd="/", capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        lines = re.sub(r"://[^/@\s]+@", "://", done.stderr).strip().splitlines()  # without an index's password
        verdict = [line for line in lines[:-12] if "No solution found" in line]
        raise _UvFailed("\n".join([*verdict, *lines[-12:]]))
