"""Looks for what would make a start fail. It never uses sudo, and changes nothing."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from sparkserve.core.finding import Finding, by_weight
from sparkserve.core.machine import Machine
from sparkserve.core.release import Install
from sparkserve.runtime.doctor import gpu, host, toolchain
from sparkserve.runtime.launch import Launch, environment_for


@dataclass(frozen=True)
class Check:
    name: str
    findings: tuple[Finding, ...]


def everything(machine: Machine, installs: list[Install]) -> list[Check]:
    """The checks that apply to this machine. They are generators, so each runs only when its thread reads it."""
    checks: dict[str, Iterable[Finding]] = {"GPU": gpu.presence(machine), "engines": toolchain.presence(installs)}
    for install in installs:
        label, env = f"{install.engine} {install.version}", environment_for(install, {})
        checks |= {f"{label}: {name}": check for name, check in _of_engine(machine, install, env)}
    checks |= {
        "cache folders": host.folders(os.environ, [install.engine for install in installs], bool(machine.gpus)),
        "disk": host.disk_space(),
        "shared memory": host.shared_memory(max(len(machine.gpus), 1)),
        "leftover processes": host.leftovers(machine),
        "logout": host.logout(),
    }
    if machine.unified:
        checks |= {"swap": host.swap(), "page cache": host.page_cache(), "clock": gpu.clock(machine)}
    if machine.gpus:
        checks["containers"] = gpu.containers()
    with ThreadPoolExecutor() as pool:
        return list(map(Check, checks, pool.map(tuple, checks.values())))


def for_launch(launch: Launch, detached: bool) -> list[Finding]:
    """Only what bears on this launch."""
    plan, env = launch.plan, launch.environment
    machine, install = plan.facts.machine, launch.install
    if not machine.detected:
        return []
    checks = [host.leftovers(machine)] if machine.gpus else []
    if install:  # an image brings its own tools and folders
        checks += [host.folders(env, [install.engine], bool(machine.gpus))]
    if install and machine.gpus:
        checks += [check for _, check in _of_engine(machine, install, env)]
        checks += [host.disk_space(), host.shared_memory(plan.settings.gpus), *([host.logout()] if detached else [])]
    if launch.floor_bytes and machine.shares_host_memory:
        checks += [host.floor(plan.memory, launch.floor_bytes)]
    if machine.unified:
        checks += [host.page_cache(plan.memory.used_bytes)]
    return list(by_weight(finding for check in checks for finding in check))


def _of_engine(machine: Machine, install: Install, env: dict[str, str]) -> Iterator[tuple[str, Iterator[Finding]]]:
    if machine.gpus and not install.cpu_only:
        yield "driver and CUDA build", toolchain.cuda_build(machine, install)
        if "flashinfer-python" in install.packages:
            yield "nvcc and ninja", toolchain.cuda_compiler(machine, install, env)
    if "flashinfer-python" in install.packages:
        yield "FlashInfer packages", toolchain.flashinfer(install, env)
    if install.engine != "transformers":  # it compiles nothing
        yield "C compiler and Python headers", toolchain.c_compiler(install, env)
