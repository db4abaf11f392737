"""Shows what a build would be, and what was made."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from sparkserve.cli import output
from sparkserve.cli.output import Result
from sparkserve.cli.views.plan import PLAN_COLUMNS, format_plan_cells
from sparkserve.core.finding import Finding, sort_findings
from sparkserve.core.plan import Plan, Verdict
from sparkserve.core.units import plural, size
from sparkserve.planning.speed import estimate_speed
from sparkserve.quantize.building import FinishedBuild
from sparkserve.quantize.preview import BuildPreview


class _Kept(Struct):
    part: str
    bytes: int
    why: str


class _Expected(Struct):
    verdict: Verdict
    bytes: int
    weights_bytes: int
    used_bytes: int
    context: int | None
    tok_s: float | None


class _Report(Struct):
    model: str
    commit: str | None
    format: str
    why: str
    folder: Path
    converted_bytes: int  # as the source stores them
    kept: list[_Kept]
    ignore: list[str]
    calibration_samples: int
    source: _Expected
    build: _Expected
    written_bytes: int | None
    versions: Mapping[str, str]
    next: list[str]
    findings: Sequence[Finding]


def format_heading(preview: BuildPreview) -> str:
    target = preview.recipe.format
    return output.sanitize(f"{preview.source.snapshot.label} as {target.name} ({target.summary}). {preview.why}")


def describe_preview(preview: BuildPreview, more: Sequence[Finding]) -> Result[_Report]:
    findings = sort_findings([*preview.findings, *more])
    last = output.sanitize(f"Nothing was written. Without --dry-run, the build goes to {preview.folder}.")
    lines = [format_heading(preview), "", *_format_choices(preview), "", *_format_plans(preview), "", last]
    return Result(_report_build(preview, None), lines, findings, output.choose_exit_code(findings))


def describe_build(preview: BuildPreview, built: FinishedBuild) -> Result[_Report]:
    report = _report_build(preview, built)
    made = f"Made {preview.folder}: {size(built.bytes)}, from {size(report.source.bytes)}."
    lines = [f"{made} Checked: shards, sizes and index; scales."]
    labels = ("Serve it:  ", "Compare it:")
    lines += [f"  {label} {command}" for label, command in zip(labels, report.next, strict=True)]
    unseen = [each for each in built.findings if each not in preview.findings]
    return Result(report, map(output.sanitize, lines), unseen)


def _format_choices(preview: BuildPreview) -> Iterator[str]:
    matrices = list(preview.recipe.matrices)
    how = f"Calibrated on {preview.calibration.describe()}." if preview.calibration else "They need no calibration."
    converted = plural(len(matrices), "linear layer"), size(sum(each.bytes for each in matrices))
    rows = [(*converted, preview.recipe.format.name, how)]
    rows += [(keep.name, size(count), "unchanged", keep.why) for keep, count in preview.sum_kept().items()]
    yield from output.format_table(("PART", "SIZE", "BECOMES", "WHY"), rows)


def _format_plans(preview: BuildPreview) -> Iterator[str]:
    facts = preview.after.facts
    yield output.sanitize(f"On an idle {facts.machine.name} with {facts.engine_label}:")
    rows = [
        (name, plan.verdict, *format_plan_cells(plan), "-" if plan.verdict == "no" else size(plan.memory.used_bytes))
        for name, plan in (("source", preview.before), ("build", preview.after))
    ]
    yield from output.format_table(("MODEL", "VERDICT", *PLAN_COLUMNS, "MEMORY"), rows)


def _report_build(preview: BuildPreview, built: FinishedBuild | None) -> _Report:
    snapshot, folder = preview.source.snapshot, str(preview.folder)
    commands = (["up", folder], ["bench", snapshot.exact_name, folder, "--fidelity"])
    return _Report(
        model=snapshot.name,
        commit=snapshot.commit,
        format=preview.recipe.format.name,
        why=preview.why,
        folder=preview.folder,
        converted_bytes=sum(each.bytes for each in preview.recipe.matrices),
        kept=[_Kept(keep.name, count, keep.why) for keep, count in preview.sum_kept().items()],
        ignore=preview.job.ignore,
        calibration_samples=len(preview.job.samples),
        source=_report_plan(preview.before),
        build=_report_plan(preview.after),
        written_bytes=built.bytes if built else None,
        versions=built.versions if built else {},
        next=[shlex.join(["sparkserve", *words]) for words in commands] if built else [],
        findings=preview.findings if built else (),
    )


def _report_plan(plan: Plan) -> _Expected:
    stored = plan.facts.checkpoint.snapshot.size
    memory, speed = plan.memory, estimate_speed(plan)
    tok_s = speed.tok_s if speed else None
    return _Expected(plan.verdict, stored, memory.weights_bytes, memory.used_bytes, plan.effective.context, tok_s)
