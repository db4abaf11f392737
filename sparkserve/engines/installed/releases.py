"""Gives an engine release its table: read from the installed source, shipped, or the nearest shipped one."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path

from sparkserve import disk
from sparkserve.catalog import profiles
from sparkserve.core.build import Build, Shortfall
from sparkserve.core.engine import Engine
from sparkserve.core.errors import InputError
from sparkserve.core.finding import Finding, Level
from sparkserve.core.machine import Machine
from sparkserve.core.release import Install, Release, is_source_build, parse_version
from sparkserve.core.table import Table
from sparkserve.engines import registry
from sparkserve.engines.installed import binaries

_FEWEST_FLAGS = 0.5  # of the nearest table's; fewer means that the source has a shape that we cannot read


def list_versions(engine: Engine) -> list[str]:
    """List the engine's releases that have a table, the oldest first."""
    return sorted(profiles.list_table_paths(engine.name), key=parse_version)


def find_newest(engine: Engine) -> str:
    if not (versions := list_versions(engine)):
        raise InputError(f"No release of {engine.title} is known.", "Install it, or give --engine-version.")
    return versions[-1]


def list_runnable(engine: Engine, machine: Machine) -> Iterator[str]:
    """Yield the releases with a table whose every kernel runs on the machine's GPU and driver, the newest first."""
    versions = reversed(list_versions(engine))
    return (each for each in versions if not load_table(engine, each).build.find_shortfall(machine))


def choose_default(engine: Engine, machine: Machine) -> str:
    """Return the newest release that runs on the machine. If none does, the newest, whose plans say what is lacking."""
    return next(list_runnable(engine, machine), None) or find_newest(engine)


def choose_image_default(engine: Engine, machine: Machine) -> str:
    """Return the newest release built with a CUDA that the driver has, which NVIDIA's container runtime may demand."""
    runnable, driver = list_runnable(engine, machine), machine.cuda_version
    admitted = (each for each in runnable if not driver or load_table(engine, each).build.cuda <= driver)
    return next(admitted, None) or choose_default(engine, machine)


def describe_build(engine: Engine, install: Install) -> Release:
    """Return an install's release with what its libraries hold, or if none can be seen, with what its wheel does."""
    release = describe_version(engine, install.version)
    scanned = engine.packaging.scan(install) if engine.packaging else binaries.scan_package(install.package)
    return release if scanned == Build() else replace(release, build=scanned, build_known=True)


def find_shortfall(engine: Engine, install: Install, machine: Machine) -> Shortfall | None:
    """Return what the machine's driver is known not to run of an install."""
    release = describe_build(engine, install)
    return release.build.find_shortfall(machine) if release.build_known else None


def check_driver(engine: Engine, release: Release, machine: Machine, level: Level) -> Iterator[Finding]:
    """Yield a finding, with the release to take instead, if the driver cannot run all of a release's kernels."""
    if release.build_known and (shortfall := release.build.find_shortfall(machine)):
        # A program has several builds of each release, so its tables do not tell which one runs.
        fix = shortfall.advise(engine.name, None if engine.packaging else next(list_runnable(engine, machine), None))
        yield Finding(level, "driver-too-old", shortfall.explain(f"{engine.title} {release.version}", machine), fix)
    elif engine.packaging and (lacking := [gpu.sm for gpu in machine.gpus if release.build.lacks_gpu(gpu.sm)]):
        message = f"This build of {engine.title} {release.version} has no code for sm_{lacking[0]}."
        yield Finding(level, "no-kernel-image", message, "Give --engine-path or --image a build for this GPU.")


def load_table(engine: Engine, version: str) -> Table:
    path = profiles.list_table_paths(engine.name)[version]
    stat = path.stat()
    return _cache_table(engine, (str(path), stat.st_size, stat.st_mtime_ns), lambda: profiles.read_table(path))


def describe_version(engine: Engine, version: str) -> Release:
    """Return the Release for a version that need not be installed, with the nearest shipped table."""
    base, versions = parse_version(version), list_versions(engine)
    if not versions:
        return Release(version, base, Table(engine.name, version), exact=False, packages=engine.usual_packages)
    if is_source_build(version):
        base = parse_version(versions[-1])
    nearest = next((each for each in reversed(versions) if parse_version(each) <= base), versions[0])
    exact = parse_version(nearest) == base and not is_source_build(version)
    table = load_table(engine, nearest)
    # A later release needs at least the driver that an earlier one does, unless it was built for another CUDA.
    build = table.build if parse_version(nearest) <= base and "+cu" not in version else Build()
    return Release(version, base, table, exact, engine.usual_packages, build=build, build_known=version == nearest)


def load_newest_table(engine: Engine) -> Table:
    """Return the engine's newest table, for reading flags before a release is chosen. With none, an empty one."""
    return describe_version(engine, (list_versions(engine) or ["0"])[-1]).table


def describe_install(engine: Engine, install: Install) -> Release:
    release = describe_source(engine, install.version, install.package)
    built = describe_build(engine, install)
    release = replace(release, build=built.build, build_known=built.build_known)
    return replace(release, packages=list_libraries(install.packages), install=install)


def list_libraries(distributions: Collection[str]) -> frozenset[str]:
    """Return the distributions' names, plus the library behind each NAME-python, which is what rules ask for."""
    return frozenset({*distributions, *(name.partition("-")[0] for name in distributions if name.endswith("-python"))})


def describe_source(engine: Engine, version: str, package: Path) -> Release:
    """Return a Release with the table read from its own source, or with a shipped one if that cannot be read."""
    return describe_table(engine, version, _extract_table(engine, package, version))


def describe_table(engine: Engine, version: str, table: Table | None) -> Release:
    """Return a Release with the table that was read from it, or with a shipped one if too little was read."""
    release = describe_version(engine, version)
    if table is None or len(table.flags) < _FEWEST_FLAGS * len(release.table.flags):
        return release
    if is_source_build(version) and (tables := [load_table(engine, each) for each in list_versions(engine)]):
        closest = min(tables, key=lambda candidate: len(candidate.flags.keys() ^ table.flags.keys()))
        return replace(release, base=parse_version(closest.release), table=table, exact=False)
    if release.base > parse_version((list_versions(engine) or ["0"])[-1]):
        # A release that is newer than any we have read may have moved the code that shows a behaviour.
        return replace(release, table=replace(table, behaviours=None), exact=True)
    return replace(release, table=table, exact=True)


def list_library_model_types(release: Release) -> tuple[str, ...]:
    """List the model types of the transformers library that a release runs with, or else of the newest we know."""
    library = registry.find_engine("transformers")
    if (install := release.install) and (version := install.packages.get("transformers")):
        table = _extract_table(library, install.package.with_name("transformers"), version)
        if table and table.model_types:
            return table.model_types
    return load_table(library, find_newest(library)).model_types


def _extract_table(engine: Engine, package: Path, version: str) -> Table | None:
    with contextlib.suppress(ValueError, OSError, SyntaxError, RecursionError):
        # Editing a checkout or replacing a file touches the folder that holds it.
        paths = (package, *package.iterdir()) if package.is_dir() else (package, package.parent)
        changed = max(path.stat().st_mtime_ns for path in paths if path.name != "__pycache__")
        return _cache_table(engine, (str(package), version, changed), lambda: engine.extract(package, version))
    return None


def _cache_table(engine: Engine, key: object, read: Callable[[], Table]) -> Table:
    return replace(disk.cache_result("tables", key, Table, read), loose_suffix=engine.traits.flags.loose_suffix)
