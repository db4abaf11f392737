from typing import Any

import click

from sparkserve.checkpoint import integrity
from sparkserve.checkpoint.reference import Repo
from sparkserve.cli import fetching, options, output, several
from sparkserve.cli.several import Report
from sparkserve.core.errors import SparkserveError
from sparkserve.core.units import size
from sparkserve.resolve import downloads, drafts, entries, pinned, subjects
from sparkserve.resolve.models import is_offline
from sparkserve.resolve.options import Options
from sparkserve.resolve.subjects import Role, Subject
from sparkserve.store import pins


@click.command("pull")
@options.models
@options.planning
@options.as_json
def command(models: tuple[str, ...], **values: Any) -> int:
    """Download each MODEL and its draft as pinned, so that it starts with no network. By default, every entry."""
    locked = [] if entries.names() else pins.load(pins.lock_path())
    return several.run(subjects.chosen(models, values, locked), _pull)


def _pull(subject: Subject) -> Report:
    report = Report({"repos": []})
    for role, repo in subject.repos.items():
        try:
            _fetch(role, repo, subject.options, report)
        except SparkserveError as error:
            if role != "known draft":
                raise
            report.findings += [drafts.left_out(error)]
    report.findings += downloads.by_engine(subject.model, subject.options)
    report.exit_code = int(any(finding.level == "error" for finding in report.findings))
    return report


def _fetch(role: Role, repo: Repo, chosen: Options, report: Report) -> None:
    snapshot = pinned.listed(pinned.of_repo(repo, chosen), chosen)
    if is_offline(chosen):
        pinned.require_whole(snapshot)
    fetched, total = fetching.fetch(snapshot), sum(file.size for file in snapshot.files.values())
    place = {"repo": str(repo), "role": role, "commit": snapshot.commit, "folder": str(snapshot.folder)}
    report.fields["repos"].append(place | {"bytes": total, "fetched_bytes": fetched})
    report.lines.append(output.plain(f"{snapshot.label} is {'now' if fetched else 'already'} cached ({size(total)})."))
    report.findings += [*snapshot.notes, *integrity.survey(snapshot).findings]
