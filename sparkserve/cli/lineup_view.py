"""Shows the plans of one command's models."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import click

from sparkserve.cli import output, plan_view
from sparkserve.core.command import Command
from sparkserve.core.finding import Finding, by_weight
from sparkserve.core.plan import Verdict
from sparkserve.resolve import lineup, reports, sites, together
from sparkserve.resolve.lineup import Member


def commands(members: Sequence[Member]) -> list[Command]:
    ports = sites.ports([sites.wanted_port(member.plan, member.options) for member in members])
    places = [replace(sites.local(m.plan, m.options), port=port) for m, port in zip(members, ports, strict=True)]
    plans = [sites.movable(member.plan) if len(members) > 1 else member.plan for member in members]
    return [plan.facts.engine.command(plan, site) for plan, site in zip(plans, places, strict=True)]


def verdict(members: Sequence[Member]) -> Verdict:
    return lineup.verdict(member.plan for member in members)


def findings(members: Sequence[Member]) -> tuple[Finding, ...]:
    return by_weight(finding for member in members for finding in member.plan.findings)


def fields(members: Sequence[Member], *, listed: bool = True) -> dict[str, Any]:
    """Each model's own report, under the worst verdict and all the findings; or, unlisted, just the one's."""
    if not listed:
        return reports.of_plan(members[0].plan, *commands(members))
    pairs = zip(members, commands(members), strict=True)
    return {
        "verdict": verdict(members),
        "models": [{"name": member.name} | reports.of_plan(member.plan, command) for member, command in pairs],
        "findings": [finding.as_json() for finding in findings(members)],
    }


def lines(members: Sequence[Member]) -> Iterator[str]:
    if any(finding.code == together.REFUSAL for finding in findings(members)):  # the shares would only mislead
        names = output.plain(" + ".join(member.name for member in members))
        yield f"{click.style('no', fg='red', bold=True)}: {names} on {members[0].plan.facts.machine.name}"
        yield from ["", *output.finding_lines(findings(members))]
        return
    for number, (member, command) in enumerate(zip(members, commands(members), strict=True)):
        yield from [""] * bool(number)
        yield from plan_view.summary(member.plan)
        if verdict(members) != "no":
            yield from ["", *plan_view.decisions(member.plan), "", *plan_view.command_lines(command)]
    if found := findings(members):
        yield from ["", *output.finding_lines(found)]


def require_fit(members: Sequence[Member], force: bool, *, listed: bool = True) -> None:
    """End the command if any verdict is no."""
    if verdict(members) != "no" or force:
        return
    output.progress(*lines(members), "To try all the same, add --force.")
    if output.wants_json():
        output.result(fields(members, listed=listed), [])
    raise click.exceptions.Exit(plan_view.EXIT_CODES["no"])
