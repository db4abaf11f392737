from typing import Any

import click

from sparkserve.checkpoint.verify.checks import verify_snapshot
from sparkserve.cli import output, parameters
from sparkserve.cli.terminal import TerminalReporter
from sparkserve.cli.views.sections import Section, describe_error, show_sections
from sparkserve.core.errors import SparkserveError
from sparkserve.resolve import entries
from sparkserve.resolve.snapshots import lookups

_CHECKS = {"structure": "shards, sizes and index", "hashes": "hashes", "scales": "scales"}


@click.command("verify")
@parameters.models
@click.option("--hash", "hashes", is_flag=True, help="Read every file, and compare it with its pinned hash.")
@click.option("--scales", "read_scales", is_flag=True, help="Read the scale tensors, to find NaN and all-zero ones.")
@parameters.offline
@parameters.as_json
def command(models: tuple[str, ...], offline: bool, **depth: Any) -> int:
    """Check the files of each MODEL for damage and for the faults of a bad export. By default, of every entry.

    It exits with 1 if it finds an error. The network is never used.
    """
    if len(models) == 1:
        section = _verify_model(models[0], **depth)
        output.print_result(section.fields, section.lines, section.findings)
        return section.exit_code
    sections = {}
    for name in entries.choose_names(models):
        try:
            sections[name] = _verify_model(name, **depth)
        except SparkserveError as error:
            sections[name] = describe_error(name, error, {"intact": False})
    return show_sections(sections, Section({"intact": all(section.fields["intact"] for section in sections.values())}))


def _verify_model(name: str, *, hashes: bool, read_scales: bool) -> Section:
    snapshot = lookups.find_on_disk(name)
    found = verify_snapshot(snapshot, TerminalReporter(), hashes=hashes, read_scales=read_scales)
    title = f"{name} ({snapshot.label})" if entries.find_entry(name) and name != snapshot.label else snapshot.label
    outcome = f"{title} {'is intact' if found.is_intact else 'has faults'}."
    line = output.sanitize(f"{outcome} Checked: {'; '.join(_CHECKS[check] for check in found.results)}.")
    fields = {"model": snapshot.name, "commit": snapshot.commit, "intact": found.is_intact, "checked": [*found.results]}
    return Section(fields, [line], found.findings, 0 if found.is_intact else 1)
