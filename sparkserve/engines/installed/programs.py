"""Installs an engine that is not a Python package, through its own packaging."""

import platform
from collections.abc import Callable

from sparkserve import disk
from sparkserve.core.engine import Engine
from sparkserve.core.errors import SparkserveError
from sparkserve.core.machine import Machine
from sparkserve.core.packaging import Installer, Packaging
from sparkserve.core.release import Install, parse_version
from sparkserve.engines.installed import find, releases, staging

Say = Callable[[str], None]


def install_program(engine: Engine, packaging: Packaging, wanted: str | None, machine: Machine, say: Say) -> Install:
    """Install a release: by default the newest known one that has a build for the machine, or else the newest."""
    wanted = wanted and wanted.partition("+")[0]
    usual = wanted or next(reversed(releases.list_versions(engine)), None)
    if usual and (existing := find.find_at(engine, find.locate_own_install(engine, usual, machine), find.OWN)):
        return existing
    try:
        say(f"looking for builds of {engine.title}")
        offered = packaging.list_offers(machine)
        release = _choose_release(engine, list(offered), wanted, machine)
        if usual and release != usual:
            say(f"{usual} has no build for {_describe_machine(machine)}, so taking {release}")
        return _install_release(engine, release, offered[release], machine, say)
    except OSError as error:
        message = f"Could not install {engine.title}; nothing of it was kept.\n{error}"
        raise SparkserveError(message, _advise(engine, str(error)), code="install") from None


def _choose_release(engine: Engine, offered: list[str], wanted: str | None, machine: Machine) -> str:
    known = releases.list_versions(engine)
    if wanted in offered or (offered and not wanted):
        return wanted or next((each for each in offered if each in known), offered[0])
    label = f"{engine.title} {wanted}" if wanted else engine.title
    message = f"No build of {label} can be had for {_describe_machine(machine)}."
    own_way = f"put your own {engine.program} on PATH, or use --image."
    if not (wanted and offered):
        fix = f"Update the driver, or {own_way}" if machine.gpus else f"Instead, {own_way}"
        raise SparkserveError(message, fix, code="install")
    number = parse_version(wanted)[0]
    nearest = sorted(sorted(offered, key=lambda each: abs(parse_version(each)[0] - number))[:4], key=parse_version)
    raise SparkserveError(message, f"The nearest are {', '.join(nearest)}. Take one, or {own_way}", code="install")


def _install_release(engine: Engine, release: str, install: Installer, machine: Machine, say: Say) -> Install:
    target = find.locate_own_install(engine, release, machine)
    with disk.hold_lock(target, lambda: say("waiting for another install of the same release")):
        if not find.find_at(engine, target):
            with staging.stage_folder(target) as folder:
                say(f"installing {engine.title} {release} for {'CUDA' if machine.gpus else 'the CPU'}")
                install(folder, target, say)
                if not (fresh := find.find_at(engine, folder)):
                    raise OSError(f"the install finished, but it holds no working {engine.program}")
                for fault in releases.check_driver(engine, releases.describe_build(engine, fresh), machine, "error"):
                    raise SparkserveError(fault.message, fault.fix, code=fault.code)
    built = find.find_at(engine, target, find.OWN)
    assert built
    return built


def _describe_machine(machine: Machine) -> str:
    gpu = f"sm_{machine.sm} and a driver for CUDA {machine.cuda}" if machine.gpus else "no NVIDIA GPU"
    return f"{platform.machine()} with {gpu}"


def _advise(engine: Engine, said: str) -> str:
    if "No space left" in said or "quota exceeded" in said:
        return f"Free 2 GiB under {find.locate_own_folder()} (see: sparkserve prune), or point XDG_DATA_HOME elsewhere."
    if "certificate" in said:
        return "Point SSL_CERT_FILE at a file that holds your network's certificate authority."
    return f"Check the network, HTTPS_PROXY and SSL_CERT_FILE, or put your own {engine.program} on PATH."
