"""From a model's name to its Plan."""

import contextlib
import shlex
from dataclasses import dataclass, replace

from sparkserve.catalog import profiles
from sparkserve.checkpoint import cache, read, task
from sparkserve.core.checkpoint import Checkpoint
from sparkserve.core.engine import Engine
from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.core.finding import Finding, sort_findings
from sparkserve.core.machine import Machine
from sparkserve.core.options import Options
from sparkserve.core.plan import VERDICTS, Decision, Plan, Request
from sparkserve.core.planned import DEFAULT_INPUTS, PlanInputs, PlannedModel
from sparkserve.core.rules import Rulebook
from sparkserve.core.settings import Given
from sparkserve.planning import rope
from sparkserve.planning.adapters import check_adapters
from sparkserve.planning.budget import POLICY
from sparkserve.planning.tasks import check_task
from sparkserve.resolve import (
    adapters,
    drafts,
    engines,
    entries,
    gather,
    known_drafts,
    machines,
    past_tunings,
    pinned_engines,
)
from sparkserve.resolve.snapshots import pinned


@dataclass(frozen=True)
class _Setup:
    """All that a plan is made from, but for the checkpoint and the engine."""

    options: Options
    inputs: PlanInputs
    machine: Machine
    rulebook: Rulebook


def plan_model(model: str, options: Options, inputs: PlanInputs = DEFAULT_INPUTS) -> PlannedModel:
    setup = _Setup(options, inputs, machines.describe_machine(options, inputs), profiles.load_rulebook())
    return _plan_with_advice(pinned.load_checkpoint(model, options, setup.rulebook), setup)


def replan(earlier: PlannedModel, *, options: Options | None = None, inputs: PlanInputs | None = None) -> PlannedModel:
    """For the same commit, with the memory and the engines that are here now."""
    options, inputs = options or earlier.options, inputs or earlier.inputs
    checkpoint, rulebook = earlier.plan.facts.checkpoint, earlier.plan.facts.rulebook
    before = checkpoint.snapshot
    if before.repo and before.commit:
        now = cache.read_partial(before.repo, before.commit).files
        if now.keys() > before.files.keys():  # the download brought a tokenizer that the cache lacked
            checkpoint = read.read_checkpoint(replace(before, files=now), rulebook.config_defaults)
    machine = machines.describe_machine(options, inputs)
    return _plan_with_advice(checkpoint, _Setup(options, inputs, machine, rulebook))


def plan_checkpoint(
    checkpoint: Checkpoint, options: Options, inputs: PlanInputs, machine: Machine, rulebook: Rulebook
) -> Plan:
    """For a caller that has read the checkpoint and the machine already."""
    return _plan_for_best_engine(checkpoint, _Setup(options, inputs, machine, rulebook))


def _plan_with_advice(checkpoint: Checkpoint, setup: _Setup) -> PlannedModel:
    """A refusal names a cached revision that fits, if there is one."""
    made, repo = _plan_for_best_engine(checkpoint, setup), checkpoint.snapshot.repo
    if made.verdict == "no" and repo and (commit := _find_fitting_commit(repo, checkpoint.snapshot.commit, setup)):
        first, *rest = made.findings
        name = shlex.quote(f"{entries.find_name(repo, setup.options)}@{commit[:7]}")
        fix = f"Revision {commit[:7]} is in your cache and fits: sparkserve up {name}\n{first.fix}"
        made = replace(made, findings=(replace(first, fix=fix.strip()), *rest))
    return PlannedModel(made, setup.options, setup.inputs)


def _find_fitting_commit(repo: str, refused: str | None, setup: _Setup) -> str | None:
    offline = replace(setup, options=replace(setup.options, offline=True))
    for commit in (commit for commit in cache.list_commits(repo) if commit != refused):
        with contextlib.suppress(SparkserveError):
            other = pinned.load_checkpoint(f"{repo}@{commit}", offline.options, setup.rulebook)
            if _plan_for_best_engine(other, offline).verdict != "no":
                return commit
    return None


def _plan_for_best_engine(checkpoint: Checkpoint, setup: _Setup) -> Plan:
    choices = pinned_engines.list_choices(setup.options, setup.machine, setup.inputs)
    made = [_plan_for_engine(choice, checkpoint, setup) for choice in choices]
    best = min(made, key=_rank_plan)
    had_no_rival = len(made) == 1 or not best.facts.release.install
    why = pinned_engines.explain_pin(best.facts, setup.options) if had_no_rival else None
    decision = Decision("engine", best.facts.engine_label, why or _explain_engine(best, made, setup.options), POLICY)
    notes = [note for each in best.snapshots if isinstance(each, pinned.Resolved) for note in each.notes]
    return replace(
        best,
        decisions=(decision, *_explain_task(best, setup.options), *best.decisions),
        findings=(*best.findings, *notes, *pinned_engines.check_pin(best.facts, setup.options)),
    )


