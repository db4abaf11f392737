import re
from dataclasses import replace
from typing import Any

import click

from sparkserve import disk
from sparkserve.bench import candidates, trials
from sparkserve.bench.load import Workload
from sparkserve.bench.tuner import Tuner
from sparkserve.cli import activity, measuring, options, output, plan_view, providing, starting, tune_view, workloads
from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.core.plan import Plan
from sparkserve.resolve import entries, plans, tuned
from sparkserve.runtime import launch
from sparkserve.runtime.diagnosis import Failure
from sparkserve.store import tunings
from sparkserve.store.tunings import Trial

_MOST_STREAMS = 64


@click.command("tune")
@options.model
@options.engine_flags
@click.option("--goal", type=click.Choice(["latency", "throughput"]), default="latency", help="By default, latency.")
@click.option("--budget", metavar="TIME", default="30m", help="Such as 90s, 30m or 2h. By default, 30m.")
@click.option("--dry-run", is_flag=True, help="List the candidates, and start nothing.")
@click.option("--forget", is_flag=True, help="Delete this model's trials and tuned settings, and start nothing.")
@workloads.options(several=False, streams="1 for latency; --users, or up to 64, for throughput")
@options.timeout
@options.min_free
@options.planning
@options.variables
@options.as_json
def command(
    model: str, goal: str, budget: str, dry_run: bool, forget: bool, timeout: float | None, **values: Any
) -> None:
    """Try other settings for MODEL, and keep those that are faster here. plan, up and emit then use them.

    Stop it at any time: the same command goes on from the last finished trial.
    """
    seconds, given = _seconds(budget), workloads.taken(values)
    model, chosen = entries.resolve(model, values)
    if dry_run and forget:
        raise click.UsageError("--dry-run and --forget do not go together.")
    if chosen.hardware and not dry_run:
        raise InputError("tune measures this machine, so --hardware goes only with --dry-run.", "Leave it out.")
    with tuned.trying({}):
        baseline = plans.plan(model, chosen)
        if forget:
            tunings.forget(baseline.facts)
            return output.result(
                {}, [f"No tuned settings are kept for {output.plain(baseline.facts.checkpoint.name)}."]
            )
        if dry_run:
            return tune_view.candidates(
                baseline, [step for step, _ in candidates.after(baseline, {}, goal, chosen, {})]
            )
        baseline = starting.settled(baseline, chosen)
        measuring.require_runnable(baseline, chosen)
        if not next(candidates.after(baseline, {}, goal, chosen, {}), None):
            return tune_view.candidates(baseline, [])
        starting.preflight(launch.prepare(baseline, chosen), starting.Manner())
        baseline = (
            plans.again(baseline, chosen) if providing.for_start(baseline, chosen, yes=False, force=False) else baseline
        )
    workload = replace(Workload(streams=(_streams(baseline, goal, chosen.users),)), **given)
    if (length := workload.cells[0].length) > (baseline.effective.context or length):
        message = f"A request takes {length:,} tokens, and the context is {baseline.effective.context:,}."
        raise InputError(message, "Give fewer --prompt-tokens or --output-tokens.", code="beyond-context")
    output.progress(*plan_view.summary(baseline), f"Tuning for {goal}: {workload.cells[0]}.")

    def measure(trial: Trial) -> Trial:
        output.progress(click.style(f"Trying {tune_view.label(trial)}", bold=True))
        with activity.steps() as show:
            done = trials.Rig(baseline, chosen, workload, timeout).measure(trial, show)
        output.progress(f"         {tune_view.result(done)}")
        return done

    try:
        with disk.locked(tunings.path_of(baseline.facts), lambda: output.progress("Waiting for another tune.")):
            outcome = Tuner(baseline, chosen, goal, workload, seconds, measure).run()
    except (SparkserveError, KeyboardInterrupt) as error:
        untuned = "The untuned plan failed. sparkserve up tries the known fixes, and tune then uses them."
        output.progress(untuned if isinstance(error, Failure) else "Finished trials are kept: run it again to go on.")
        raise
    return tune_view.show(outcome, goal, workload)


def _streams(plan: Plan, goal: str, users: int | None) -> int:
    if goal == "latency":
        return 1
    return min(users or _MOST_STREAMS, plan.effective.sequences or _MOST_STREAMS, workloads.MOST_STREAMS)


def _seconds(text: str) -> float:
    part = r"(\d{1,6}(?:\.\d+)?) ?([smh])"
    parts = re.findall(part, text) if re.fullmatch(f"(?:{part})+", text) else []
    if seconds := sum(float(count) * {"s": 1, "m": 60, "h": 3600}[unit] for count, unit in parts):
        return seconds
    raise InputError(f"--budget: {text!r} is not a time.", "Give a number and a unit, such as 30m or 1h30m.")
