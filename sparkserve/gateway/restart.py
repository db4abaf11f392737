"""Restarts whatever a name stands for: a server of `up`, a model behind the gateway, or the gateway itself."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from sparkserve.core.errors import InputError
from sparkserve.core.events import Happened, Reporter
from sparkserve.core.planned import IDLE
from sparkserve.gateway import orders
from sparkserve.resolve import origins
from sparkserve.sharing import swapping
from sparkserve.startup import restart
from sparkserve.startup.start import ReadyServer, StartOptions
from sparkserve.store import config, servers
from sparkserve.store import origins as stored
from sparkserve.store.origins import Origin
from sparkserve.store.servers import ServerRecord


def choose_servers(names: Sequence[str], *, everything: bool) -> list[ServerRecord]:
    """With no names, the only server that is running; with `everything`, all. A named one may have ended."""
    if names:
        return list({server.name: server for server in map(_find_server, names)}.values())
    separate = [server for server in servers.list_running() if not server.gateway]
    if not separate and not everything:
        raise InputError("No server is running.", "Name one that has ended, or start one with: sparkserve up MODEL")
    if len(separate) > 1 and not everything:
        fix = f"Name one ({', '.join(server.name for server in separate)}), or pass --all."
        raise InputError(f"{len(separate)} servers are running.", fix)
    return separate


def restart_server(
    server: ServerRecord, values: Mapping[str, Any], how: StartOptions, reporter: Reporter
) -> ReadyServer | ServerRecord:
    """What the gateway starts is known here only by its record."""
    if server.gateway:
        return _restart_behind_gateway(server, values, reporter)
    origin = restart.recall_origin(server, force=how.force)
    if server.is_gateway:
        return _restart_gateway(server, origin, values, how, reporter)
    return restart.restart_server(server, origin, values, how, reporter)


def _find_server(name: str) -> ServerRecord:
    if server := servers.find_running(name):
        return server
    if (gateway := servers.find_gateway()) and (model := orders.list_models(gateway).get(name)):
        return replace(gateway, name=model["root"], gateway=gateway.url, is_gateway=False)
    if last := stored.load_last(name) or stored.load_last(config.expand_alias(name)):
        return last[0]
    raise servers.explain_unknown(name)


def _restart_behind_gateway(server: ServerRecord, values: Mapping[str, Any], reporter: Reporter) -> ServerRecord:
    if values:
        message = f"The gateway starts {server.name}, with the options of its entry."
        raise InputError(message, "Change them with `sparkserve add`, and the gateway restarts it by itself.")
    if not (gateway := servers.find_gateway()):
        raise InputError(f"The gateway of {server.name} is stopping.", "Start it with: sparkserve serve")
    reporter.report(Happened(f"The gateway restarts {server.name} once its requests have ended."))
    orders.send_order(gateway, orders.RESTART, server.name)
    return servers.require_running(server.name)


def _restart_gateway(
    server: ServerRecord, origin: Origin, values: Mapping[str, Any], how: StartOptions, reporter: Reporter
) -> ServerRecord:
    from sparkserve.gateway import detach  # the web server is slow to import
    from sparkserve.gateway.server import Gateway, ServeOptions

    restart.require_key(server)
    how = replace(how, timeout=how.timeout or origin.timeout, verify=how.verify and origin.verify, force=False)
    options = ServeOptions(
        how, origin.queue_limit or ServeOptions.queue_limit, origin.hang_seconds or ServeOptions.hang_seconds
    )
    values = {**origin.values, **values, "port": server.port}
    with origins.revisit(origin):
        seating = swapping.plan_division(origin.models, values, IDLE)
        if seating.faults and (origin.models or not seating.allotments):
            raise next(iter(seating.faults.values()))
        restart.stop_for_restart(server, reporter)
        gateway = Gateway(origin.models, values, options, reporter)
        detach.run_detached(gateway)
    return gateway.record
