"""Finds the address of a named model: a running server's, the gateway's, or that of a new server."""

import contextlib
import shlex
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import httpx

from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.core.events import Happened, Reporter, report_findings
from sparkserve.core.finding import Finding
from sparkserve.core.options import Options, Workload, spell_flag
from sparkserve.core.planned import PlannedModel
from sparkserve.core.project import Project
from sparkserve.engines import routes
from sparkserve.placement import sites
from sparkserve.resolve import entries, lineup
from sparkserve.runtime import api_key, launch, orders
from sparkserve.runtime.probe.client import Client
from sparkserve.startup import origins, up
from sparkserve.startup.start import StartOptions
from sparkserve.store import config, gateway_keys, servers
from sparkserve.store.origins import Origin
from sparkserve.store.servers import ServerRecord

_ANSWER_SECONDS = 30
_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Connection:
    name: str  # of the server, or of the gateway's entry
    url: str
    model: str  # the name to give in requests
    context: int | None
    parses_tools: bool | None  # None where it is not known
    key: str | None = field(repr=False)
    gateway: ServerRecord | None = None
    is_loaded: bool = True
    is_remote: bool = False  # it was given by its URL, and its certificate is checked
    unstarted: tuple[PlannedModel, Origin] | None = None  # no server runs, and the other fields are a forecast


def find_connection(
    name: str | None, overrides: Options, reporter: Reporter, workload: Workload | None = None
) -> Connection:
    """Return the connection to a model, without starting anything.

    `overrides`, and `workload` if the entry has none, shape the plan of a model that is not up.
    """
    name = name or _choose_model(overrides, workload)
    found = _find_served(name, overrides.project, reporter)
    if not (found and found.gateway):
        _check_preset(name, overrides.project, reporter)
    if not found:
        is_unset = not entries.resolve_model(name, overrides)[1].workload
        chosen = replace(overrides, workload=workload) if is_unset else overrides
        (model,) = lineup.plan_models([name], chosen)
        if not (found := _find_same_model(model, reporter)):
            return _forecast_connection(model, origins.capture_origin([name], chosen))
    if unused := [spell_flag(key) for key in overrides.given if key != "offline"]:
        message = f"{found.name} is served already, so {', '.join(unused)} changes nothing."
        report_findings(reporter, [Finding("warning", "already-running", message, advise_change(found, "OPTIONS"))])
    return found


def open_connection(found: Connection, start_options: StartOptions, reporter: Reporter) -> Connection:
    """Start or load the model if need be, and return once it answers. A server that this starts is left running."""
    if found.unstarted:
        process = up.start_detached(*found.unstarted, start_options, reporter).process
        server, name = process.server, shlex.quote(found.name)
        reporter.report(Happened(f"{server.name} is ready at {server.url}/v1, until: sparkserve down {name}"))
        return _describe_server(server, process.launch.key)
    if found.gateway and not found.is_loaded:  # a client would time out while it starts
        reporter.report(Happened(f"The gateway is loading {found.name}."))
        orders.send_order(found.gateway, orders.LOAD, found.model)
    return replace(found, is_loaded=True)


def advise_change(connection: Connection, options: str) -> str:
    """Return advice on how to give the model these options, however it is served."""
    if connection.unstarted:
        return f"Add {options}."
    if connection.is_remote:
        return f"Ask its owner for {options}."
    command = "add" if connection.gateway else "restart"
    return f"Run `sparkserve {command} {shlex.quote(connection.name)} {options}`."


def _check_preset(name: str, project: Project, reporter: Reporter) -> None:
    """Raise InputError for a preset that no gateway serves. One with its entry's own name gets only a warning."""
    try:
        found = config.load(project)
    except InputError:  # a running server can be reached all the same
        return
    if name in found.presets:
        message = f"{name} is a preset, and no gateway serves it."
        fix = f"Only the gateway applies presets. Serve {found.presets[name].model} with: sparkserve serve -d"
        if not found.find_entry(name):
            raise InputError(message, fix, code="no-gateway")
        report_findings(reporter, [Finding("warning", "preset-unused", message, fix)])


def _choose_model(overrides: Options, workload: Workload | None) -> str:
    """Choose a model that writes text: the one meant for the workload, else the one that is up, else the only one."""
    meant, loaded, known = set(), set(), set()
    for server in servers.list_running():
        if server.is_gateway:
            listed = [each for each in orders.list_models(server).values() if each.get("task") == "generate"]
            known |= {each["root"] for each in listed}
            meant |= {each["root"] for each in listed if each["workload"] == (workload or "chat")}
        elif server.task in ("generate", None) and server.state != "asleep":
            loaded.add(server.name)
    if not (loaded or known) and entries.list_names(overrides.project):
        planned = lineup.plan_entries((), overrides).models
        writers = [model for model in planned if model.plan.facts.checkpoint.task == "generate"]
        known = {model.name for model in writers}
        meant = {model.name for model in writers if model.options.workload == (workload or "chat")}
    if not (names := sorted(meant or loaded or known)):
        fix = "Give a MODEL: a folder, org/name, or a name in sparkserve.toml."
        raise InputError("No model was named, and none that writes text is running or listed.", fix, code="no-models")
    return require_one_name(names)


