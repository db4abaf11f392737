"""What is measured: a URL, a server that is up, or one that was started for the purpose."""

import contextlib
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from sparkserve.bench import prompts
from sparkserve.bench.endpoint import Endpoint
from sparkserve.bench.evaluation import Score
from sparkserve.bench.load import CellResult
from sparkserve.core.engine import list_key_variables
from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.core.events import Planned, Reporter
from sparkserve.core.fidelity import PassageScores
from sparkserve.core.options import Options
from sparkserve.core.plan import Plan
from sparkserve.core.planned import IDLE, PlannedModel
from sparkserve.core.project import Project
from sparkserve.engines import registry
from sparkserve.reporting import speeds
from sparkserve.resolve import entries, lineup, plans
from sparkserve.runtime import api_key, log_reader
from sparkserve.runtime.probe.client import Client
from sparkserve.startup import url_check
from sparkserve.startup.gateway_entries import GatewayEntry
from sparkserve.startup.start import ReadyServer, StartOptions
from sparkserve.store import servers
from sparkserve.store.history import Rate
from sparkserve.store.servers import ServerRecord

_ENOUGH_CORES = 6  # for an engine's processes, our load and a spare


@dataclass
class Subject:
    """One model that is measured: its endpoint, its plan if known, and its results."""

    name: str
    endpoint: Endpoint
    plan: Plan | None = None
    server: ServerRecord | None = None  # if it is one of ours
    pool_tokens: int | None = None
    results: list[CellResult] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    readings: tuple[PassageScores, ...] = ()

    @property
    def ceiling(self) -> float | None:
        return self.plan.decode_ceiling if self.plan else None

    @property
    def waits_for_pool(self) -> bool:
        return not self.plan or self.plan.facts.engine.traits.abilities.waits_for_pool

    @property
    def tokenizer(self) -> Path | None:
        snapshot = self.plan.facts.checkpoint.snapshot if self.plan else None
        return snapshot.folder if snapshot and snapshot.format != "gguf" else None


def reach_url(url: str, name: str | None) -> Subject:
    """Return the subject for a server at any URL."""
    key, is_ours = api_key.find_url_key(base := url_check.parse_base_url(url))
    if "@" in base.split("/")[2]:
        raise InputError("--url holds a user or a password.", f"Put the key in {api_key.KEY_VARIABLE} instead.")
    with contextlib.closing(Client(base, key, ours=is_ours)) as client:
        model = name or url_check.fetch_first_model(client)
    return Subject(model, Endpoint(base, model, key, ours=is_ours))


def find_only_server() -> str:
    """Return the name of the one model that is up. Raise if there are none or several."""
    names = [server.name for server in servers.list_running() if not server.is_gateway]
    if len(names) > 1:
        raise InputError("Several servers are running.", f"Name one or more: {', '.join(names)}.")
    if not names:
        raise InputError("No server is running.", "Give a MODEL to start, or --url.")
    return names[0]


def reach_running(name: str, server: ServerRecord, project: Project) -> Subject:
    """Return the subject for one of our servers that is already up."""
    if server.state != "ready":
        raise SparkserveError(
            f"{server.name} is {server.state}, not ready.", "Wait until it is ready.", code="not-ready"
        )
    if server.task not in (None, "generate"):
        raise prompts.explain_other_task(name, str(server.task))
    plan, engine = _replan_server(server, project), registry.load_engines().get(server.engine)
    variables = list_key_variables(engine) if engine else []
    keys = [plan.given.value(plan.flags.api_key), *map(plan.env.get, variables)] if plan else []
    keys += [api_key.read_from_environment(), *map(os.environ.get, variables)]
    pool = _read_pool(log_reader.LogReader(server.log, engine)) if engine else None
    return Subject(name, Endpoint(server.url, server.served_name, next(filter(None, keys), None)), plan, server, pool)


def reach_entry(name: str, entry: GatewayEntry, reporter: Reporter) -> Subject:
    """Load one of the gateway's models, and return the subject for it at the gateway's address."""
    subject = reach_running(name, replace(entry.load(reporter), state="ready"), entry.project)
    return replace(subject, endpoint=replace(subject.endpoint, key=api_key.find_server_key(entry.gateway)))


def reach_started(name: str, ready: ReadyServer) -> Subject:
    """Return the subject for a server that was started to be measured."""
    server, launch = ready.process.server, ready.process.launch
    endpoint = Endpoint(server.url, server.served_name, launch.key)
    exact = launch.plan.settings.kv_cache_tokens if launch.plan.facts.engine.traits.abilities.exact_sizes else None
    return Subject(name, endpoint, launch.plan, server, _read_pool(ready.process.log) or exact)


def pass_on_spare(start_options: StartOptions, following: PlannedModel | None) -> StartOptions:
    """Return options with which a start makes a spare for the next, if its imports cannot slow what is measured."""
    has_idle_core = following and following.plan.facts.machine.gpus and len(os.sched_getaffinity(0)) >= _ENOUGH_CORES
    return replace(start_options, next_model=following if has_idle_core else None)


def require_measurable(model: PlannedModel, reporter: Reporter, *, force: bool = False) -> None:
    """Raise unless `bench` and `tune` can start this model: it writes text, fits one machine and has an engine."""
    facts = model.plan.facts
    if facts.checkpoint.task != "generate":
        raise prompts.explain_other_task(facts.checkpoint.name, facts.checkpoint.task)
    if (model.options.nodes or 1) > 1:
        raise InputError("Only one machine can be started from here.", "Start the cluster, and use: bench --url URL")
    if model.plan.verdict == "no" and not force:
        reporter.report(Planned(model.plan))
        raise lineup.DoesNotFit([model])
    if not facts.release.install and not model.options.image:
        message = f"{facts.engine_label} is not installed."
        raise SparkserveError(message, f"Run: {facts.install_command}", code="no-engine")


def record_rate(plan: Plan, results: Sequence[CellResult]) -> None:
    """Store one stream's decode rate for `plan` to show. Call it only with the plan that really ran."""
    alone = [each for each in results if each.cell.streams == 1 and each.values("decode_tok_s")]
    if shortest := min(alone, key=lambda each: each.cell.length, default=None):
        values = shortest.values("decode_tok_s")
        with contextlib.suppress(OSError):  # the measurement matters more than the note of it
            speeds.record_rate(plan, Rate(statistics.fmean(values), min(values), max(values), str(shortest.cell)))


def _replan_server(server: ServerRecord, project: Project) -> Plan | None:
    """Plan a running server again for an idle machine, to get its size and decode ceiling.

    Return None if that fails, since a server can be measured without them.
    """
    model = f"{server.model}@{server.commit}" if server.commit else server.model
    with contextlib.suppress(SparkserveError):
        name = server.name if server.name in entries.list_names(project) else model
        _, options = entries.resolve_model(name, Options(project=project))
        return plans.plan_model(model, replace(options, engine=server.engine, offline=True), IDLE).plan
    return None


def _read_pool(log: log_reader.LogReader) -> int | None:
    log.catch_up()
    return int(log.number("kv_tokens") or 0) or None
