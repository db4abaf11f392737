"""Sets pins, and judges a newer revision before a pin moves to it."""

import contextlib
import functools
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sparkserve.catalog import profiles
from sparkserve.checkpoint import adapter, diff, download, files, read
from sparkserve.checkpoint.reference import Repo
from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.core.finding import Finding
from sparkserve.core.options import Options
from sparkserve.core.plan import Plan
from sparkserve.core.planned import IDLE
from sparkserve.core.project import Project
from sparkserve.library import draft_pins, selection
from sparkserve.library.pin_moves import list_losses, list_next_steps
from sparkserve.library.selection import Outcome, Role, SelectedModel
from sparkserve.resolve import drafts, entries, machines, pinned_engines, plans
from sparkserve.resolve.snapshots import pinned, quants, unpinned
from sparkserve.resolve.snapshots.pinned import Resolved
from sparkserve.store import ledger, pins

_LOSS = "smaller-plan"


@dataclass(frozen=True)
class Step:
    """The commit that one repo is at, and the one that it would move to."""

    role: Role
    repo: Repo
    old: Resolved | None
    new: Resolved
    may_move: bool  # otherwise nobody looked for a newer commit
    changes: diff.Diff | None = None  # None if it stays, or if the old commit can no longer be read

    @property
    def moves(self) -> bool:
        return self.old is not None and self.old.commit != self.new.commit


@dataclass(frozen=True)
class Update:
    subject: SelectedModel
    steps: tuple[Step, ...]
    plans: Mapping[str, Plan]  # after the move, by the name of each model that it affects
    findings: tuple[Finding, ...]
    saved_to: Path | None = None

    @property
    def losses(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.code == _LOSS]

    @property
    def is_safe(self) -> bool:
        sound = all(finding.level != "error" for finding in self.findings)
        return sound and all(plan.verdict != "no" for plan in self.plans.values())


@dataclass(frozen=True)
class Pinning:
    outcomes: Sequence[Outcome[Update]]
    path: Path
    engines: Mapping[str, str]  # the releases that were newly pinned, by the engine's name
    findings: Sequence[Finding] = ()  # why no pin moved


def find_updates(names: Sequence[str], overrides: Options) -> list[Outcome[Update]]:
    """Return what would change if each model moved to the Hub's commit. By default, every entry and pin."""
    movable = pins.list_movable(overrides.project.lock) + pins.list_movable(pins.locate_remembered())
    return _prepare_updates(selection.select_models(names, overrides, movable), overrides, move=True)


def pin_models(
    names: Sequence[str],
    overrides: Options,
    *,
    move: bool,
    force: bool,
    confirm: Callable[[Sequence[Update]], bool] | None,
) -> Pinning:
    """Pin each where `up` would serve it; with `move`, at the Hub's commit or the one typed after its name.

    A move that is not safe is not saved, unless it is forced. `confirm` is asked about those that cost something.
    If there are any, and nobody to ask, no pin is saved.
    """
    project = overrides.project
    locked = pins.list_movable(project.lock)
    others = [] if entries.list_names(project) else locked or pins.list_movable(pins.locate_remembered())
    models = selection.select_models(names, overrides, others)
    outcomes = _prepare_updates(models, overrides if move else Options(project=project), move=move)
    path = _locate_pins(move, project)
    costly = {each.name: each.result for each in outcomes if each.result and each.result.is_safe and each.result.losses}
    if costly and not confirm:
        message = f"No pin was moved, since the plan of {' and '.join(costly)} would be worse."
        return Pinning(outcomes, path, {}, [Finding("error", "needs-yes", message, "To accept that, add --yes.")])
    if costly and confirm and not confirm([*costly.values()]):
        declined = SparkserveError("The pin stays where it was.", "", code="declined")
        outcomes = [Outcome(each.name, error=declined) if each.name in costly else each for each in outcomes]
    updates = {each.name: each.result for each in outcomes if each.result and (each.result.is_safe or force)}
    changes = {pins.make_key(step.repo): step.new.pin for update in updates.values() for step in update.steps}
    after = pins.save(path, changes, move=move) if changes else {}
    for step in (step for update in updates.values() for step in update.steps):
        download.protect_snapshot(step.new)
        if path != project.lock:
            ledger.note_pin_user(pins.make_key(step.repo), project.lock)
    outcomes = [_mark_as_saved(updates[each.name], after, path) if each.name in updates else each for each in outcomes]
    if len(outcomes) == 1 and outcomes[0].error:
        raise outcomes[0].error
    done = {each.name for each in outcomes if not each.error and (not each.result or each.result.saved_to)}
    engines = _lock_engines([each for each in models if each.name in done], path, project)
    return Pinning(outcomes, path, engines)


