"""Downloads models at their pinned commits."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from sparkserve.checkpoint import download, files, outages
from sparkserve.checkpoint.reference import Repo
from sparkserve.checkpoint.verify import integrity
from sparkserve.core.errors import SparkserveError
from sparkserve.core.events import Reporter, report_transfer
from sparkserve.core.finding import Finding
from sparkserve.core.options import Options
from sparkserve.core.plan import Plan
from sparkserve.core.project import Project
from sparkserve.library import selection
from sparkserve.library.draft_pins import choose_drafts, name_draft
from sparkserve.library.selection import Outcome, Role, SelectedModel
from sparkserve.resolve import drafts, entries, plans
from sparkserve.resolve.snapshots import pinned, quants, unpinned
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
    """Download the named models: by default every entry, or with no entries all that the lock has."""
    locked = [] if entries.list_names(overrides.project) else pins.load(overrides.project.lock)
    with outages.wait_patiently():
        chosen = choose_drafts(selection.select_models(names, overrides, locked), anew=False)
        return selection.work_on_each(chosen, lambda model: _pull_model(model, reporter))


def fetch_snapshot(
    snapshot: Resolved, project: Project, reporter: Reporter, meanwhile: download.Meanwhile | None = None
) -> int:
    """Download a snapshot's missing files, and return their size."""
    pinned.remember_commit(snapshot, project)  # first, so that a download that is cut resumes at the same commit
    if missing := files.list_missing(snapshot):
        title, total = f"Downloading {snapshot.label}", download.count_bytes_left(snapshot)
        with ledger.record_download(snapshot, missing), report_transfer(reporter, title, total) as advance:
            download.fetch(snapshot, advance, meanwhile)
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
            findings += [] if snapshot.pinned else quants.list_notes(snapshot)
            findings += [*snapshot.notes, *integrity.survey_headers(snapshot).findings]
        except SparkserveError as error:
            if role != "known draft":
                raise
            findings.append(drafts.explain_omission(error))
    return Pulled(tuple(repos), (*findings, *_list_engine_downloads(model.model, options)))


def _list_engine_downloads(model: str, options: Options) -> list[Finding]:
    """Return notes on what the engine of a cached model fetches by itself as it starts."""
    try:
        return list(_list_download_notes(plans.plan_model(model, replace(options, offline=True)).plan))
    except SparkserveError as error:
        return [error.finding("It cannot be planned here. ", "warning")]


def _list_download_notes(plan: Plan) -> Iterator[Finding]:
    facts, env = plan.facts, {**os.environ, **plan.env}
    install, packages = facts.release.install, facts.release.packages
    if not facts.engine.traits.abilities.builds_kernels:
        return
    if facts.machine.gpus and "flashinfer" in packages and not (install and "flashinfer-cubin" in packages):
        tool = install.executable.with_name("flashinfer") if install else "flashinfer"
        message = f"{facts.engine_label} downloads FlashInfer's cubins when it first needs them."
        fix = f"Before going offline, install the matching flashinfer-cubin package or run: {tool} download-cubin"
        yield Finding("note", "engine-downloads", message, fix)
    # oss-harmony has the vocabulary built in; openai-harmony downloads it.
    has_vocabulary = "oss-harmony" in packages or env.get("TIKTOKEN_ENCODINGS_BASE")
    if facts.checkpoint.model_type == "gpt_oss" and not has_vocabulary:
        message = f"{facts.engine_label} may download gpt-oss's vocabulary as it starts; that is not in the repo."
        fix = (
            "Before going offline, save https://openaipublic.blob.core.windows.net/encodings/o200k_base.tiktoken "
            "in a folder, and set TIKTOKEN_ENCODINGS_BASE to that folder in the model's env."
        )
        yield Finding("note", "engine-downloads", message, fix)
