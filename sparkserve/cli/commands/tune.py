import re
from typing import Any

import click

from sparkserve.bench import tuning
from sparkserve.cli import output, parameters, sweep_parameters
from sparkserve.cli.help_sections import SectionedCommand
from sparkserve.cli.output import Result
from sparkserve.cli.views.tune import TuneReporter, describe_offers, describe_search
from sparkserve.core.errors import InputError


@click.command("tune", cls=SectionedCommand)
@parameters.model
@parameters.engine_flags
@click.option(
    "--goal", type=click.Choice(["latency", "throughput"]), help="By default, latency; throughput for a batch."
)
@click.option("--lossy", is_flag=True, help="Also try FP8 weights and KV, and measure what each costs in fidelity.")
@click.option("--budget", metavar="TIME", default="30m", help="Such as 90s, 30m or 2h. By default, 30m.")
@click.option("--dry-run", is_flag=True, help="List the candidates, and start nothing.")
@click.option("--forget", is_flag=True, help="Delete this model's trials and tuned settings, and start nothing.")
@sweep_parameters.add_options(several=False, streams="1 for latency; --users, or up to 64, for throughput")
@parameters.timeout
@parameters.min_free
@parameters.planning
@parameters.variables
@parameters.as_json
def command(
    model: str,
    goal: str | None,
    lossy: bool,
    budget: str,
    dry_run: bool,
    forget: bool,
    timeout: float | None,
    **values: Any,
) -> Result[object]:
    """Try other settings for MODEL, and keep those that are faster here. plan, up and emit then use them.

    With --workload, it sends that traffic, and only plans for that workload use the result.
    Stop it at any time: the same command goes on from the last finished trial.
    """
    how = tuning.TuneOptions(goal, _parse_budget(budget), sweep_parameters.take_sizes(values), timeout, lossy)
    if dry_run and forget:
        raise click.UsageError("--dry-run and --forget do not go together.")
    overrides = parameters.parse_options(values)
    if forget:
        return Result(
            None, [f"No tuned settings are kept for {output.sanitize(tuning.forget_tuning(model, overrides))}."]
        )
    if dry_run:
        return describe_offers(tuning.list_offers(model, overrides, how))
    tuned = tuning.tune_model(model, overrides, how, TuneReporter())
    return describe_offers(tuned) if isinstance(tuned, tuning.Offers) else describe_search(tuned)


def _parse_budget(text: str) -> float:
    part = r"(\d{1,6}(?:\.\d+)?) ?([smh])"
    parts = re.findall(part, text) if re.fullmatch(f"(?:{part})+", text) else []
    if seconds := sum(float(count) * {"s": 1, "m": 60, "h": 3600}[unit] for count, unit in parts):
        return seconds
    raise InputError(f"--budget: {text!r} is not a time.", "Give a number and a unit, such as 30m or 1h30m.")