def _plan_for_engine(choice: engines.Choice, checkpoint: Checkpoint, setup: _Setup) -> Plan:
    (engine, release), options, machine = choice, setup.options, setup.machine
    notes = []
    if release.install and not engines.suits_machine(engine, release.install, machine) and not options.hardware:
        if machine.gpus:
            machine = replace(machine, name="CPU", gpus=(), unified=False)
        else:
            message = f"No NVIDIA GPU is visible, and this {engine.title} is a build for one."
            notes.append(Finding("warning", "no-gpu", message, "To plan for a GPU, pass --hardware NAME."))
    inherited = {} if setup.inputs.idle else gather.list_inherited_variables(setup.rulebook)
    given = gather.read_given(engine, release, options.args, inherited | dict(options.env))
    _require_only_flags(given, engine)
    facts = gather.collect_facts(_settle_task(checkpoint, options, given), machine, choice, setup.rulebook)
    found, faults = adapters.read_adapters(given, options)
    facts = replace(facts, adapters=found, workload=options.workload)
    if draft := drafts.find_named(given, options):
        facts = drafts.add_draft(facts, pinned.load_checkpoint(draft, options, setup.rulebook))
    given = drafts.pin_typed_draft(facts, given)
    if whole := rope.complete_overrides(facts, given):
        arguments = engine.rewrite(given, {"config_overrides": whole}, release.table)
        given = gather.read_given(engine, release, [word for each in arguments for word in each.words], given.env)
        message = f"The model's other RoPE settings were added to your override, since {engine.title} would drop them."
        notes.append(Finding("note", "rope-kept", message))
    request = Request(given, memory_is_share=setup.inputs.shares_memory, **options.planner_options)
    made = known_drafts.plan_with_known_draft(
        facts, request, options, lambda each: past_tunings.plan_with_tuning(each, request, options, setup.inputs)
    )
    faults += check_task(made, options.image)
    faults += check_adapters(made, given.value(made.flags.served_name) or options.name or checkpoint.name)
    return replace(made, findings=sort_findings([*made.findings, *faults, *notes]))


def _settle_task(checkpoint: Checkpoint, options: Options, given: Given) -> Checkpoint:
    """--task outranks the guess, and so does a runner among the engine's own flags."""
    guess, runner = task.guess_task(checkpoint), given.settings.runner
    if options.task:
        return task.assign_task(checkpoint, options.task)
    if runner == "pooling" and guess == "generate":
        scores = "Classification" in str(given.settings.config_overrides)
        return task.assign_task(checkpoint, "classify" if scores else "embed")
    return task.assign_task(checkpoint, "generate" if runner == "generate" and guess != "transcribe" else guess)


def _explain_task(plan: Plan, options: Options) -> list[Decision]:
    chosen = plan.facts.checkpoint.task
    if options.task:
        return [Decision("task", chosen, "You asked for it.", "you")]
    why = "A guess from its architecture, files, name and flags; --task overrides it."
    return [] if chosen == "generate" else [Decision("task", chosen, why, "the checkpoint")]


def _require_only_flags(given: Given, engine: Engine) -> None:
    for argument in given.arguments:
        if argument.words and argument.flag in ("", *engine.traits.flags.model):
            message = f"{argument.words[0]!r} after -- is not a flag that may go to the engine."
            raise InputError(message, "Name the model once, before the --, and put only the engine's flags after it.")


def _rank_plan(plan: Plan) -> tuple[int, int, int]:
    misunderstood = sum(finding.code == "unknown-flag" for finding in plan.findings)
    return misunderstood, VERDICTS.index(plan.verdict), -(plan.effective.context or 0)


def _explain_engine(best: Plan, made: list[Plan], options: Options) -> str:
    install = best.facts.release.install
    if not install:
        default = "None is installed; this is the newest known that runs here."
        return "You named this release." if options.engine_version else default
    if len(made) == 1:
        return f"Found through {install.found_by}."
    other = next(plan for plan in made if plan is not best)
    reasons = ("it knows your flags", "its verdict is better", "a longer context fits")
    better = (
        reason
        for reason, ours, theirs in zip(reasons, _rank_plan(best), _rank_plan(other), strict=True)
        if ours < theirs
    )
    reason = next(better, "both would do, and its memory estimate is the better calibrated")
    return f"{other.facts.engine_label} is installed too, but {reason}."
