"""Talks to a running gateway. It does not load the web server."""

import contextlib
from typing import Any

import httpx

from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.engines import routes
from sparkserve.runtime import api_key
from sparkserve.runtime.probe.client import Client
from sparkserve.store.servers import ServerRecord

LOAD, UNLOAD, RESTART, STATUS = "/load", "/unload", "/restart", "/status"
STOP_GENTLY = b"stop gently\n"  # on its pipe: let the requests in flight finish first
_LIST_SECONDS = 30


def send_order(gateway: ServerRecord, route: str, name: str) -> None:
    """Returns once it is done."""
    _ask(gateway, route, {"model": name}, None)


def list_models(gateway: ServerRecord) -> dict[str, dict[str, Any]]:
    """By each name that a request may use."""
    return {model["id"]: model for model in _ask(gateway, routes.MODELS, None, _LIST_SECONDS)["data"]}


def _ask(gateway: ServerRecord, route: str, body: dict[str, str] | None, seconds: float | None) -> Any:
    fix = "See: sparkserve logs gateway"
    try:
        with contextlib.closing(Client(gateway.url, api_key.read_from_environment())) as client:
            reply = client.send(route, seconds, body)
        answer = reply.json()
    except (httpx.HTTPError, ValueError) as error:
        raise SparkserveError(f"The gateway at {gateway.url} did not answer: {error!r}.", fix) from None
    if reply.status_code == httpx.codes.UNAUTHORIZED:
        raise explain_refused_key(gateway)
    if reply.is_error:
        raise SparkserveError(answer["error"]["message"], fix, code=answer["error"]["code"])
    return answer


def explain_refused_key(server: ServerRecord) -> InputError:
    fix = f"Set {api_key.KEY_VARIABLE} to the key that it was started with."
    return InputError(f"{server.name} needs an API key that this shell does not have.", fix, code="no-key")
