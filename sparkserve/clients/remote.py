"""Finds a model at a URL, for a teammate who has no config, engine or GPU."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import httpx

from sparkserve.clients.connection import Connection, require_one_name, require_text_model
from sparkserve.core.errors import InputError, SparkserveError, suggest
from sparkserve.core.options import Options, Workload, spell_flag
from sparkserve.engines import routes
from sparkserve.runtime import api_key, orders
from sparkserve.runtime.probe.client import Client
from sparkserve.startup import url_check
from sparkserve.store import gateway_keys

_ANSWER_SECONDS = 30


def find_connection(url: str, name: str | None, overrides: Options, workload: Workload = "chat") -> Connection:
    """Return the connection to a model of the server at `url`. An admin's key gives way to its twin for agents."""
    if unused := [spell_flag(key) for key in overrides.given if key != "offline"]:
        raise InputError(f"With --url nothing is started, so {', '.join(unused)} cannot apply.", "Leave it out.")
    base = url_check.parse_base_url(url)
    if httpx.URL(base).userinfo:
        raise InputError("--url holds a user or a password.", f"Put the key in {api_key.KEY_VARIABLE} instead.")
    key, is_ours = api_key.find_url_key(base)
    with contextlib.closing(Client(base, key, ours=is_ours)) as client, _explain_failure(base):
        listed = {
            each["id"]: each for each in client.send(routes.MODELS, _ANSWER_SECONDS).raise_for_status().json()["data"]
        }
        if key and any(each.get("owned_by") == "sparkserve" for each in listed.values()) and _is_admin(client):
            key = gateway_keys.derive_agent_key(key)
    name = name or _choose_model(listed, workload)
    if name not in listed:
        raise InputError(
            f"{base} has no model called {name} for this key.", suggest(name, listed), code="no-such-model"
        )
    model = listed[name]
    require_text_model(name, model.get("task"))
    address = orders.drop_tls(base) if is_ours else base
    return Connection(name, address, name, model.get("max_model_len"), model.get("parses_tools"), key, is_remote=True)


def _is_admin(client: Client) -> bool:
    reply = client.send(orders.WHOAMI, _ANSWER_SECONDS)
    return not reply.is_client_error and bool(reply.raise_for_status().json()["admin"])


def _choose_model(listed: Mapping[str, Mapping[str, Any]], workload: Workload) -> str:
    """Choose a model that writes text: the one meant for the workload, else the only one."""
    writers: dict[object, str] = {}  # each model under its first name
    for name, model in listed.items():
        if model.get("task") in ("generate", None):
            writers.setdefault(model.get("root") or name, name)
    meant = [name for name in writers.values() if listed[name].get("workload") == workload]
    if not writers:
        raise InputError("The server lists no model that writes text.", "Ask its owner for one.", code="no-models")
    return require_one_name(meant or list(writers.values()))


@contextlib.contextmanager
def _explain_failure(url: str) -> Iterator[None]:
    try:
        yield
    except httpx.HTTPStatusError as error:
        if error.response.status_code == httpx.codes.UNAUTHORIZED:
            fix = f"Put a key from its owner in {api_key.KEY_VARIABLE}. One that was removed or has expired is refused."
            raise InputError(f"{url} needs a valid key.", fix, code="no-key") from None
        message = f"{url} answered {error.response.status_code}: {error.response.text[:300]}"
        raise SparkserveError(message, "Check the address.", code="no-answer") from None
    except httpx.HTTPError as error:
        is_untrusted = "CERTIFICATE_VERIFY_FAILED" in str(error)
        trust = "Use the name in its certificate. To trust a private one, set SSL_CERT_FILE to its file."
        fix = trust if is_untrusted else "Check the address, and whether it needs https://."
        raise SparkserveError(f"{url} did not answer: {error!r}.", fix, code="no-answer") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        fix = "Check that it is a gateway, or another server with OpenAI's API."
        raise SparkserveError(f"{url} gave no list of models.", fix, code="no-answer") from None