def _lock_engines(models: Sequence[SelectedModel], path: Path, project: Project) -> dict[str, str]:
    if path != project.lock or all(pinned_engines.names_release(each.options) for each in models):
        return {}
    machine = machines.describe_machine(Options(project=project))
    return {name: pin.release for name, pin in pinned_engines.lock_releases(machine, project).items()}


def _locate_pins(move: bool, project: Project) -> Path:
    """Return the file to write to. With no config and no lock, a remembered pin moves in place."""
    path = project.lock
    return pins.locate_remembered() if move and not path.exists() and not project.config.exists() else path


def _mark_as_saved(update: Update, saved: Mapping[str, pins.Pin], path: Path) -> Outcome[Update]:
    name = update.subject.name
    for step in update.steps:
        key = pins.make_key(step.repo)
        if saved[key].commit != step.new.commit:
            message, fix = (
                f"{key} is already pinned at {saved[key].commit[:7]}.",
                f"To move it, run: sparkserve pin --update {name}",
            )
            return Outcome(name, error=InputError(message, fix, code="already-pinned"))
    return Outcome(name, replace(update, saved_to=path, findings=tuple(_list_findings_after_move(update))))


def _list_findings_after_move(update: Update) -> Iterator[Finding]:
    name = update.subject.name.partition("@")[0]
    moved = {step.role: (step.old, step.new) for step in update.steps if step.old and step.moves}
    back = (
        shlex.join(["sparkserve", "pin", "--update", f"{name}@{moved['model'][0].commit[:7]}"])
        if "model" in moved
        else ""
    )
    for finding in update.findings:
        yield replace(finding, fix=f"The way back is: {back}") if finding.code == _LOSS and back else finding
    for old, new in moved.values():
        yield from list_next_steps(name, old, new)


def _prepare_updates(models: Sequence[SelectedModel], overrides: Options, *, move: bool) -> list[Outcome[Update]]:
    all_entries = functools.cache(lambda: selection.select_entries(overrides))
    models = draft_pins.choose_drafts(models, anew=move)
    return selection.work_on_each(models, lambda selected: _prepare_update(selected, all_entries, move))


def _prepare_update(selected: SelectedModel, list_entries: Callable[[], list[SelectedModel]], move: bool) -> Update:
    steps: list[Step] = []
    findings = list(selected.notes)
    names_commit = "@" in selected.name and selected.name not in entries.list_names(
        selected.options.project
    )  # then the draft stays where it is
    for role, repo in selected.repos.items():
        try:
            steps.append(_prepare_step(selected, role, repo, move and (role == "model" or not names_commit)))
        except SparkserveError as error:
            if role != "known draft":
                raise
            findings.append(drafts.explain_omission(error))
    for step in steps:
        findings += [] if step.new.pinned else quants.list_notes(step.new)
        findings += [*step.new.notes, *(step.changes.new.findings if step.changes else ())]
    moves = {pins.make_key(step.repo): step.new for step in steps if move and (step.moves or not step.old)}
    held = replace(selected, name=selected.name.partition("@")[0], repos={step.role: step.repo for step in steps})
    affected = _list_affected(held if names_commit else selected, moves, list_entries()) if moves else []
    made = {each.name: _plan_at_commits(each, moves) for each in affected}
    if olds := {pins.make_key(step.repo): step.old for step in steps if move and step.old and step.moves}:
        findings += [finding for each in affected for finding in _find_losses(each, olds, made[each.name])]
    return Update(selected, tuple(steps), made, tuple(findings))


