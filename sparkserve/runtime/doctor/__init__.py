"""Looks for what would make a start fail. It never uses sudo, and changes nothing."""

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.core.finding import Finding, sort_findings
from sparkserve.core.machine import Machine
from sparkserve.core.options import Options
from sparkserve.core.release import Install
from sparkserve.engines import registry
from sparkserve.engines.installed import find
from sparkserve.hardware import detect
from sparkserve.runtime.doctor import gpu, host, toolchain
from sparkserve.runtime.launch import Launch, build_environment


@dataclass(frozen=True)
class HostCheck:
    name: str
    findings: tuple[Finding, ...]


def examine_machine(
    overrides: Options, entries: Sequence[Options] = (), pinned: Sequence[Install] = ()
) -> list[HostCheck]:
    """Run every check of `doctor`.

    The engines and images that `entries` name count too, unless one path is asked for.
    """
    engine, engine_path = overrides.engine, overrides.engine_path
    try:
        machine, broken = detect.detect_machine(overrides.project.visible_gpus), []
    except SparkserveError as error:
        machine, broken = detect.detect_host(), [HostCheck("driver", (error.finding(),))]
    installs, entries = _find_installs(engine, engine_path, pinned), () if engine_path else entries
    faults: list[Finding] = []
    for path in dict.fromkeys(entry.engine_path for entry in entries if entry.engine_path):
        try:
            installs += [each for each in _find_installs(None, path) if engine in (None, each.engine)]
        except InputError as error:
            faults.append(error.finding("sparkserve.toml: ", "warning"))
    if not any(entry.image for entry in entries):
        faults += toolchain.check_presence(installs)
    return [*broken, *_check_machine(machine, list({each.executable: each for each in installs}.values()), faults)]


def _find_installs(name: str | None, path: Path | None, pinned: Sequence[Install] = ()) -> list[Install]:
    """Return each engine's pinned install, or else its preferred one. Their flags are not read, which takes seconds."""
    engines = [registry.find_engine(name)] if name else registry.load_engines().values()
    pins = {install.engine: install for install in pinned}
    found = (
        find.find_at(each, path) if path else pins.get(each.name) or next(find.list_installs(each), None)
        for each in engines
    )
    installs = [install for install in found if install]
    if path and not installs:
        fix = "See what is found with: sparkserve engine list"
        raise InputError(f"{path} holds no working engine.", fix, code="no-engine")
    return installs


def _check_machine(machine: Machine, installs: list[Install], faults: list[Finding]) -> list[HostCheck]:
    """Run the checks that apply to this machine, in parallel.

    They are generators, so each runs only when its thread reads it.
    """
    checks: dict[str, Iterable[Finding]] = {
        "GPU": gpu.check_presence(machine),
        "engines": faults,
    }
    for install in installs:
        label, env = f"{install.engine} {install.version}", build_environment(install, {})
        if any(name.startswith(f"{label}: ") for name in checks):
            label += f" at {install.executable}"
        if machine.gpus and not install.cpu_only:  # a start needs only some of them, which its plan has judged
            checks[f"{label}: kernels"] = toolchain.check_kernels(machine, install)
        packaging = registry.find_engine(install.engine).packaging
        if packaging and (machine.gpus or install.cpu_only):  # a CUDA build cannot even start with no driver
            checks[f"{label}: build"] = packaging.check(install)
        checks |= {f"{label}: {name}": check for name, check in _list_engine_checks(machine, install, env)}
    compiles = bool(machine.gpus) and (not installs or any(install.python for install in installs))
    checks |= {
        "cache folders": host.check_folders(os.environ, [install.engine for install in installs], compiles),
        "disk": host.check_disk_space(),
        "shared memory": host.check_shared_memory(max(len(machine.gpus), 1)),
        "leftover processes": host.check_leftovers(machine),
        "logout": host.check_logout(),
    }
    if machine.unified:
        checks |= {"swap": host.check_swap(), "page cache": host.check_page_cache(), "clock": gpu.check_clock(machine)}
    if machine.gpus:
        checks["containers"] = gpu.check_containers()
    with ThreadPoolExecutor() as pool:
        return list(map(HostCheck, checks, pool.map(tuple, checks.values())))


def check_launch(launch: Launch, detached: bool) -> list[Finding]:
    """Run only the checks that bear on this launch, and return their findings."""
    plan, env = launch.plan, launch.environment
    machine, install = plan.facts.machine, launch.install
    if not machine.detected:
        return []
    checks = [host.check_leftovers(machine)] if machine.gpus else []
    if install:  # an image brings its own tools and folders
        checks += [host.check_folders(env, [install.engine], bool(machine.gpus and install.python))]
    if install and machine.gpus and not install.python:  # its kernels are all that it needs
        checks += [toolchain.check_kernels(machine, install), *([host.check_logout()] if detached else [])]
    elif install and machine.gpus:
        checks += [check for _, check in _list_engine_checks(machine, install, env)]
        checks += [
            host.check_disk_space(),
            host.check_shared_memory(plan.settings.gpus),
            *([host.check_logout()] if detached else []),
        ]
    if launch.floor_bytes and machine.shares_host_memory:
        checks += [host.check_floor(plan.memory, launch.floor_bytes)]
    if machine.unified:
        checks += [host.check_page_cache(plan.memory.used_bytes)]
    return list(sort_findings(finding for check in checks for finding in check))


def _list_engine_checks(
    machine: Machine, install: Install, env: dict[str, str]
) -> Iterator[tuple[str, Iterator[Finding]]]:
    if not install.python:
        return
    if machine.gpus and not install.cpu_only:
        yield "driver and CUDA build", toolchain.check_cuda_build(machine, install)
        if "flashinfer-python" in install.packages:
            yield "nvcc and ninja", toolchain.check_cuda_compiler(machine, install, env)
    if "flashinfer-python" in install.packages:
        yield "FlashInfer packages", toolchain.check_flashinfer(install, env)
    if registry.find_engine(install.engine).traits.abilities.builds_kernels:
        yield "C compiler and Python headers", toolchain.check_c_compiler(install, env)
