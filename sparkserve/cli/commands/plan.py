from typing import Any

import click

from sparkserve.cli import parameters
from sparkserve.cli.views.lineup import show_lineup
from sparkserve.cli.views.plan import EXIT_CODES
from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.resolve import lineup
from sparkserve.sharing.together import plan_lineup


@click.command("plan", cls=parameters.WithModels)
@parameters.models
@parameters.together
@click.option("--serve", is_flag=True, help="Show how `serve` would share the memory, and what each swap costs.")
@click.option("--builds", is_flag=True, help="Find the model's quantized builds on the Hub, and rank them.")
@parameters.swapping
@parameters.planning
@parameters.variables
@parameters.as_json
def command(models: tuple[str, ...], together: bool, serve: bool, builds: bool, **values: Any) -> int:
    """Show how MODEL would be served, and why. No weights are downloaded.

    MODEL is a name in sparkserve.toml, a folder or org/name[@revision]. Flags after -- go to the engine and count
    towards memory. Several models, by default all of sparkserve.toml, get a row each.
    """
    if sum((together, serve, builds)) > 1:
        raise InputError("--together, --serve and --builds ask different questions.", "Give one of them.")
    if builds:
        return _rank_builds(models, values)
    if serve:
        from sparkserve.cli.views.seating import show_seating
        from sparkserve.sharing import swapping

        return EXIT_CODES[show_seating(swapping.preview_division(models, values))]
    if not together and len(models) != 1:
        return _compare_models(models, values)
    planned = plan_lineup(models, values, at_once=together)
    show_lineup(planned.models, listed=together, left_out=planned.findings)
    return planned.exit_code or EXIT_CODES[lineup.judge_lineup(planned.models)]


def _compare_models(models: tuple[str, ...], values: dict[str, Any]) -> int:
    from sparkserve.cli.views.survey import show_survey
    from sparkserve.resolve import survey

    rows = survey.survey_models(models, values)
    show_survey(rows)
    faults = [row.outcome.exit_code for row in rows if isinstance(row.outcome, SparkserveError)]
    return max(faults, default=EXIT_CODES[survey.judge_rows(rows)])


def _rank_builds(models: tuple[str, ...], values: dict[str, Any]) -> int:
    from sparkserve.cli.views.survey import show_survey
    from sparkserve.resolve import builds

    if len(models) != 1:
        raise InputError("--builds takes one MODEL.", "Such as: sparkserve plan Qwen/Qwen3-8B --builds", code="usage")
    ranking = builds.rank_builds(models[0], values)
    best = ranking.rows[0].verdict
    show_survey(ranking.rows, ranking.findings, original=ranking.original, verdict=best)
    return EXIT_CODES[best]
