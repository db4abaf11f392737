"""Downloads models at their pinned commits."""

from collections.abc import Sequence
from dataclasses import dataclass

from sparkserve.checkpoint import download, files, outages
from sparkserve.checkpoint.reference import Repo
from sparkserve.checkpoint.verify import integrity
from sparkserve.core.errors import SparkserveError
from sparkserve.core.events import Reporter, report_transfer
from sparkserve.core.finding import Finding
from sparkserve.core.options import Options
from sparkserve.core.project import Project
from sparkserve.library import offline_notes, selection
from sparkserve.library.draft_pins import choose_drafts, name_draft
from sparkserve.library.selection import Outcome, Role, SelectedModel
from sparkserve.resolve import drafts, entries
from sparkserve.resolve.snapshots import pinned, unpinned
from sparkserve.resolve.snapshots.pinned import Resolved
from sparkserve.store import ledger, pins


@dataclass(frozen=True)
class PulledRepo:
    role: Role
    repo: Repo
    snapshot: Resolved
    fetched_bytes: int


@dataclass(frozen=True)
class Pulled:
    repos: tuple[PulledRepo, ...]
    findings: tuple[Finding, ...]


def pull_models(names: Sequence[str], overrides: Options, reporter: Reporter) -> list[Outcome[Pulled]]:
    """By default, every entry; with no entries, all that the lock has."""
    locked = [] if entries.list_names(overrides.project) else pins.load(overrides.project.lock)
    with outages.wait_patiently():
        chosen = choose_drafts(selection.select_models(names, overrides, locked), anew=False)
        return selection.work_on_each(chosen, lambda model: _pull_model(model, reporter))


def fetch_snapshot(snapshot: Resolved, project: Project, reporter: Reporter) -> int:
    """Returns the size of the files that were missing."""
    pinned.remember_commit(snapshot, project)  # first, so that a download that is cut resumes at the same commit
    if missing := files.list_missing(snapshot):
        title, total = f"Downloading {snapshot.label}", download.count_bytes_left(snapshot)
        with ledger.record_download(snapshot, missing), report_transfer(reporter, title, total) as advance:
            download.fetch(snapshot, advance)
    download.record_refs(snapshot, snapshot.asked)
    return sum(snapshot.files[name].size for name in missing)


def _pull_model(model: SelectedModel, reporter: Reporter) -> Pulled:
    options, repos, findings = model.options, [], list(model.notes)
    for role, repo in model.repos.items():
        try:
            snapshot = pinned.complete_listing(pinned.resolve_repo(repo, options), options)
            snapshot = name_draft(model, role, snapshot)
            if unpinned.is_offline(options):
                pinned.require_whole(snapshot)
            repos.append(PulledRepo(role, repo, snapshot, fetch_snapshot(snapshot, options.project, reporter)))
            findings += [*snapshot.notes, *integrity.survey_headers(snapshot).findings]
        except SparkserveError as error:
            if role != "known draft":
                raise
            findings.append(drafts.explain_omission(error))
    return Pulled(tuple(repos), (*findings, *offline_notes.list_engine_downloads(model.model, options)))
