from typing import Any

import click

from sparkserve.cli import parameters
from sparkserve.cli.output import Result
from sparkserve.cli.views.lineup import describe_lineup
from sparkserve.core.errors import InputError
from sparkserve.core.options import Options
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
def command(models: tuple[str, ...], together: bool, serve: bool, builds: bool, **values: Any) -> Result[object]:
    """Show how MODEL would be served, and why. No weights are downloaded.

    MODEL is a name in sparkserve.toml, a folder, a .gguf file or org/name[:QUANT][@revision]. Flags after -- go to
    the engine and count towards memory. Several models, by default all of sparkserve.toml, get a row each.
    """
    if sum((together, serve, builds)) > 1:
        raise InputError("--together, --serve and --builds ask different questions.", "Give one of them.")
    overrides = parameters.parse_options(values)
    if builds:
        return _rank_builds(models, overrides)
    if serve:
        from sparkserve.cli.views.division import describe_division
        from sparkserve.sharing import swapping

        return describe_division(swapping.preview_division(models, overrides))
    if not together and len(models) != 1:
        return _compare_models(models, overrides)
    return describe_lineup(plan_lineup(models, overrides, at_once=together), listed=together)


def _compare_models(models: tuple[str, ...], overrides: Options) -> Result[object]:
    from sparkserve.cli.views.survey import describe_survey
    from sparkserve.comparing import survey

    return describe_survey(survey.survey_models(models, overrides))


def _rank_builds(models: tuple[str, ...], overrides: Options) -> Result[object]:
    from sparkserve.cli.views.survey import describe_builds
    from sparkserve.comparing import builds

    if len(models) != 1:
        raise InputError("--builds takes one MODEL.", "Such as: sparkserve plan Qwen/Qwen3-8B --builds", code="usage")
    ranking = builds.rank_builds(models[0], overrides)
    return describe_builds(ranking.rows, ranking.original, ranking.findings)
