"""Starts the servers of a command, and records the command so that `restart` and `ps` can repeat it."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import msgspec

from sparkserve.core.events import Reporter
from sparkserve.core.planned import PlannedModel
from sparkserve.runtime import launch
from sparkserve.startup import origins
from sparkserve.startup.start import ReadyServer, StartOptions, start
from sparkserve.store import origins as stored
from sparkserve.store import servers
from sparkserve.store.origins import Origin


@contextlib.contextmanager
def start_from_origin(
    models: Sequence[PlannedModel], origin: Origin, how: StartOptions, reporter: Reporter, port: int | None = None
) -> Iterator[list[ReadyServer]]:
    """Start models, and record what `restart` and `ps` need. `port` is for a model that asks for none."""
    placed = [replace(each, options=replace(each.options, port=each.options.port or port)) for each in models]
    origin = msgspec.structs.replace(origin, timeout=how.timeout, verify=how.verify, force=how.force)
    with start(placed, how, reporter) as ready:
        for model, each in zip(models, ready, strict=True):
            each.process.amend_record(options=origins.digest_options(model))
            stored.save(each.process.server, origin)
        yield ready


def start_detached(
    model: PlannedModel, origin: Origin, how: StartOptions, reporter: Reporter, port: int | None = None
) -> ReadyServer:
    with start_from_origin([model], origin, replace(how, detach=True), reporter, port) as (ready,):
        ready.process.detach()
    return ready


def refuse_twins(models: Sequence[PlannedModel]) -> None:
    """Refuse a model whose server runs already. Call it before the verdict, which that server's memory spoils."""
    running = {server.name: server for server in servers.list_running()}
    if model := next((model for model in models if model.server_name in running), None):
        twin = running[model.server_name]
        raise launch.explain_twin(twin, origins.list_changes(twin, model))
