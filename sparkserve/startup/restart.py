"""Starts servers so that they can be started again, and does that."""

import contextlib
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.core.events import Happened, Reporter
from sparkserve.core.options import spell_flag
from sparkserve.core.planned import IDLE, PlannedModel
from sparkserve.resolve import lineup, origins
from sparkserve.runtime import api_key, supervisor
from sparkserve.startup import cluster, provide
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


def recall_origin(server: ServerRecord, *, force: bool) -> Origin:
    """Refuses a server that could not be brought back as it was."""
    name, origin = shlex.quote(server.name), stored.find(server)
    by_hand = f"Stop it with `sparkserve down {name}`, and start it as before."
    if not origin:
        why = "it is still starting" if server.state == "starting" else "the command that started it is not known"
        raise InputError(f"{server.name} cannot be restarted: {why}.", by_hand, code="no-origin")
    if origin.withheld:
        message = f"{server.name} was started with a secret on its command line, and secrets are not kept."
        raise InputError(message, by_hand, code="no-origin")
    if origin.is_managed and not force and servers.is_running(server):
        message = f"Another program, such as systemd or llama-swap, runs {server.name} and would lose track of it."
        fix = "Restart it there, as with `systemctl --user restart UNIT`. To take it over, add --force."
        raise InputError(message, fix, code="managed")
    return msgspec.structs.replace(origin, is_managed=False)


def restart_server(
    server: ServerRecord, origin: Origin, values: Mapping[str, Any], how: StartOptions, reporter: Reporter
) -> ReadyServer:
    """With `values` over the options that it was given. Whatever can be refused is refused while it still runs."""
    if kept := [
        spell_flag(name) if name != "args" else "the flags after --" for name in origin.values if name not in values
    ]:
        reporter.report(Happened(f"These stay as they were typed, whatever its entry says: {', '.join(kept)}."))
    origin = msgspec.structs.replace(origin, values={**origin.values, **values})
    how = replace(how, timeout=how.timeout or origin.timeout, verify=how.verify and origin.verify)
    how = replace(how, force=how.force or origin.force)
    with origins.revisit(origin):
        word = origins.find_typed_name(origin, server.name)
        make_way(server, word, origin.values, how, reporter)
        if server.hosts:
            model = cluster.prepare_cluster(word, origin.values, ",".join(server.hosts), how, reporter)
        else:
            (model,) = lineup.plan_models([word], origin.values)
        return start_detached(model, origin, how, reporter, _find_spare_port(server))


def make_way(server: ServerRecord, word: str, values: Mapping[str, Any], how: StartOptions, reporter: Reporter) -> None:
    """Stop a server, once the model that is to take its place is known to fit and is on this machine."""
    (preview,) = lineup.plan_models([word], {**values, "nodes": len(server.hosts)} if server.hosts else values, IDLE)
    lineup.require_fit([preview], force=how.force)
    require_key(server, bool(api_key.find_own_key(preview.plan)))
    provide.provide_model(preview, reporter, install=how.install, force=how.force)
    stop_for_restart(server, reporter)


def stop_for_restart(server: ServerRecord, reporter: Reporter) -> None:
    if servers.is_running(server):
        reporter.report(Happened(f"Stopping {server.name}."))
        supervisor.stop_named([server.name], everything=False)


def require_key(server: ServerRecord, has_own: bool = False) -> None:
    """A restart from a shell that lacks the key must not leave the server open."""
    if server.has_key and not has_own and not api_key.read_from_environment():
        message = f"{server.name} has an API key, and would have none if it were started from this shell."
        fix = f"Set {api_key.KEY_VARIABLE}. To drop the key, stop it with `sparkserve down` and start it anew."
        raise InputError(message, fix, code="no-key")


def find_replaceable(model: PlannedModel) -> tuple[ServerRecord, list[str]] | None:
    """The model's own server and what differs, if it runs with other settings and no other program looks after it."""
    server = next((each for each in servers.list_running() if each.name == model.name), None)
    if not server or not (origin := stored.find(server)) or origin.is_managed or server.hosts or server.is_gateway:
        return None
    return (server, changes) if (changes := origins.list_changes(server, model)) else None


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


def _find_spare_port(server: ServerRecord) -> int | None:
    """Its clients know its port, so it keeps that, unless another server has taken it since it ended."""
    return None if any(each.port == server.port for each in servers.list_running()) else server.port
