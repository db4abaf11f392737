"""Chooses the trained draft that is pinned and fetched along with a model."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from sparkserve.catalog import profiles
from sparkserve.checkpoint import read, reference
from sparkserve.checkpoint.reference import Repo
from sparkserve.core.checkpoint import Snapshot
from sparkserve.core.errors import SparkserveError
from sparkserve.core.planned import IDLE
from sparkserve.library.selection import Role, SelectedModel
from sparkserve.planning import draft_catalogue, draft_choice
from sparkserve.resolve import known_drafts, machines, plans
from sparkserve.resolve.snapshots import pinned, unpinned
from sparkserve.resolve.snapshots.pinned import Resolved
from sparkserve.store import pins


def choose_drafts(subjects: Sequence[SelectedModel], *, anew: bool) -> list[SelectedModel]:
    """Entries that name the same repo share its pin, so one that takes no draft must not erase another's."""
    chosen = [_choose_draft(subject, anew) for subject in subjects]
    drafts = {each.repos.get("model"): each.known_draft for each in chosen if "known draft" in each.repos}
    return [replace(each, known_draft=drafts.get(each.repos.get("model"), each.known_draft)) for each in chosen]


def name_draft(subject: SelectedModel, role: Role, snapshot: Resolved) -> Resolved:
    """So that the model's pin names its draft."""
    return replace(snapshot, draft=subject.known_draft) if role == "model" else snapshot


def _choose_draft(subject: SelectedModel, anew: bool) -> SelectedModel:
    """With the draft that a plan for an idle machine takes. A pinned model keeps what it has, unless `anew` is set."""
    repo = subject.repos.get("model")
    if not subject.is_draft_open or (repo and pins.find(repo, subject.options.project.lock) and not anew):
        return subject
    # Whatever is wrong with the model itself is reported by the work on it.
    with contextlib.suppress(SparkserveError):
        return _plan_for_draft(subject, anew)
    return subject


def _plan_for_draft(subject: SelectedModel, anew: bool) -> SelectedModel:
    options, rulebook, repo = subject.options, profiles.load_rulebook(), subject.repos.get("model")
    machine = machines.describe_machine(options, IDLE)
    if not machine.gpus:  # there is nothing to judge a draft for, unless an entry names this very repo
        named = draft_catalogue.list_named_targets(rulebook, repo.id) if repo else []
        return _set_draft(subject, named[0].drafts[0].repo) if named else subject
    checkpoint = read.read_checkpoint(_find_unpinned(subject, anew), rulebook.config_defaults)
    plan = plans.plan_checkpoint(checkpoint, options, IDLE, machine, rulebook)
    if chosen := known_drafts.name_chosen(plan, options):
        return _set_draft(subject, chosen)
    notes = tuple(each for each in plan.findings if each.code == draft_choice.LEFT_OUT)
    return subject if subject.known_draft else replace(subject, notes=notes)


def _find_unpinned(subject: SelectedModel, anew: bool) -> Snapshot:
    """The commit that is about to be pinned, as if it had no pin yet."""
    repo, options = subject.repos.get("model"), subject.options
    if repo and anew and not unpinned.is_offline(options):
        return unpinned.fetch_upstream(repo, options)
    return pinned.find_snapshot(subject.model, options)


def _set_draft(subject: SelectedModel, name: str) -> SelectedModel:
    repo = reference.parse(name, subject.options.project.folder)
    repos = {**subject.repos, "known draft": repo} if isinstance(repo, Repo) else subject.repos
    return replace(subject, repos=repos, known_draft=name)
