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


def choose_drafts(models: Sequence[SelectedModel], *, anew: bool) -> list[SelectedModel]:
    """Return the models, each with the trained draft that its pin is to name.

    Entries that name the same repo share its pin, so one that takes no draft must not erase another's.
    """
    chosen = [_choose_draft(selected, anew) for selected in models]
    drafts = {each.repos.get("model"): each.known_draft for each in chosen if "known draft" in each.repos}
    return [replace(each, known_draft=drafts.get(each.repos.get("model"), each.known_draft)) for each in chosen]


def name_draft(selected: SelectedModel, role: Role, snapshot: Resolved) -> Resolved:
    """Return the snapshot with the model's draft set, so that its pin names that draft."""
    return replace(snapshot, draft=selected.known_draft) if role == "model" else snapshot


def _choose_draft(selected: SelectedModel, anew: bool) -> SelectedModel:
    """Give a model the draft that a plan for an idle machine takes. A pinned one keeps its own, unless `anew`."""
    repo = selected.repos.get("model")
    if not selected.is_draft_open or (repo and pins.find(repo, selected.options.project.lock) and not anew):
        return selected
    # Whatever is wrong with the model itself is reported by the work on it.
    with contextlib.suppress(SparkserveError):
        return _plan_for_draft(selected, anew)
    return selected


def _plan_for_draft(selected: SelectedModel, anew: bool) -> SelectedModel:
    options, rulebook, repo = selected.options, profiles.load_rulebook(), selected.repos.get("model")
    machine = machines.describe_machine(options, IDLE)
    if not machine.gpus:  # there is nothing to judge a draft for, unless an entry names this very repo
        named = draft_catalogue.list_named_targets(rulebook, repo.id) if repo else []
        return _set_draft(selected, named[0].drafts[0].repo) if named else selected
    checkpoint = read.read_checkpoint(_find_unpinned(selected, anew), rulebook.config_defaults)
    plan = plans.plan_checkpoint(checkpoint, options, IDLE, machine, rulebook)
    if chosen := known_drafts.name_chosen(plan, options):
        return _set_draft(selected, chosen)
    notes = tuple(each for each in plan.findings if each.code == draft_choice.LEFT_OUT)
    return selected if selected.known_draft else replace(selected, notes=notes)


def _find_unpinned(selected: SelectedModel, anew: bool) -> Snapshot:
    """Return the snapshot that is about to be pinned, as if it had no pin yet."""
    repo, options = selected.repos.get("model"), selected.options
    if repo and anew and not unpinned.is_offline(options):
        return pinned.fetch_upstream(repo, options)
    return pinned.find_snapshot(selected.model, options)


def _set_draft(selected: SelectedModel, name: str) -> SelectedModel:
    repo = reference.parse(name, selected.options.project.folder)
    repos = {**selected.repos, "known draft": repo} if isinstance(repo, Repo) else selected.repos
    return replace(selected, repos=repos, known_draft=name)
