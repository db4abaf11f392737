import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

import click
from msgspec import Struct

from sparkserve.cli import output, parameters
from sparkserve.cli.output import Result
from sparkserve.core.presets import Preset
from sparkserve.launchfiles import import_
from sparkserve.launchfiles.import_entry import ImportedEntry


class _Entry(Struct):
    name: str
    entry: Mapping[str, object]
    not_carried: Sequence[str]
    presets: Mapping[str, Preset]


class _Report(Struct):
    path: Path
    models: list[_Entry]


@click.command("import")
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--name", metavar="NAME", help="Of several servers in FILE, the one to add. For the only one, its name.")
@parameters.as_json
def command(file: Path, name: str | None) -> Result[object]:
    """Add what FILE launches to sparkserve.toml, and name whatever cannot be carried over. Nothing is run.

    FILE is a script, pasted text, a Dockerfile, a Compose file, a systemd unit, a Kubernetes manifest, an engine's YAML
    config, a llama-swap config, or an eugr or sparkrun recipe.
    """
    project = parameters.find_project()
    imported, path = import_.import_file(file, name, project), project.config
    entries = [_Entry(each.name, each.values, each.lost, each.presets) for each in imported.entries]
    lines = [_describe_entry(each, path) for each in imported.entries]
    return Result(_Report(path, entries), map(output.sanitize, lines), imported.findings)


def _describe_entry(entry: ImportedEntry, path: Path) -> str:
    presets = f", with presets for {', '.join(entry.presets)}" if entry.presets else ""
    word = shlex.quote(entry.name) if "model" in entry.values else "--serve"
    return f"{entry.name} is in {path}{presets}. See its plan with: sparkserve plan {word}"
