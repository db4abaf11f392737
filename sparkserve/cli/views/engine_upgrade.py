"""Shows what another release of an engine changes in each plan."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import Struct, UnsetType

from sparkserve.cli import output
from sparkserve.core.finding import Finding
from sparkserve.core.plan import Plan
from sparkserve.core.units import size
from sparkserve.library.engine_upgrade import PlanChange, Upgrade


class _Plan(Struct):
    engine: str
    engine_version: str
    verdict: str
    context: int | None
    used_bytes: int
    max_concurrency: float


class _Change(Struct):
    name: str
    before: _Plan | None
    after: _Plan | None
    dropped: Sequence[str]
    added: Sequence[str]


class UpgradeReport(Struct):
    engine: str
    current: str | UnsetType | None
    engine_version: str | None
    models: list[_Change]
    path: Path | None  # of the file whose pin moved


def format_changes(upgrade: Upgrade) -> Iterator[str]:
    for change in upgrade.changes:
        yield from output.hang_text(output.sanitize(f"{change.name}: "), _summarize_change(change))
        yield from (output.sanitize(f"  - {each}") for each in change.dropped)
        yield from (output.sanitize(f"  + {each}") for each in change.added)


def list_findings(upgrade: Upgrade) -> list[Finding]:
    """Return the new plans' findings as warnings, since nothing is wrong until the pin moves."""
    return [
        replace(finding, level="warning", message=f"{change.name}: {finding.message}")
        for change in upgrade.changes
        for finding in change.findings
    ]


def report_upgrade(upgrade: Upgrade, path: Path | None = None) -> UpgradeReport:
    models = [
        _Change(each.name, _report_plan(each.before), _report_plan(each.after), each.dropped, each.added)
        for each in upgrade.changes
    ]
    return UpgradeReport(upgrade.engine.name, upgrade.old, upgrade.new, models, path)


def _report_plan(plan: Plan | None) -> _Plan | None:
    if not plan:
        return None
    engine, memory = (plan.facts.engine.name, plan.facts.release.version), plan.memory
    return _Plan(*engine, plan.verdict, plan.effective.context, memory.used_bytes, round(memory.max_concurrency, 2))


def _summarize_change(change: PlanChange) -> str:
    if not change.after:
        return "cannot be planned."
    now = _describe_plan(change.after)
    if not change.before:
        return f"{', '.join(f'{name} {value}' for name, value in now.items())}."
    if change.before.facts.engine_label == change.after.facts.engine_label:
        return f"stays on {change.after.facts.engine_label}."
    moved = [f"{name} {was} -> {now[name]}" for name, was in _describe_plan(change.before).items() if was != now[name]]
    if moved:
        return f"{', '.join(moved)}."
    return "the same verdict, context and memory." if change.dropped or change.added else "no change."


def _describe_plan(plan: Plan) -> dict[str, str]:
    return {
        "engine": plan.facts.engine.title,
        "verdict": plan.verdict,
        "context": f"{plan.effective.context or 0:,}",
        "memory": size(plan.memory.used_bytes),
        "full requests": f"{plan.memory.max_concurrency:.1f}",
    }
