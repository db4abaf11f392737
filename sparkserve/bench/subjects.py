"""What is measured: a URL, a server that is up, or one that was started for the purpose."""

import contextlib
import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from sparkserve.bench.endpoint import Endpoint
from sparkserve.bench.evaluation import Score
from sparkserve.bench.load import Result
from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.core.plan import Plan
from sparkserve.resolve import entries, plans
from sparkserve.runtime import exposure, logs, remote
from sparkserve.runtime.client import Client
from sparkserve.runtime.supervisor import Running
from sparkserve.store.servers import Server


@dataclass
class Subject:
    name: str
    endpoint: Endpoint
    plan: Plan | None = None
    server: Server | None = None  # if it is one of ours
    pool_tokens: int | None = None
    results: list[Result] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)

    @property
    def ceiling(self) -> float | None:
        return self.plan.decode_ceiling if self.plan else None

    @property
    def tokenizer(self) -> Path | None:
        return self.plan.facts.checkpoint.snapshot.folder if self.plan else None


def at_url(url: str, name: str | None) -> Subject:
    base, key = remote.base_url(url), exposure.key_from_environment()
    if "@" in base.split("/")[2]:
        raise InputError("--url holds a user or a password.", f"Put the key in {exposure.KEY_VARIABLE} instead.")
    with contextlib.closing(Client(base, key, ours=False)) as client:
        model = name or remote.first_model(client)
    return Subject(model, Endpoint(base, model, key, ours=False))


def already_up(name: str, server: Server) -> Subject:
    if server.state != "ready":
        raise SparkserveError(f"{server.name} is still starting.", "Wait until it is ready.", code="not-ready")
    key, plan = exposure.key_from_environment() or os.environ.get("VLLM_API_KEY"), _plan_of(server)
    pool = None
    if plan:
        key = plan.given.value("--api-key") or plan.env.get("VLLM_API_KEY") or key
        pool = _pool(logs.Reader(server.log, plan.facts.engine))
    return Subject(name, Endpoint(server.url, server.served_name, key), plan, server, pool)


def started(name: str, running: Running) -> Subject:
    server, launch = running.server, running.launch
    endpoint = Endpoint(server.url, server.served_name, launch.key)
    return Subject(name, endpoint, launch.plan, server, _pool(running.log))


def require_text(plan: Plan) -> None:
    checkpoint = plan.facts.checkpoint
    if checkpoint.task != "generate":
        message = f"{checkpoint.name} is made to {checkpoint.task}, and only generating text is measured."
        raise InputError(message, "Name a model that writes text.")


def _plan_of(server: Server) -> Plan | None:
    """Made again for an idle machine, for the size and the ceiling. A server can be measured without them."""
    model = f"{server.model}@{server.commit}" if server.commit else server.model
    with contextlib.suppress(SparkserveError):
        _, options = entries.resolve(server.name if server.name in entries.names() else model, {})
        return plans.plan(model, replace(options, engine=server.engine, idle=True, offline=True))
    return None


def _pool(log: logs.Reader) -> int | None:
    log.catch_up()
    return int(log.number("kv_tokens") or 0) or None
