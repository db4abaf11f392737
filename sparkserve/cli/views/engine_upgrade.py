"""Shows what another release of an engine changes in each plan."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from sparkserve.cli import output
from sparkserve.core.finding import Finding
from sparkserve.core.plan import Plan
from sparkserve.core.units import size
from sparkserve.library.engine_upgrade import PlanChange, Upgrade


def format_changes(upgrade: Upgrade) -> Iterator[str]:
    for change in upgrade.changes:
        yield from output.hang_text(output.sanitize(f"{change.name}: "), _summarize_change(change))
        yield from (output.sanitize(f"  - {each}") for each in change.dropped)
        yield from (output.sanitize(f"  + {each}") for each in change.added)


def list_findings(upgrade: Upgrade) -> list[Finding]:
    """As warnings, since nothing is wrong until the pin moves."""
    return [
        replace(finding, level="warning", message=f"{change.name}: {finding.message}")
        for change in upgrade.changes
        for finding in change.findings
    ]


def encode_upgrade(upgrade: Upgrade) -> dict[str, Any]:
    return {
        "engine": upgrade.engine.name,
        "current": upgrade.old,
        "engine_version": upgrade.new,
        "models": [
            {
                "name": change.name,
                "before": change.before and _encode_plan(change.before),
                "after": change.after and _encode_plan(change.after),
                "dropped": change.dropped,
                "added": change.added,
            }
            for change in upgrade.changes
        ],
    }


def _encode_plan(plan: Plan) -> dict[str, Any]:
    return {
        "engine": plan.facts.engine.name,
        "engine_version": plan.facts.release.version,
        "verdict": plan.verdict,
        "context": plan.effective.context,
        "used_bytes": plan.memory.used_bytes,
        "max_concurrency": round(plan.memory.max_concurrency, 2),
    }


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
