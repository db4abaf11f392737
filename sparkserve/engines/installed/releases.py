"""Gives an engine release its table: read from the installed source, shipped, or the nearest shipped one."""

import contextlib
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

from sparkserve import disk
from sparkserve.catalog import profiles
from sparkserve.core.engine import Engine
from sparkserve.core.errors import InputError
from sparkserve.core.release import Install, Release, is_source_build, parse_version
from sparkserve.core.table import Table
from sparkserve.engines import registry

_FEWEST_FLAGS = 0.5  # of the nearest table's; fewer means that the source has a shape that we cannot read


def list_versions(engine: Engine) -> list[str]:
    """The releases that have a table, the oldest first."""
    return sorted(profiles.list_table_paths(engine.name), key=parse_version)


def find_newest(engine: Engine) -> str:
    if not (versions := list_versions(engine)):
        raise InputError(f"No release of {engine.title} is known.", "Install it, or give --engine-version.")
    return versions[-1]


def load_table(engine: Engine, version: str) -> Table:
    path = profiles.list_table_paths(engine.name)[version]
    stat = path.stat()
    return _cache_table(engine, (str(path), stat.st_size, stat.st_mtime_ns), lambda: profiles.read_table(path))


def describe_version(engine: Engine, version: str) -> Release:
    """A release that need not be installed."""
    base, versions = parse_version(version), list_versions(engine)
    if not versions:
        return Release(version, base, Table(engine.name, version), exact=False, packages=engine.usual_packages)
    if is_source_build(version):
        base = parse_version(versions[-1])
    nearest = next((each for each in reversed(versions) if parse_version(each) <= base), versions[0])
    exact = parse_version(nearest) == base and not is_source_build(version)
    return Release(version, base, load_table(engine, nearest), exact, engine.usual_packages)


def load_newest_table(engine: Engine) -> Table:
    """For reading flags before a release has been chosen. It is empty for an engine that has no table."""
    return describe_version(engine, (list_versions(engine) or ["0"])[-1]).table


def describe_install(engine: Engine, install: Install) -> Release:
    release = describe_source(engine, install.version, install.package)
    return replace(release, packages=list_libraries(install.packages), install=install)


def list_libraries(distributions: Collection[str]) -> frozenset[str]:
    """Rules ask for a library, whichever of its distributions is there."""
    return frozenset({*distributions, *(name.partition("-")[0] for name in distributions if name.endswith("-python"))})


def describe_source(engine: Engine, version: str, package: Path) -> Release:
    """Judge a build by what it really accepts, falling back on the shipped tables."""
    release = describe_version(engine, version)
    table = _extract_table(engine, package, version)
    if table is None or len(table.flags) < _FEWEST_FLAGS * len(release.table.flags):
        return release
    if is_source_build(version) and (tables := [load_table(engine, each) for each in list_versions(engine)]):
        likest = min(tables, key=lambda candidate: len(candidate.flags.keys() ^ table.flags.keys()))
        return replace(release, base=parse_version(likest.release), table=table, exact=False)
    if release.base > parse_version((list_versions(engine) or ["0"])[-1]):
        # A release that is newer than any we have read may have moved the code that shows a behaviour.
        return replace(release, table=replace(table, behaviours=None), exact=True)
    return replace(release, table=table, exact=True)


def list_library_model_types(release: Release) -> tuple[str, ...]:
    """The model types of the transformers library that a release runs with, or else of the newest that we know."""
    library = registry.find_engine("transformers")
    if (install := release.install) and (version := install.packages.get("transformers")):
        table = _extract_table(library, install.package.with_name("transformers"), version)
        if table and table.model_types:
            return table.model_types
    return load_table(library, find_newest(library)).model_types


def _extract_table(engine: Engine, package: Path, version: str) -> Table | None:
    with contextlib.suppress(ValueError, OSError, SyntaxError, RecursionError):
        # Editing a checkout or replacing a file touches the folder that holds it.
        changed = max(path.stat().st_mtime_ns for path in (package, *package.iterdir()) if path.name != "__pycache__")
        return _cache_table(engine, (str(package), version, changed), lambda: engine.extract(package, version))
    return None


def _cache_table(engine: Engine, key: object, read: Callable[[], Table]) -> Table:
    return replace(disk.cache_result("tables", key, Table, read), loose_suffix=engine.traits.flags.loose_suffix)
