"""From a model's name to its Plan."""

import contextlib
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sparkserve.catalog import profiles
from sparkserve.checkpoint import cache, read, task
from sparkserve.checkpoint.reference import Repo
from sparkserve.core.checkpoint import Checkpoint, Snapshot
from sparkserve.core.engine import Engine
from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.core.finding import Finding
from sparkserve.core.machine import Machine
from sparkserve.core.options import Options
from sparkserve.core.plan import POLICY, Decision, Facts, Plan, Request
from sparkserve.core.planned import DEFAULT_INPUTS, PlanInputs, PlannedModel
from sparkserve.core.rules import Rulebook
from sparkserve.core.settings import Given
from sparkserve.core.units import size
from sparkserve.planning import engine_choice, rope
from sparkserve.resolve import (
    adapters,
    drafts,
    engines,
    entries,
    gather,
    kept_kv,
    known_drafts,
    machines,
    past_tunings,
    pinned_engines,
)
from sparkserve.resolve.snapshots import pinned, quants


@dataclass(frozen=True)
class _Setup:
    """All that a plan is made from, but for the checkpoint and the engine."""

    options: Options
    inputs: PlanInputs
    machine: Machine
    rulebook: Rulebook
    refusal_advice: str = ""


def plan_model(model: str, options: Options, inputs: PlanInputs = DEFAULT_INPUTS) -> PlannedModel:
    setup = _Setup(options, inputs, machines.describe_machine(options, inputs), profiles.load_rulebook())
    return _plan_with_advice(pinned.load_checkpoint(model, options, setup.rulebook), setup)


def replan(earlier: PlannedModel, *, options: Options | None = None, inputs: PlanInputs | None = None) -> PlannedModel:
    """Plan the same commit again, with the memory and the engines that are here now."""
    options, inputs = options or earlier.options, inputs or earlier.inputs
    checkpoint, rulebook = earlier.plan.facts.checkpoint, earlier.plan.facts.rulebook
    before = checkpoint.snapshot
    if before.repo and before.commit:
        at = Repo(before.repo, before.commit, before.quant)
        now = ((cache.find_complete(at) or before) if before.quant else cache.read_partial(at.id, before.commit)).files
        if now.keys() > before.files.keys():  # the download brought a tokenizer or projector that the cache lacked
            checkpoint = read.read_checkpoint(replace(before, files=now), rulebook.config_defaults)
    machine = machines.describe_machine(options, inputs)
    return _plan_with_advice(checkpoint, _Setup(options, inputs, machine, rulebook))


def plan_checkpoint(
    checkpoint: Checkpoint, options: Options, inputs: PlanInputs, machine: Machine, rulebook: Rulebook
) -> Plan:
    """Plan a checkpoint for a machine, where the caller has read both already."""
    return _plan_for_best_engine(checkpoint, _Setup(options, inputs, machine, rulebook))


def _plan_with_advice(checkpoint: Checkpoint, setup: _Setup) -> PlannedModel:
    """Plan a checkpoint. If it is refused, the advice names a cached revision that fits."""
    made, snapshot = _plan_for_best_engine(checkpoint, setup), checkpoint.snapshot
    if made.verdict == "no" and snapshot.repo and (commit := _find_fitting_commit(snapshot, setup)):
        name = shlex.quote(f"{entries.find_name(snapshot.source, setup.options)}@{commit[:7]}")
        advice = f"Revision {commit[:7]} is in your cache and fits: sparkserve up {name}"
        made = _plan_for_best_engine(checkpoint, replace(setup, refusal_advice=advice))
    return PlannedModel(made, setup.options, setup.inputs)


def _find_fitting_commit(refused: Snapshot, setup: _Setup) -> str | None:
    offline = replace(setup, options=replace(setup.options, offline=True))
    for commit in (commit for commit in cache.list_commits(str(refused.repo)) if commit != refused.commit):
        with contextlib.suppress(SparkserveError):
            other = pinned.load_checkpoint(f"{refused.source}@{commit}", offline.options, setup.rulebook)
            if _plan_for_best_engine(other, offline).verdict != "no":
                return commit
    return None


def _plan_for_best_engine(checkpoint: Checkpoint, setup: _Setup) -> Plan:
    choices = pinned_engines.list_choices(setup.options, setup.machine, setup.inputs, checkpoint.snapshot.format)
    engines.require_format(choices[0][0], checkpoint.snapshot.format)
    return engine_choice.choose_best([_plan_for_engine(choice, checkpoint, setup) for choice in choices])


