from typing import Any

import click

from sparkserve.cli import options, output, plan_view
from sparkserve.resolve import entries, plans, reports, sites


@click.command("plan")
@options.model
@options.engine_flags
@options.planning
@options.as_json
def command(model: str, **values: Any) -> int:
    """Show how MODEL would be served, and why. No weights are downloaded.

    MODEL is a folder or org/name[@revision]. Flags after -- go to the engine and count towards memory.
    """
    model, chosen = entries.resolve(model, values)
    plan = plans.plan(model, chosen)
    launch = plan.facts.engine.command(plan, sites.local(plan, chosen))
    lines = [*plan_view.summary(plan)]
    if plan.verdict != "no":
        lines += ["", *plan_view.decisions(plan), "", *plan_view.command_lines(launch)]
    if plan.findings:
        lines += ["", *output.finding_lines(plan.findings)]
    output.result(reports.of_plan(plan, launch), lines)
    return plan_view.EXIT_CODES[plan.verdict]
