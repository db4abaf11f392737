from typing import Any

import click
from msgspec import Struct

from sparkserve.checkpoint.verify.checks import verify_snapshot
from sparkserve.cli import output, parameters
from sparkserve.cli.output import Result
from sparkserve.cli.views.sections import describe_error, join_results
from sparkserve.cli.views.terminal import TerminalReporter
from sparkserve.core.errors import SparkserveError
from sparkserve.core.project import Project
from sparkserve.resolve import entries
from sparkserve.resolve.snapshots import lookups
from sparkserve.store import config

_CHECKS = {"structure": "shards, sizes and index", "hashes": "hashes", "scales": "scales"}


class _Summary(Struct):
    intact: bool


class _Report(Struct):
    model: str
    commit: str | None
    intact: bool
    checked: list[str]


@click.command("verify")
@parameters.models
@click.option("--hash", "hashes", is_flag=True, help="Read every file, and compare it with its pinned hash.")
@click.option("--scales", "read_scales", is_flag=True, help="Read the scale tensors, to find NaN and all-zero ones.")
@parameters.offline
@parameters.as_json
def command(models: tuple[str, ...], offline: bool, **depth: Any) -> Result[object]:
    """Check the files of each MODEL for damage and for the faults of a bad export. By default, of every entry.

    It exits with 1 if it finds an error. The network is never used.
    """
    project = parameters.find_project()
    if len(models) == 1:
        return _verify_model(models[0], project, **depth)
    results: dict[str, Result[_Report | _Summary]] = {}
    for name in entries.choose_names(models, project):
        try:
            results[name] = _verify_model(name, project, **depth)
        except SparkserveError as error:
            results[name] = describe_error(name, error, _Summary(False))
    return join_results(results, Result(_Summary(all(result.data.intact for result in results.values()))))


def _verify_model(name: str, project: Project, *, hashes: bool, read_scales: bool) -> Result[_Report]:
    snapshot = lookups.find_on_disk(name, project)
    found = verify_snapshot(snapshot, TerminalReporter(), hashes=hashes, read_scales=read_scales)
    is_entry = entries.find_entry(name, config.load(project), project)
    title = f"{name} ({snapshot.label})" if is_entry and name != snapshot.label else snapshot.label
    outcome = f"{title} {'is intact' if found.is_intact else 'has faults'}."
    line = output.sanitize(f"{outcome} Checked: {'; '.join(_CHECKS[check] for check in found.results)}.")
    report = _Report(snapshot.name, snapshot.commit, found.is_intact, [*found.results])
    return Result(report, [line], found.findings, 0 if found.is_intact else 1)