def _plan_for_engine(choice: engines.Choice, checkpoint: Checkpoint, setup: _Setup) -> Plan:
    (engine, release), options, machine = choice, setup.options, setup.machine
    notes = []
    if release.install and not engines.suits_machine(engine, release.install, machine) and not options.hardware:
        if machine.gpus:
            machine = replace(machine, name="CPU", gpus=(), unified=False)
        else:
            message = f"No NVIDIA GPU is visible, and this {engine.title} is a build for one."
            notes.append(Finding("warning", "no-gpu", message, "To plan for a GPU, pass --hardware NAME."))
    given = gather.read_given(engine, release, options.args, _collect_variables(setup, engine), options.project.folder)
    _require_only_flags(given, engine)
    notes += gather.explain_withheld_variables(engine, given)
    facts = gather.collect_facts(
        _settle_task(checkpoint, options, given), machine, choice, setup.rulebook, options.project
    )
    found, faults = adapters.read_adapters(given, options)
    facts = replace(facts, adapters=found, workload=options.workload, image=options.image)
    snapshots = [checkpoint.snapshot, *(each.snapshot for each in found)]
    if draft := drafts.find_named(given, options):
        loaded = pinned.load_checkpoint(draft, options, setup.rulebook)
        facts = drafts.add_draft(facts, loaded)
        snapshots.insert(1, loaded.snapshot)
    given = drafts.pin_typed_draft(facts, given)
    if whole := rope.complete_overrides(facts, given):
        arguments = engine.rewrite(given, {"config_overrides": whole}, release.table)
        given = gather.read_given(
            engine, release, [word for each in arguments for word in each.words], given.env, options.project.folder
        )
        message = f"The model's other RoPE settings were added to your override, since {engine.title} would drop them."
        notes.append(Finding("note", "rope-kept", message))
    notes += [note for each in snapshots for note in known_drafts.list_notes(each)]
    request = Request(
        given,
        share=setup.inputs.share,
        sleep_level=setup.inputs.sleep_level,
        name=options.name,
        findings=(*faults, *notes, *pinned_engines.check_pin(facts, options), *_explain_cluster(setup.inputs)),
        decisions=(
            _explain_engine(facts, options),
            *quants.list_decisions(checkpoint.snapshot),
            *_explain_task(facts.checkpoint, options),
        ),
        refusal_advice=setup.refusal_advice,
        **options.planner_options,
    )
    request = kept_kv.add_rates(request, options, machine)

    def plan(facts: Facts, draft_notes: Sequence[Finding]) -> Plan:
        noted = replace(request, findings=(*draft_notes, *request.findings))
        return past_tunings.plan_with_tuning(facts, noted, options, setup.inputs)

    return known_drafts.plan_with_known_draft(facts, request, options, plan)


def _collect_variables(setup: _Setup, engine: Engine) -> dict[str, str]:
    """Return the variables that the engine gets, whatever the plan. The user's own outrank the others."""
    inputs = setup.inputs
    inherited = {} if inputs.idle else gather.list_inherited_variables(setup.rulebook, engine)
    devices = inputs.share.variables if inputs.share else {}
    link = inputs.cluster[0].variables if inputs.cluster else {}
    return {**inherited, **devices, **link, **setup.options.env}


def _settle_task(checkpoint: Checkpoint, options: Options, given: Given) -> Checkpoint:
    """Give the checkpoint its task: by --task, else by a runner among the engine's flags, else by a guess."""
    guess, runner = task.guess_task(checkpoint), given.settings.runner
    if options.task:
        return task.assign_task(checkpoint, options.task)
    if runner == "pooling" and guess == "generate":
        scores = "Classification" in str(given.settings.config_overrides)
        return task.assign_task(checkpoint, "classify" if scores else "embed")
    return task.assign_task(checkpoint, "generate" if runner == "generate" and guess != "transcribe" else guess)


def _explain_task(checkpoint: Checkpoint, options: Options) -> list[Decision]:
    chosen = checkpoint.task
    if options.task:
        return [Decision("task", chosen, "You asked for it.", "you")]
    why = "A guess from its architecture, files, name and flags; --task overrides it."
    return [] if chosen == "generate" else [Decision("task", chosen, why, "the checkpoint")]


def _require_only_flags(given: Given, engine: Engine) -> None:
    for argument in given.arguments:
        if argument.words and argument.flag in ("", *engine.traits.flags.model):
            message = f"{argument.words[0]!r} after -- is not a flag that may go to the engine."
            raise InputError(message, "Name the model once, before the --, and put only the engine's flags after it.")


def _explain_engine(facts: Facts, options: Options) -> Decision:
    if install := facts.release.install:
        why = f"Found through {install.found_by}."
    elif options.engine_version:
        why = "You named this release."
    else:
        why = "None is installed; this is the newest known that runs here."
    return Decision("engine", facts.engine_label, pinned_engines.explain_pin(facts, options) or why, POLICY)


def _explain_cluster(inputs: PlanInputs) -> list[Finding]:
    if not inputs.cluster:
        return []
    least = min(inputs.cluster, key=lambda node: node.free_bytes)
    return [
        Finding("note", "least-memory", f"The node {least.host} has the least memory free: {size(least.free_bytes)}.")
    ]
