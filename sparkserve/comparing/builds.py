"""Ranks a model's quantized builds for this machine, from their configs and tensor headers."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sparkserve.catalog import profiles
from sparkserve.checkpoint import builds, reference
from sparkserve.checkpoint.hub import Listing
from sparkserve.checkpoint.reference import Repo
from sparkserve.comparing import survey
from sparkserve.comparing.survey import SurveyRow
from sparkserve.core.errors import InputError
from sparkserve.core.finding import Finding
from sparkserve.core.options import Options
from sparkserve.core.plan import VERDICTS
from sparkserve.core.planned import PlannedModel
from sparkserve.core.units import plural
from sparkserve.planning import quantizing
from sparkserve.reporting import speeds
from sparkserve.resolve import entries
from sparkserve.resolve.snapshots import quants, unpinned

_MOST_BUILDS = 16  # each takes a few requests for each of its shards, and the Hub limits those
_MOST_GGUF_REPOS = 3  # each publisher has much the same quants, and a header is many MB


@dataclass(frozen=True)
class Ranking:
    original: str
    rows: list[SurveyRow]  # the best first, the original among them
    findings: tuple[Finding, ...]  # of the search


def rank_builds(name: str, overrides: Options) -> Ranking:
    """Find a model's builds on the Hub and rank them. An entry's options, such as its context, apply to all."""
    model, options = entries.resolve_model(name, overrides)
    named = _require_searchable(model, options)
    original = _find_original(named, options)
    found = builds.list_builds(original)
    usable = [each for each in found if _is_loadable(each, options)]
    surplus = [*filter(builds.is_gguf, usable)][_MOST_GGUF_REPOS:]
    read = {each.id: each for each in [each for each in usable if each not in surplus][:_MOST_BUILDS]}
    shared = replace(options, name=None, aliases=(), lora={}, quantize=None)
    rows = survey.survey_models([original.id, named.name, *(each for each in read if each != named.id)], shared)
    rows = [replace(row, downloads=read[row.name].downloads) if row.name in read else row for row in rows]
    absent = [row.name for row in rows if _has_fault(row, "no-such-model") and row.name != named.name]
    rows = [row for row in rows if row.name not in absent]
    unlike = _list_unlike(rows)
    left_out = {
        "made for other programs or engines": len(found) - len(usable),
        "less often downloaded than these": len(usable) - len(read),
        f"that the Hub names but does not show you ({', '.join(absent)})": len(absent),
        f"of another shape than {rows[0].name} ({', '.join(unlike)})": len(unlike),
    }
    by_name = [
        each.id
        for each in read.values()
        if not builds.is_declared(each, original) and each.id not in (*unlike, *absent)
    ]
    kept = sorted((_name_quant(row) for row in rows if row.name not in unlike), key=_rank_row)
    findings = _advise_on_builds(rows[0], len(kept) - (original.id not in absent)), *_explain_search(left_out, by_name)
    kept = [row for row in kept if row.name != original.id or not _has_fault(row, "no-gguf")] or kept
    if original.id != named.id:
        message = f"{named.id} is itself a build of {original.id}, so the builds of that model are ranked."
        findings = Finding("note", "builds-of-original", message), *findings
    return Ranking(original.id, kept, findings)


def _is_loadable(build: Listing, options: Options) -> bool:
    """Return True if a build is in the format of the engine that was asked for, or with none asked for, of any."""
    is_free = not (options.engine or options.engine_version or options.engine_path or options.image)
    return not builds.is_for_other_runtime(build) and (is_free or builds.is_gguf(build) == quants.wants_gguf(options))


def _name_quant(row: SurveyRow) -> SurveyRow:
    """Return the row under a name that has the quant which was chosen for it."""
    return (
        replace(row, name=row.outcome.plan.facts.checkpoint.snapshot.source)
        if isinstance(row.outcome, PlannedModel)
        else row
    )


def _find_original(named: Repo, options: Options) -> Repo:
    """Return the model that `named` is a quantized build of, or else `named`.

    The Hub also tags a fine-tune as quantized if it has ONNX or GGUF files beside its 16-bit weights.
    """
    parent = builds.find_original(named)
    if parent == named:
        return named
    with contextlib.suppress(InputError):  # such as a build for another program
        found = unpinned.load_checkpoint(named.name, options, profiles.load_rulebook())
        if found.snapshot.format != "gguf" and not found.quantization.method:
            return named
    return parent


def _has_fault(row: SurveyRow, code: str) -> bool:
    return isinstance(row.outcome, InputError) and row.outcome.code == code


def _require_searchable(model: str, options: Options) -> Repo:
    repo = reference.parse(model, options.project.folder)
    if isinstance(repo, Path):
        raise InputError(
            f"{model} is on this machine, and builds are found on the Hub.", "Give the model's org/name there."
        )
    if unpinned.is_offline(options):
        fix = "Leave out --offline and HF_HUB_OFFLINE; or compare cached models with: sparkserve plan A B C"
        raise InputError("Builds are found on the Hub, and sparkserve is offline.", fix, code="offline")
    return repo.at(None)


def _list_unlike(rows: Sequence[SurveyRow]) -> list[str]:
    """List the repos of another shape than the first row, such as drafts, which declare the same parent."""
    shapes = {
        row.name: row.outcome.plan.facts.checkpoint.shape for row in rows if isinstance(row.outcome, PlannedModel)
    }
    sizes = {name: (shape.layers, shape.hidden, shape.experts) for name, shape in shapes.items()}
    return [name for name, each in sizes.items() if each != sizes.get(rows[0].name, each)]


def _rank_row(row: SurveyRow) -> tuple[float, ...]:
    """Rank a build by verdict, then warnings, context, speed and downloads. Lower is better."""
    if not isinstance(row.outcome, PlannedModel):
        return (len(VERDICTS),)
    plan = row.outcome.plan
    if plan.verdict == "no":
        return VERDICTS.index("no"), plan.memory.weights_bytes
    warnings = sum(finding.level == "warning" for finding in plan.findings)
    speed = speeds.expect_speed(plan)
    tok_s = float(f"{speed.tok_s:.2g}") if speed else 0  # an estimate is no finer than this
    return VERDICTS.index(plan.verdict), warnings, -(plan.effective.context or 0), -tok_s, -(row.downloads or 0)


def _advise_on_builds(original: SurveyRow, count: int) -> Finding:
    if count:
        message = "Headers show what fits and how fast it runs, not how well a build answers."
        return Finding("note", "quality-unknown", message, "Measure that with: sparkserve bench A B")
    model = original.outcome
    can_quantize = isinstance(model, PlannedModel) and quantizing.find_offer(model.plan.facts, "fp8").settings
    can_build = isinstance(model, PlannedModel) and quantizing.assume_build(model.plan.facts)
    ways = [f"Make one: sparkserve quantize {original.name}"] if can_build else []
    ways += [f"Quantize it as it loads: sparkserve plan {original.name} --quantize fp8"] if can_quantize else []
    fix = "\n".join(ways)
    return Finding("note", "no-builds", f"The Hub lists no build of {original.name} that these engines read.", fix)


def _explain_search(left_out: Mapping[str, int], by_name: list[str]) -> Iterator[Finding]:
    if reasons := [f"{plural(number, 'repo')} {why}" for why, number in left_out.items() if number]:
        yield Finding("note", "builds-left-out", f"Left out: {'; '.join(reasons)}.")
    if by_name:
        message = f"Known as builds only by name and shape, since they declare no parent: {', '.join(by_name)}."
        yield Finding("note", "builds-by-name", message)
