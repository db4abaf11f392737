"""Plans with the best draft of the catalogue that can be checked and fits, or else tells of it."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace

from sparkserve.checkpoint import files, reference
from sparkserve.checkpoint.reference import Repo
from sparkserve.core.checkpoint import Checkpoint, Snapshot
from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.core.finding import Finding
from sparkserve.core.options import Options
from sparkserve.core.plan import Facts, Plan, Request
from sparkserve.core.project import Project
from sparkserve.core.rules import KnownDraft, Rulebook
from sparkserve.core.units import size
from sparkserve.planning import draft_catalogue, draft_choice, rules
from sparkserve.resolve import drafts
from sparkserve.resolve.snapshots import pinned, unpinned
from sparkserve.resolve.snapshots.pinned import Resolved
from sparkserve.store import pins

_MOST_RELATIVES = 3


def plan_with_known_draft(
    facts: Facts, request: Request, options: Options, plan: Callable[[Facts, Sequence[Finding]], Plan]
) -> Plan:
    """Plan with the first trained draft that fits, or else with a note on the best one. `plan` takes the notes."""
    is_served = facts.engine.weight_format == "safetensors"  # as the catalogue's drafts are
    if not is_served or not draft_choice.is_open(facts, request) or request.given.settings.load_format == "dummy":
        return plan(facts, [])
    repos, snapshot = draft_catalogue.list_drafts(facts), facts.checkpoint.snapshot
    if isinstance(snapshot, Resolved) and snapshot.pinned:
        if not (held := find_held(snapshot.asked, facts.rulebook, options.project)) and repos:
            return plan(facts, [_explain_pinned(snapshot, repos[0])])
        if held and not draft_catalogue.suits_plan(facts, held):
            return plan(facts, [])
        repos = [held] if held else []
    refused, unread = list[Finding](), list[Finding]()
    for repo in repos:
        try:
            draft = _read_draft(repo, facts, options)
        except SparkserveError as error:
            unread.append(_explain_unread(repo, error))
            continue
        made = plan(drafts.add_draft(facts, draft), [*_announce_download(draft), *list_notes(draft.snapshot)])
        if made.draft:
            return made
        refused += [each for each in made.findings if each.code == draft_choice.LEFT_OUT]
    return plan(facts, [*refused[:1], *unread[:1]] if repos else _tell_of_others(facts))


def find_held(model: Repo, rulebook: Rulebook, project: Project) -> str | None:
    """Return the draft that a model was pinned with."""
    if not (pin := pins.find(model, project.lock)):
        return None
    # Pins of the first release name no draft. It knew drafts only by the model's repo, and pinned each on its own.
    named = (draft.repo for each in draft_catalogue.list_named_targets(rulebook, model.id) for draft in each.drafts)
    return pin.draft or next((repo for repo in named if _is_pinned(repo, project)), None)


def get_chosen(plan: Plan, options: Options) -> Checkpoint | None:
    """Return the separate draft of a plan, if sparkserve chose it."""
    return None if options.draft or plan.given.settings.speculation else plan.draft


def name_chosen(plan: Plan, options: Options) -> str:
    """Name the separate draft that sparkserve chose, for the model's pin. The name is empty if it chose none."""
    if not (draft := get_chosen(plan, options)):
        return ""
    return str(draft.snapshot.asked if isinstance(draft.snapshot, Resolved) else draft.snapshot.folder)


def _is_pinned(name: str, project: Project) -> bool:
    return isinstance(repo := reference.parse(name, project.folder), Repo) and pins.find(repo, project.lock) is not None


def _read_draft(name: str, facts: Facts, options: Options) -> Checkpoint:
    """Read a draft of the catalogue without waiting for the Hub, since nobody asked for the draft."""
    repo, model = reference.parse(name, options.project.folder), facts.checkpoint.snapshot
    if isinstance(repo, Repo) and (not (here := pinned.find_known(repo, options.project)) or files.list_missing(here)):
        # A model that is cached at a fixed commit calls the Hub only for a draft that was pinned with it.
        is_pinned_too = isinstance(model, Resolved) and model.draft and here and here.pinned
        if unpinned.is_offline(options) or (pinned.is_settled(model) and not is_pinned_too):
            raise InputError("It is not in the cache.", "")
        if not pinned.glance_at_head(repo):
            raise InputError("It is not in the cache, and the Hub did not give it.", "")
        return pinned.load_checkpoint(name, options, facts.rulebook)
    return pinned.load_checkpoint(name, replace(options, offline=True), facts.rulebook)


def list_notes(snapshot: Snapshot) -> list[Finding]:
    """Return what was noticed while a snapshot's commit was looked up."""
    return list(snapshot.notes) if isinstance(snapshot, Resolved) else []


def _announce_download(draft: Checkpoint) -> list[Finding]:
    snapshot = draft.snapshot
    if not (missing := files.list_missing(snapshot)):
        return []
    amount = size(sum(snapshot.files[name].size for name in missing))
    message = f"A start will download the trained draft {snapshot.label} ({amount}), and pin it."
    return [Finding("note", "draft-download", message, "To go without it, add: --draft off")]


def _explain_unread(repo: str, error: SparkserveError) -> Finding:
    return draft_choice.explain_omission(repo, error.message, f"With a network, turn it on with: --draft {repo}")


def _explain_pinned(model: Resolved, repo: str) -> Finding:
    update = shlex.join(["sparkserve", "pin", "--update", str(model.asked)])
    fix = f"For one start, add --draft {repo}. To keep it, run: {update}"
    return draft_choice.explain_omission(repo, f"{model.asked} was pinned without it.", fix)


def _explain_unusable(facts: Facts, draft: KnownDraft) -> Finding:
    unmet = {key: value for key, value in draft.when.items() if not rules.meets_conditions(facts, {key: value})}
    wanted = " and ".join(f"the {key} {value}" for key, value in unmet.items())
    why = f"It is for {wanted}." if wanted else f"{facts.engine_label} has no {draft.method} speculation."
    return draft_choice.explain_omission(draft.repo, why, f"Where it suits, turn it on with: --draft {draft.repo}")


def _tell_of_others(facts: Facts) -> list[Finding]:
    """Mention drafts that this plan cannot use: the model's own, or else those of models with its shape."""
    if draft := draft_catalogue.find_unusable(facts):
        return [_explain_unusable(facts, draft)]
    if not (relatives := list(draft_catalogue.list_relatives(facts).items())[:_MOST_RELATIVES]):
        return []
    offers = "; ".join(f"{draft} for {model}" for model, draft in relatives)
    message = f"A draft was trained for a model of this shape: {offers}. By its name, this is another model."
    fix = (
        f"If it is a copy, add: --draft {relatives[0][1]}. "
        "For a base model or a fine-tune the draft changes no answer, but guesses worse and may slow it down."
    )
    return [Finding("note", "related-draft", message, fix)]