def require_one_name(names: Sequence[str]) -> str:
    if len(names) > 1:
        raise InputError(f"{len(names)} models could be meant.", f"Name one: {', '.join(names)}.", code="no-models")
    return names[0]


def _find_same_model(model: PlannedModel, reporter: Reporter) -> Connection | None:
    """Return the connection to a model that was named by its folder or repo, and is served under another name."""
    snapshot = model.plan.facts.checkpoint.snapshot
    server, gateway = servers.find_running(model.name), servers.find_gateway()
    names = [server.name] if server and str(snapshot.path) in server.paths else []
    if gateway and not model.options.name:
        listed = orders.list_models(gateway).values()
        names += [each["root"] for each in listed if each.get("folder") == str(snapshot.path)]
    return _find_served(names[0], model.options.project, reporter) if names else None


def _find_served(name: str, project: Project, reporter: Reporter) -> Connection | None:
    """Return the connection to a model that a running server or the gateway serves under this name."""
    server = servers.find_running(name, project)
    if server and not server.gateway and not server.is_gateway:
        return _reach_server(_wait_until_ready(server, reporter), reporter)
    gateway = servers.find_gateway()
    listed = orders.list_models(gateway) if gateway else {}
    word = next(
        (each for each in (name, server and server.name, config.expand_alias(name, project)) if each in listed), None
    )
    if not gateway or not word:
        return None
    model, key = listed[word], _choose_agent_key(gateway)
    require_text_model(word, model.get("task"))
    context, is_loaded = model["max_model_len"], model["state"] == "ready"
    return Connection(
        model["root"], orders.drop_tls(gateway.url), word, context, model.get("parses_tools"), key, gateway, is_loaded
    )


def _choose_agent_key(gateway: ServerRecord) -> str | None:
    """Return the owner's key without its right to manage, or None if the gateway needs none."""
    is_needed = gateway.has_key or gateway_keys.is_closed()
    return gateway_keys.derive_agent_key(gateway_keys.derive_owner_key()) if is_needed else None


def _wait_until_ready(server: ServerRecord, reporter: Reporter) -> ServerRecord:
    name = server.name
    if server.state == "starting":
        reporter.report(Happened(f"Waiting for {name}, which is starting."))
    while (now := servers.find_running(name)) and now.state == "starting":
        time.sleep(_POLL_SECONDS)
    if not now or now.state != "ready":
        fix = f"See: sparkserve ps, and sparkserve diagnose {shlex.quote(name)}"
        raise SparkserveError(f"{name} is not ready.", fix, code="not-ready")
    return now


def _reach_server(server: ServerRecord, reporter: Reporter) -> Connection:
    """Return the connection to a running server, with the key that it accepts.

    Asking it also finds the context, which a record of an earlier release lacks.
    """
    require_text_model(server.name, server.task)
    for key in _list_keys(server):
        with contextlib.closing(Client(server.url, key)) as client:
            try:
                reply = client.send(routes.MODELS, _ANSWER_SECONDS)
            except httpx.HTTPError as error:
                message = f"{server.name} did not answer at {server.url}: {error!r}."
                raise SparkserveError(message, "See: sparkserve ps", code="no-answer") from None
        if reply.status_code != httpx.codes.UNAUTHORIZED:
            report_findings(reporter, filter(None, [origins.check_server(server)]))
            return _describe_server(replace(server, context=server.context or _read_context(reply)), key)
    raise orders.explain_refused_key(server)


def _list_keys(server: ServerRecord) -> Iterator[str | None]:
    yield api_key.read_from_environment()
    with contextlib.suppress(SparkserveError):
        if model := origins.plan_again(server):
            yield api_key.find_own_key(model.plan)


def _read_context(reply: httpx.Response) -> int | None:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        return int(reply.json()["data"][0]["max_model_len"])
    return None


def _describe_server(server: ServerRecord, key: str | None) -> Connection:
    return Connection(server.name, server.url, server.served_name, server.context, server.parses_tools, key)


def _forecast_connection(model: PlannedModel, origin: Origin) -> Connection:
    """Return the connection that a model will have once it is started."""
    plan = model.plan
    require_text_model(model.name, plan.facts.checkpoint.task)
    site, key = launch.choose_site(model), api_key.find_own_key(plan) or api_key.read_from_environment()
    url = sites.build_url(plan, site)
    forecast = Connection(model.name, url, site.served_name, plan.effective.context, plan.parses_tools, key)
    return replace(forecast, is_loaded=False, unstarted=(model, origin))


def require_text_model(name: str, task: str | None) -> None:
    """Raise InputError if the model does not write text."""
    if task not in ("generate", None):
        message = f"{name} writes no text: its task is {task}."
        raise InputError(message, "Name a chat or coding model. See: sparkserve list", code="wrong-task")
