"""Starts a server again, as the command that first started it would today."""

import os
import shlex
from dataclasses import replace

import msgspec

from sparkserve.core.errors import InputError
from sparkserve.core.events import Happened, Reporter, report_steps
from sparkserve.core.options import Options, spell_flag
from sparkserve.core.planned import IDLE, PlannedModel
from sparkserve.core.project import Project
from sparkserve.resolve import lineup
from sparkserve.runtime import api_key, orders, supervisor
from sparkserve.runtime.keeper.messages import STOP_QUICKLY
from sparkserve.runtime.spare import Spare
from sparkserve.startup import cluster, origins, provide, up
from sparkserve.startup.start import ReadyServer, StartOptions
from sparkserve.store import config, servers
from sparkserve.store import origins as stored
from sparkserve.store.origins import Origin
from sparkserve.store.servers import ServerRecord


def choose_running(*, everything: bool) -> list[ServerRecord]:
    """Return the only server that is running; with `everything`, all. A gateway stands for its models."""
    separate = [server for server in servers.list_running() if not server.gateway]
    if not separate and not everything:
        raise InputError("No server is running.", "Name one that has ended, or start one with: sparkserve up MODEL")
    if len(separate) > 1 and not everything:
        fix = f"Name one ({', '.join(server.name for server in separate)}), or pass --all."
        raise InputError(f"{len(separate)} servers are running.", fix)
    return separate


def find_ended(name: str, project: Project) -> ServerRecord:
    """Return the record of the last server that ran under this name or alias."""
    if last := stored.load_last(name) or stored.load_last(config.expand_alias(name, project)):
        return last[0]
    raise servers.explain_unknown(name)


def recall_origin(server: ServerRecord, *, force: bool) -> Origin:
    """Return the command that started a server, or refuse if it could not be brought back as it was."""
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
    if not os.path.isdir(origin.folder):
        fix = "Stop it with `sparkserve down`, and start it from another folder."
        raise InputError(f"The folder that it was started in is gone: {origin.folder}.", fix, code="no-origin")
    return msgspec.structs.replace(origin, is_managed=False)


def restart_server(server: ServerRecord, changes: Options, how: StartOptions, reporter: Reporter) -> ReadyServer:
    """Restart a server with `changes` on top of its options. Any refusal comes while it still runs."""
    origin = recall_origin(server, force=how.force)
    if kept := [
        spell_flag(name) if name != "args" else "the flags after --"
        for name in origin.values
        if name not in changes.given
    ]:
        reporter.report(Happened(f"These stay as they were typed, whatever its entry says: {', '.join(kept)}."))
    overrides = replace(origins.recall_overrides(origin), **changes.given)
    origin = msgspec.structs.replace(origin, values=config.convert_values(overrides.given))
    how = replace(how, timeout=how.timeout or origin.timeout, verify=how.verify and origin.verify)
    how = replace(how, force=how.force or origin.force)
    word = origins.find_typed_name(origin, overrides, server.name)
    with Spare() as spare:
        how = replace(how, spare=spare)
        make_way(server, word, overrides, how, reporter)
        if server.hosts:
            model = cluster.prepare_cluster(word, overrides, ",".join(server.hosts), how, reporter)
        else:
            (model,) = lineup.plan_models([word], overrides)
        return up.start_detached(model, origin, how, reporter, _find_old_port(server))


def make_way(server: ServerRecord, word: str, overrides: Options, how: StartOptions, reporter: Reporter) -> None:
    """Stop a server, once the model that is to take its place is known to fit and is on this machine."""
    (preview,) = lineup.plan_models([word], replace(overrides, nodes=len(server.hosts) or overrides.nodes), IDLE)
    lineup.require_fit([preview], force=how.force)
    require_key(server, bool(api_key.find_own_key(preview.plan)))
    if gateway := servers.find_gateway():
        orders.fetch_terms(gateway)  # it must be within reach, since the next start borrows from it
    provide.provide_model(preview, reporter, install=how.install, force=how.force)
    if how.spare and servers.is_running(server):
        how.spare.make(preview)
        with report_steps(reporter) as step:
            step("importing the engine while the old one serves")
            how.spare.wait_until_ready()
    plan = preview.plan
    aborts = server.engine == plan.facts.engine.name and plan.flags.drain and plan.given.value(plan.flags.drain) is None
    stop_for_restart(server, overrides.project, reporter, STOP_QUICKLY if aborts else b"stop\n")


def stop_for_restart(server: ServerRecord, project: Project, reporter: Reporter, order: bytes = b"stop\n") -> None:
    if servers.is_running(server):
        reporter.report(Happened(f"Stopping {server.name}."))
        supervisor.stop_named([server.name], project, everything=False, order=order)


def require_key(server: ServerRecord, has_own: bool = False) -> None:
    """Refuse a restart from a shell that lacks the server's key, which would leave the server open."""
    if server.has_key and not has_own and not api_key.read_from_environment():
        message = f"{server.name} has an API key, and would have none if it were started from this shell."
        fix = f"Set {api_key.KEY_VARIABLE}. To drop the key, stop it with `sparkserve down` and start it anew."
        raise InputError(message, fix, code="no-key")


def find_replaceable(model: PlannedModel) -> tuple[ServerRecord, list[str]] | None:
    """Return the model's own server and what differs, if it has other settings and no program manages it."""
    server = next((each for each in servers.list_running() if each.name == model.server_name), None)
    if not server or not (origin := stored.find(server)) or origin.is_managed or server.hosts or server.is_gateway:
        return None
    return (server, changes) if (changes := origins.list_changes(server, model)) else None


def _find_old_port(server: ServerRecord) -> int | None:
    """Return a server's old port, which its clients know, unless another server has taken it."""
    return None if any(each.port == server.port for each in servers.list_running()) else server.port
