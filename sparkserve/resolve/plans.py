"""From a model's name to its Plan."""

import contextlib
import shlex
from dataclasses import replace

from sparkserve.catalog import profiles
from sparkserve.checkpoint import cache, read
from sparkserve.core.checkpoint import Checkpoint
from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.core.finding import Finding, by_weight
from sparkserve.core.machine import Machine
from sparkserve.core.plan import VERDICTS, Decision, Plan, Request
from sparkserve.core.rules import Rulebook
from sparkserve.core.settings import Given
from sparkserve.resolve import drafts, engines, entries, gather, machines, pinned, tuned
from sparkserve.resolve.options import Options


def plan(model: str, options: Options) -> Plan:
    rulebook, machine = profiles.rulebook(), machines.machine(options)
    return _advised(pinned.checkpoint(model, options, rulebook), options, machine, rulebook)


def again(earlier: Plan, options: Options) -> Plan:
    """For the same commit, with the memory and the engines that are here now."""
    checkpoint, rulebook = earlier.facts.checkpoint, earlier.facts.rulebook
    before = checkpoint.snapshot
    if before.repo and before.commit:
        now = cache.partial(before.repo, before.commit).files
        if now.keys() > before.files.keys():  # the download brought a tokenizer that the cache lacked
            checkpoint = read.checkpoint(replace(before, files=now), rulebook.config_defaults)
    return _advised(checkpoint, options, machines.machine(options), rulebook)


def for_checkpoint(checkpoint: Checkpoint, options: Options, machine: Machine, rulebook: Rulebook) -> Plan:
    made = [_with(choice, checkpoint, options, machine, rulebook) for choice in engines.choices(options, machine)]
    best = min(made, key=_merit)
    decision = Decision("engine", best.facts.engine_label, _why_engine(best, made, options), "default policy")
    snapshots = [each.snapshot for each in best.checkpoints]
    notes = [note for each in snapshots if isinstance(each, pinned.Resolved) for note in each.notes]
    return replace(best, decisions=(decision, *best.decisions), findings=(*best.findings, *notes))


def _advised(checkpoint: Checkpoint, options: Options, machine: Machine, rulebook: Rulebook) -> Plan:
    """A refusal names a cached revision that fits, if there is one."""
    made, repo = for_checkpoint(checkpoint, options, machine, rulebook), checkpoint.snapshot.repo
    if made.verdict != "no" or not repo:
        return made
    offline = replace(options, offline=True)
    for commit in (commit for commit in cache.commits(repo) if commit != checkpoint.snapshot.commit):
        with contextlib.suppress(SparkserveError):
            other = pinned.checkpoint(f"{repo}@{commit}", offline, rulebook)
            if for_checkpoint(other, offline, machine, rulebook).verdict != "no":
                first, *rest = made.findings
                name = shlex.quote(f"{entries.name_for(repo, options)}@{commit[:7]}")
                fix = f"Revision {commit[:7]} is in your cache and fits: sparkserve up {name}\n{first.fix}"
                return replace(made, findings=(replace(first, fix=fix.strip()), *rest))
    return made


def _with(choice: engines.Choice, checkpoint: Checkpoint, options: Options, machine: Machine, book: Rulebook) -> Plan:
    engine, release = choice
    notes = []
    if release.install and not engine.demo and release.install.cpu_only == bool(machine.gpus) and not options.hardware:
        if machine.gpus:
            machine = replace(machine, name="CPU", gpus=(), unified=False)
        else:
            message = f"No NVIDIA GPU is visible, and this {engine.title} is a build for one."
            notes.append(Finding("warning", "no-gpu", message, "To plan for a GPU, pass --hardware NAME."))
    given = gather.given(engine, release, options.args, gather.inherited(options, book) | dict(options.env))
    _require_only_flags(given)
    facts = gather.facts(checkpoint, machine, choice, book)
    try:
        facts = replace(facts, draft=drafts.checkpoint(facts, given, options))
    except SparkserveError as error:
        if options.draft or given.settings.draft_model:
            raise
        notes.append(drafts.left_out(error))
    request = Request(
        context=options.context,
        users=options.users,
        memory=options.memory,
        draft=options.draft,
        gpus=options.gpus,
        nodes=options.nodes or 1,
        text_only=options.text_only,
        trust_remote_code=options.trust_remote_code,
        given=drafts.at_commit(facts, given),
    )
    made = tuned.plan(facts, request, options)
    return replace(made, findings=by_weight([*made.findings, *notes]))


def _require_only_flags(given: Given) -> None:
    for argument in given.arguments:
        if argument.words and argument.flag in ("", "--model", "--model-path"):
            message = f"{argument.words[0]!r} after -- is not a flag that may go to the engine."
            raise InputError(message, "Name the model once, before the --, and put only the engine's flags after it.")


def _merit(plan: Plan) -> tuple[int, int, int]:
    misunderstood = sum(finding.code == "unknown-flag" for finding in plan.findings)
    return misunderstood, VERDICTS.index(plan.verdict), -(plan.effective.context or 0)


def _why_engine(best: Plan, made: list[Plan], options: Options) -> str:
    install = best.facts.release.install
    if not install:
        return "You named this release." if options.engine_version else "None is installed; this is the newest known."
    if len(made) == 1:
        return f"Found through {install.found_by}."
    other = next(plan for plan in made if plan is not best)
    reasons = ("it knows your flags", "its verdict is better", "a longer context fits")
    better = (
        reason for reason, ours, theirs in zip(reasons, _merit(best), _merit(other), strict=True) if ours < theirs
    )
    reason = next(better, "both would do, and its memory estimate is the better calibrated")
    return f"{other.facts.engine_label} is installed too, but {reason}."
