"""The public functions. Their keywords are the command line's options, and take the same values, such as "32K".

A result has the fields that `--json` prints. An unknown keyword is an error for a type checker, and a SparkserveError
that names the nearest known one when it runs. Threads may call them at once, each with its own `config`.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Never

from sparkserve.core.errors import SparkserveError, explain_os_error
from sparkserve.core.events import Reporter
from sparkserve.core.options import DECLARATIONS, Options
from sparkserve.launchfiles.check import check_command, report_check
from sparkserve.reporting import reports
from sparkserve.reporting.reports import CheckReport as Check
from sparkserve.reporting.reports import FindingReport
from sparkserve.reporting.reports import PlanReport as Plan
from sparkserve.resolve import lineup
from sparkserve.sharing import together
from sparkserve.store import config_search

__all__ = ["Check", "Plan", "RunningServer", "SparkserveError", "check", "plan", "up"]
PathLike = str | os.PathLike[str]
Amount = int | str


@dataclass(frozen=True)
class RunningServer:
    url: str  # an OpenAI client's base URL is this with /v1 after it
    model: str  # the name to give in requests
    plan: Plan
    findings: tuple[FindingReport, ...]  # what the start showed, beyond the plan's own
    _stop: Callable[[], object] = field(repr=False)

    def stop(self) -> None:
        """Returns once all its processes are gone. Leaving the `with` block does the same."""
        self._stop()


def plan(
    model: PathLike,
    *,
    task: str | None = None,
    lora: Mapping[str, PathLike] | None = None,
    context: Amount | None = None,
    users: int | None = None,
    memory: Amount | None = None,
    workload: str | None = None,
    quantize: str | None = None,
    draft: str | None = None,
    keep_kv: Amount | None = None,
    text_only: bool = False,
    trust_remote_code: bool = False,
    name: str | None = None,
    aliases: Sequence[str] = (),
    host: str | None = None,
    port: int | None = None,
    image: str | None = None,
    args: Sequence[object] = (),
    env: Mapping[str, object] | None = None,
    engine: str | None = None,
    engine_version: str | None = None,
    engine_path: PathLike | None = None,
    hardware: str | None = None,
    total_memory: Amount | None = None,
    free_memory: Amount | None = None,
    gpus: int | None = None,
    nodes: int | None = None,
    offline: bool = False,
    config: PathLike | None = None,
    **unknown: Never,
) -> Plan:
    """Plan a launch. `args` lists flags for the engine, and `env` maps its variables."""
    overrides = _parse_options(locals())
    with _explain_os_errors():
        (planned,) = together.plan_lineup([os.fspath(model)], overrides, at_once=False).models
        return reports.report_model(planned)


def check(
    command: str | Sequence[str],
    *,
    name: str | None = None,
    engine: str | None = None,
    engine_version: str | None = None,
    engine_path: PathLike | None = None,
    hardware: str | None = None,
    total_memory: Amount | None = None,
    free_memory: Amount | None = None,
    gpus: int | None = None,
    nodes: int | None = None,
    offline: bool = False,
    config: PathLike | None = None,
    **unknown: Never,
) -> Check:
    """Judge an engine's command: a list of words, shell text, or the path of a launch file.

    Of several servers, `name` picks one; by default the result is that of the worst.
    """
    options = _parse_options(locals())
    with _explain_os_errors():
        return report_check(check_command([command] if isinstance(command, str) else command, options))


@contextlib.contextmanager
def up(
    model: PathLike,
    *,
    task: str | None = None,
    lora: Mapping[str, PathLike] | None = None,
    context: Amount | None = None,
    users: int | None = None,
    memory: Amount | None = None,
    workload: str | None = None,
    quantize: str | None = None,
    draft: str | None = None,
    keep_kv: Amount | None = None,
    text_only: bool = False,
    trust_remote_code: bool = False,
    name: str | None = None,
    aliases: Sequence[str] = (),
    host: str | None = None,
    port: int | None = None,
    image: str | None = None,
    args: Sequence[object] = (),
    env: Mapping[str, object] | None = None,
    engine: str | None = None,
    engine_version: str | None = None,
    engine_path: PathLike | None = None,
    hardware: str | None = None,
    total_memory: Amount | None = None,
    free_memory: Amount | None = None,
    gpus: int | None = None,
    nodes: int | None = None,
    offline: bool = False,
    config: PathLike | None = None,
    min_free: Amount | None = None,
    hosts: Sequence[str] = (),
    timeout: float | None = None,
    install: bool = False,
    verify: bool = True,
    force: bool = False,
    **unknown: Never,
) -> Iterator[RunningServer]:
    """Serve a model for the length of a `with` block. It prints nothing, and leaves nothing running.

    With `install`, a missing engine is installed, as with `--yes`.
    """
    overrides = _parse_options(locals())
    from sparkserve.startup import cluster  # a plan need not load the HTTP client
    from sparkserve.startup.start import StartOptions, start

    how, silent = StartOptions(timeout=timeout, force=force, verify=verify, install=install), Reporter()
    with contextlib.ExitStack() as serving:
        with _explain_os_errors():
            if hosts:
                planned = [cluster.prepare_cluster(os.fspath(model), overrides, ",".join(hosts), how, silent)]
            else:
                planned = lineup.plan_models([os.fspath(model)], overrides)
            (ready,) = serving.enter_context(start(planned, how, silent))
        launch, findings = ready.process.launch, reports.report_findings(ready.findings)
        report = reports.report_plan(launch.plan, launch.command)
        yield RunningServer(launch.url, launch.site.served_name, report, findings, serving.close)


def _parse_options(arguments: Mapping[str, Any]) -> Options:
    """Parse the keywords that a public function was called with."""
    with _explain_os_errors():
        project = config_search.find_current_project(arguments["config"] and os.fspath(arguments["config"]))
    written = {name: value for name, value in arguments.items() if name in DECLARATIONS}
    return Options.parse(written | arguments["unknown"], project)


@contextlib.contextmanager
def _explain_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise explain_os_error(error) from error
