import contextlib
import shlex
import sys
from typing import Any, NoReturn

import click

from sparkserve import disk
from sparkserve.cli import fetching, options, output, plan_view, ready_view, starting
from sparkserve.cli.commands import engine
from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.core.finding import Finding
from sparkserve.core.plan import Plan
from sparkserve.resolve import entries, plans, reports, sites
from sparkserve.resolve.options import Options
from sparkserve.runtime import launch, supervisor


@click.command("up")
@options.model
@options.engine_flags
@click.option("-d", "--detach", is_flag=True, help="Return once the server is ready, and leave it running.")
@click.option("--exec", "become", is_flag=True, help="Replace this process with the engine, unsupervised.")
@click.option("-y", "--yes", is_flag=True, help="Install an engine without asking, if none is found.")
@click.option("--timeout", type=click.FloatRange(0, min_open=True), metavar="SECONDS", help="Allowed for the start.")
@click.option("--min-free", metavar="SIZE", help="Kill the engine when the host has less memory available than this.")
@click.option("--no-verify", is_flag=True, help="Do not check that the answers make sense.")
@options.force
@options.planning
@options.as_json
def command(
    model: str,
    detach: bool,
    become: bool,
    yes: bool,
    timeout: float | None,
    no_verify: bool,
    force: bool,
    **values: Any,
) -> None:
    """Plan, download and serve MODEL, and print how to reach it once it has answered a request.

    MODEL is a folder or org/name[@revision]. Flags after -- go to the engine and count towards memory.
    """
    model, chosen = entries.resolve(model, values)
    if become and (detach or output.wants_json()):
        raise InputError("--exec hands the process over, so it goes with neither -d nor --json.", "Leave one out.")
    if (chosen.nodes or 1) > 1:
        raise InputError("up runs on one machine.", "See the settings for several with: sparkserve plan --nodes N")
    manner = starting.Manner(timeout, force, not no_verify, detach)
    plan = _accepted(starting.settled(plans.plan(model, chosen), chosen), chosen, force)
    launch.prepare(plan, chosen)  # a taken name or port should not wait for a download
    waited = _install(plan, yes, chosen) | fetching.for_start(plan, chosen)

    with contextlib.ExitStack() as serving:
        with contextlib.ExitStack() as turn:
            waited |= _take_turn(turn, plan)
            plan = _accepted(plans.again(plan, chosen), chosen, force) if waited else plan
            output.progress(*plan_view.summary(plan), *output.finding_lines(plan.findings))
            if become:
                turn.close()
                _become(launch.prepare(plan, chosen), manner)
            started = starting.start(serving, plan, chosen, manner)
        running = started.running
        # From here on, Ctrl-C is the ordinary way to stop.
        with contextlib.suppress(KeyboardInterrupt):
            ready_view.show(started, detach)
            if detach:
                running.detach()
                return
            running.wait()
    output.progress(f"Stopped {output.plain(running.server.name)}.")


def _become(prepared: launch.Launch, manner: starting.Manner) -> NoReturn:
    starting.preflight(prepared, manner)
    if prepared.floor_bytes:
        unguarded = Finding("warning", "unguarded", "With --exec there is no memory guard.", "Leave out --exec.")
        output.progress(*output.finding_lines([unguarded]))
    supervisor.become(prepared)


def _accepted(plan: Plan, chosen: Options, force: bool) -> Plan:
    if plan.verdict != "no" or force:
        return plan
    output.progress(*plan_view.summary(plan), *output.finding_lines(plan.findings), "To try all the same, add --force.")
    if output.wants_json():
        output.result(reports.of_plan(plan, plan.facts.engine.command(plan, sites.local(plan, chosen))), [])
    raise click.exceptions.Exit(plan_view.EXIT_CODES[plan.verdict])


def _install(plan: Plan, yes: bool, chosen: Options) -> bool:
    facts = plan.facts
    if facts.release.install:
        return False
    if not facts.machine.gpus and not facts.engine.demo:
        message = f"No NVIDIA GPU is visible, and no CPU build of {facts.engine.title} was found."
        raise SparkserveError(
            message, "Leave out --engine to use the demo engine, or give --engine-path.", code="no-gpu"
        )
    what = f"{facts.engine_label}{', the demo engine for machines with no NVIDIA GPU,' * facts.engine.demo}"
    asked = not yes and sys.stdin is not None and sys.stdin.isatty()
    if chosen.offline or not (yes or (asked and click.confirm(f"Install {what} now (several GB)?", True, err=True))):
        by_hand = shlex.join(["sparkserve", "engine", "install", f"{facts.engine.name}=={facts.release.version}"])
        raise SparkserveError(f"{what} is not installed.", f"Add --yes, or run: {by_hand}", code="no-engine")
    engine.with_progress(facts.engine, facts.release.version)
    return True


def _take_turn(stack: contextlib.ExitStack, plan: Plan) -> bool:
    """Engines size themselves by the memory that is free, so only one may start on a GPU at a time."""
    if not plan.facts.machine.gpus or not plan.facts.machine.detected:
        return False
    return stack.enter_context(disk.locked("starting", lambda: output.progress("Waiting for another server's start.")))
