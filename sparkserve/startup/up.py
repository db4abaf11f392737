"""Starts the servers of a command, and records the command so that `restart` and `ps` can repeat it."""

import contextlib
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

import msgspec

from sparkserve.core.errors import SparkserveError
from sparkserve.core.events import Reporter
from sparkserve.core.planned import PlannedModel
from sparkserve.startup import origins
from sparkserve.startup.start import ReadyServer, StartOptions, start
from sparkserve.store import origins as stored
from sparkserve.store import servers
from sparkserve.store.origins import Origin
from sparkserve.store.servers import ServerRecord


@contextlib.contextmanager
def start_from_origin(
    models: Sequence[PlannedModel], origin: Origin, how: StartOptions, reporter: Reporter, port: int | None = None
) -> Iterator[list[ReadyServer]]:
    """As `start`, and keeps what `restart` and `ps` need. `port` is for a model that asks for none."""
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
    """Ahead of the verdict, which a model's own server may spoil by the memory that it holds."""
    running = {server.name: server for server in servers.list_running()}
    if model := next((model for model in models if model.name in running), None):
        raise _explain_twin(running[model.name], model)


def _explain_twin(server: ServerRecord, model: PlannedModel) -> SparkserveError:
    name, changes = shlex.quote(server.name), origins.list_changes(server, model)
    differs = f", with other settings: {', '.join(changes)}" if changes else ""
    message = f"{server.name} is already {server.state} at {server.gateway or server.url}{differs}."
    fix = (
        f"To take up changes to its entry: sparkserve restart {name}. To stop it: sparkserve down {name}. "
        "To run a second, give it another --name."
    )
    return SparkserveError(message, fix, code="already-running")
