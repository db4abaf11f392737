"""Talks to a running gateway. It does not load the web server."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

import httpx
import msgspec

from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.core.loans import Loan, LoanTerms
from sparkserve.core.project import Project
from sparkserve.engines import routes
from sparkserve.runtime import api_key
from sparkserve.runtime.probe.client import Client
from sparkserve.store import config, servers
from sparkserve.store.servers import ServerRecord

LOAD, UNLOAD, RESTART, STATUS = "/load", "/unload", "/restart", "/status"
LOANS, WHOAMI = "/loans", "/whoami"
STOP_GENTLY = b"stop gently\n"  # on its pipe: let the requests in flight finish first
_LIST_SECONDS, _UNLOAD_SECONDS = 30, 120
_FIX = "See: sparkserve logs gateway"


def send_order(gateway: ServerRecord, route: str, name: str, seconds: float | None = None) -> str:
    """Send an order for a model, and once it is done return the name of that model's entry."""
    return str(_ask(gateway, route, {"model": name}, seconds)["model"])


def unload_unready(names: Sequence[str], project: Project) -> list[str]:
    """Unload the named models of the gateway that have no ready engine, and return those names.

    Stopping an engine is not enough for these, since the gateway may be about to start another.
    """
    unloaded = []
    gateway = servers.find_gateway()
    for name in names:
        server = servers.find_running(name, project)
        if gateway and (not server or server.state == "starting"):
            try:
                send_order(
                    gateway, UNLOAD, server.name if server else config.expand_alias(name, project), _UNLOAD_SECONDS
                )
                unloaded.append(name)
            except SparkserveError as error:
                if not server and error.code != "model_not_found":
                    raise
    return unloaded


def drop_tls(url: str) -> str:
    """Return our gateway's URL for a client on this machine, which may not trust its certificate and needs none."""
    return url.replace("https://", "http://", 1)


def list_models(gateway: ServerRecord) -> dict[str, dict[str, Any]]:
    """By each name that a request may use."""
    return {model["id"]: model for model in _ask(gateway, routes.MODELS, None, _LIST_SECONDS)["data"]}


def list_peers(gateway: ServerRecord, seconds: float) -> list[dict[str, Any]]:
    """Return the name, state and URL of each entry with `url`."""
    entries = _ask(gateway, STATUS, None, seconds)["models"]
    return [{key: each[key] for key in ("name", "state", "url")} for each in entries if each.get("url")]


def fetch_terms(gateway: ServerRecord, seconds: float = _LIST_SECONDS) -> LoanTerms:
    return msgspec.convert(_ask(gateway, LOANS, None, seconds), LoanTerms, str_keys=True)


@contextlib.contextmanager
def hold_loan(gateway: ServerRecord, loan: Loan) -> Iterator[None]:
    """Wait until the gateway has freed the memory, and hold it by a connection that stays open for the block.

    The connection is also kept by a program that replaces this one. Children do not get it: Popen closes it for them.
    """
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(contextlib.closing(Client(gateway.url, api_key.find_server_key(gateway))))
        with _explain_silence(gateway):
            reply = stack.enter_context(client.open_reply(LOANS, msgspec.to_builtins(loan)))
            _require_success(gateway, reply)
        reply.extensions["network_stream"].get_extra_info("socket").set_inheritable(True)
        yield


def _ask(gateway: ServerRecord, route: str, body: dict[str, str] | None, seconds: float | None) -> Any:
    with _explain_silence(gateway), contextlib.closing(Client(gateway.url, api_key.find_server_key(gateway))) as client:
        reply = client.send(route, seconds, body)
        _require_success(gateway, reply)
        return reply.json()


@contextlib.contextmanager
def _explain_silence(gateway: ServerRecord) -> Iterator[None]:
    try:
        yield
    except (httpx.HTTPError, ValueError) as error:
        raise SparkserveError(f"The gateway at {gateway.url} did not answer: {error!r}.", _FIX) from None


def _require_success(gateway: ServerRecord, reply: httpx.Response) -> None:
    if reply.status_code == httpx.codes.UNAUTHORIZED:
        raise explain_refused_key(gateway)
    if reply.is_error:
        error = json.loads(reply.read())["error"]
        raise SparkserveError(error["message"], _FIX, code=error["code"])


def explain_refused_key(server: ServerRecord) -> InputError:
    fix = f"Set {api_key.KEY_VARIABLE} to the key that it was started with."
    return InputError(f"{server.name} needs an API key that this shell does not have.", fix, code="no-key")
