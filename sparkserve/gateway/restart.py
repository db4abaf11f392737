"""Restarts a model behind the gateway, or the gateway itself."""

from dataclasses import replace

from sparkserve.core.command import LOOPBACK
from sparkserve.core.errors import InputError
from sparkserve.core.events import Happened, Reporter
from sparkserve.core.options import Options
from sparkserve.core.planned import IDLE
from sparkserve.runtime import orders, ports, supervisor
from sparkserve.sharing import swapping
from sparkserve.startup import origins, restart
from sparkserve.startup.start import StartOptions
from sparkserve.store import servers
from sparkserve.store.servers import ServerRecord


def find_model(name: str) -> ServerRecord | None:
    """Return a record for a model of the running gateway, whether or not it is loaded."""
    if (gateway := servers.find_gateway()) and (model := orders.list_models(gateway).get(name)):
        return replace(gateway, name=model["root"], gateway=gateway.url, is_gateway=False)
    return None


def restart_model(server: ServerRecord, changes: Options, reporter: Reporter) -> ServerRecord:
    if changes.given:
        message = f"The gateway starts {server.name}, with the options of its entry."
        raise InputError(message, "Change them with `sparkserve add`, and the gateway restarts it by itself.")
    if not (gateway := servers.find_gateway()):
        raise InputError(f"The gateway of {server.name} is stopping.", "Start it with: sparkserve serve")
    reporter.report(Happened(f"The gateway restarts {server.name} once its requests have ended."))
    orders.send_order(gateway, orders.RESTART, server.name)
    return servers.require_running(server.name)


def restart_gateway(server: ServerRecord, changes: Options, how: StartOptions, reporter: Reporter) -> ServerRecord:
    from sparkserve.gateway import detach  # the web server is slow to import
    from sparkserve.gateway.server import ServeOptions, open_gateway

    origin = restart.recall_origin(server, force=how.force)
    restart.require_key(server)
    how = replace(how, timeout=how.timeout or origin.timeout, verify=how.verify and origin.verify, force=False)
    options = ServeOptions(how, origin.queue_limit, origin.hang_seconds, origin.drain_seconds, default_port=server.port)
    overrides = replace(origins.recall_overrides(origin), **changes.given)
    settings = options.settle(overrides)
    # The old gateway still has its own port, so there only the host can be tried.
    ports.choose_port(settings.host or LOOPBACK, None if settings.port == server.port else settings.port)
    division = swapping.plan_division(origin.models, overrides, IDLE)
    if division.faults and (origin.models or division.is_empty):
        raise next(iter(division.faults.values()))
    if servers.is_running(server):
        reporter.report(Happened("Stopping the gateway once its requests have ended, or after a minute."))
        supervisor.stop_servers([server], orders.STOP_GENTLY)
    gateway = open_gateway(origin.models, overrides, options, reporter)
    detach.run_detached(gateway)
    return gateway.record
