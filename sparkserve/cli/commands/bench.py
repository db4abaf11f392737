import os
import shlex
from pathlib import Path
from typing import Any

import click

from sparkserve.bench import evaluation, subjects, sweep
from sparkserve.bench.measure import Bench, find_workload
from sparkserve.cli import output, parameters, sweep_parameters
from sparkserve.cli.views.bench import FORMS, SUFFIXES, describe_measurements, write_measurements
from sparkserve.cli.views.terminal import TerminalReporter
from sparkserve.core.errors import InputError
from sparkserve.startup.start import StartOptions


@click.command("bench", cls=parameters.WithModels)
@parameters.models
@click.option("--url", metavar="URL", help="Measure the OpenAI-compatible server there. --name picks its model.")
@sweep_parameters.add_options(several=True, streams="1,16; 64 for a batch")
@click.option(
    "--fidelity",
    is_flag=True,
    help="Measure how far predictions lie from those of the first model, or of one without --quantize.",
)
@click.option("--eval", "tasks", metavar="TASKS", help="Score these lm-evaluation-harness tasks, parted by commas.")
@click.option("--eval-args", metavar="WORDS", help="More for the harness, such as '--limit 200'.")
@click.option("--format", "form", type=click.Choice(FORMS), default="table", help="What to print.")
@click.option("-o", "--output", "files", metavar="FILE", multiple=True, help="Also write a .csv, .md, .html or .json.")
@parameters.timeout
@parameters.min_free
@parameters.no_verify
@parameters.force
@parameters.planning
@parameters.variables
@parameters.as_json
def command(
    models: tuple[str, ...],
    url: str | None,
    fidelity: bool,
    tasks: str | None,
    eval_args: str | None,
    form: str,
    files: tuple[str, ...],
    timeout: float | None,
    no_verify: bool,
    force: bool,
    **values: Any,
) -> int:
    """Measure how fast each MODEL reads and writes, and compare the others with the first.

    A model that is up is measured as it runs. Any other is started, measured and stopped. With one server up, MODEL
    may be left out. --workload sends the traffic of that work, and plans for it too.
    """
    sizes = sweep_parameters.take_sizes(values)
    if models and url is not None:
        raise click.UsageError("Give either a MODEL or --url.")
    if not models and url is None:
        models = (subjects.find_only_server(),)
    overrides = parameters.parse_options(values)
    load = sweep.choose_sweep(find_workload(models, overrides), sizes)
    paths, harness = [_parse_output_file(file) for file in files], _parse_harness(tasks, eval_args)
    bench = Bench(load, harness, StartOptions(timeout, force, verify=not no_verify), TerminalReporter(), fidelity)
    measured = bench.measure_models(models, overrides) if url is None else bench.measure_url(url, overrides)
    result = describe_measurements(measured, form)
    output.render(result)  # before the files, so that a full disk does not lose it
    write_measurements(result.data, measured.findings, paths)
    return result.exit_code


def _parse_harness(tasks: str | None, words: str | None) -> evaluation.Harness | None:
    if tasks is None and words is None:
        return None
    if not (names := [name.strip() for name in (tasks or "").split(",") if name.strip()]):
        raise InputError("No task was named.", "Name some, as in: --eval gsm8k,mmlu_pro")
    try:
        return evaluation.find_harness(names, shlex.split(words or ""))
    except ValueError as error:
        raise InputError(f"--eval-args: {error}.", "Quote it as for a shell.") from None


def _parse_output_file(file: str) -> Path:
    path = Path(file)
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"{file} does not say what to write.", f"End it in one of {', '.join(SUFFIXES)}.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"{file} cannot be written.", "Check the path and its permissions.")
    return path