def _prepare_step(selected: SelectedModel, role: Role, repo: Repo, move: bool) -> Step:
    options, defaults = selected.options, profiles.load_rulebook().config_defaults
    new = pinned.complete_listing(_find_latest(repo, options) if move else pinned.resolve_repo(repo, options), options)
    new = draft_pins.name_draft(selected, role, new)
    if selection.is_adapter(role):
        adapter.read_adapter(role, new)  # only a sound adapter is pinned
        return Step(role, repo, pinned.find_known(repo, options.project), new, move)
    if new.from_cache:
        read.read_checkpoint(new, defaults)  # the size of a truncated file must not become the pinned one
    if role == "model" and repo.is_at(new.commit):
        repo = _find_held_name(selected, repo, new.commit)
    step = Step(role, repo, pinned.find_known(repo, options.project), new, move)
    if move and step.old and step.moves and not (unpinned.is_offline(options) and files.list_missing(step.old)):
        with contextlib.suppress(InputError):
            return replace(step, changes=diff.compare(step.old, new, defaults))
    return step


def _find_latest(repo: Repo, options: Options) -> Resolved:
    if (found := pinned.find_known(repo, options.project)) and repo.is_at(found.commit):
        return found
    if unpinned.is_offline(options):
        fix = "Run this with a network, and without --offline and HF_HUB_OFFLINE."
        raise InputError(f"sparkserve is offline, so it cannot ask the Hub about {repo}.", fix, code="offline")
    return pinned.fetch_upstream(repo, options)


def _find_held_name(selected: SelectedModel, repo: Repo, commit: str) -> Repo:
    """Return the name to pin: `NAME@COMMIT` on the command line holds NAME at that commit."""
    name, _, revision = selected.name.partition("@")
    if not revision or selected.name in entries.list_names(selected.options.project):
        return repo
    held = selection.select_model(name, Options(project=selected.options.project)).repos.get("model", repo)
    if re.fullmatch(r"[0-9a-f]{7,40}", held.revision or "") and not held.is_at(commit):
        raise InputError(f"{name} names its own commit in {selected.options.project.config}.", "Change it there.")
    return held


def _list_affected(
    selected: SelectedModel, moves: Mapping[str, Resolved], all_entries: Sequence[SelectedModel]
) -> list[SelectedModel]:
    """Return the model and the other entries that share a pin which moves."""
    return [selected, *(other for other in all_entries if other.name != selected.name and other.keys & moves.keys())]


def _find_losses(selected: SelectedModel, olds: Mapping[str, Resolved], new: Plan) -> Iterator[Finding]:
    """Yield a warning if the new revision fits only because its plan gives something up."""
    with contextlib.suppress(SparkserveError):
        if lost := list_losses(_plan_at_commits(selected, olds), new):
            yield Finding("warning", _LOSS, f"At the new revision {selected.name} fits, but {' and '.join(lost)}.")


def _plan_at_commits(selected: SelectedModel, moves: Mapping[str, Resolved]) -> Plan:
    """Plan a model at the given commits, on an idle machine since the old revision may be running now."""
    moved = {role: moves[pins.make_key(repo)] for role, repo in selected.repos.items() if pins.make_key(repo) in moves}
    options, rulebook = selected.options, profiles.load_rulebook()
    if draft := moved.get("draft"):
        options = replace(options, draft=draft.exact_name)
    for name in options.lora:
        if new := moved.get(f"adapter {name}"):
            options = replace(options, lora={**options.lora, name: new.exact_name})
    snapshot = moved.get("model") or pinned.find_snapshot(selected.model, options)
    checkpoint = read.read_checkpoint(snapshot, rulebook.config_defaults)
    return plans.plan_checkpoint(checkpoint, options, IDLE, machines.describe_machine(options, IDLE), rulebook)
