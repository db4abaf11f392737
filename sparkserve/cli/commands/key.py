import time
from collections.abc import Sequence
from datetime import datetime

import click
from msgspec import Struct

from sparkserve.cli import completion, output, parameters
from sparkserve.cli.output import Result
from sparkserve.cli.suggestions import SuggestingGroup
from sparkserve.core.errors import InputError, suggest
from sparkserve.core.finding import Finding
from sparkserve.runtime import api_key
from sparkserve.store import config, gateway_keys
from sparkserve.store.gateway_keys import Key

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


class _Key(Struct):
    name: str
    admin: bool
    models: Sequence[str]
    interfaces: Sequence[str]
    at_once: int | None
    expires: float | None
    created: float


class _Keys(Struct):
    keys: list[_Key]


class _Secret(Struct):
    key: str
    about: _Key | None = None
    embeds = ("about",)


@click.group("key", cls=SuggestingGroup)
def command() -> None:
    """Add, list or remove the gateway's keys. A change holds at once."""


@command.command("add")
@click.argument("name")
@click.option("--admin", is_flag=True, help="It may load and unload, read logs and see everyone's usage.")
@click.option(
    "--model",
    "models",
    multiple=True,
    metavar="NAME",
    shell_complete=completion.complete_model,
    help="Limit it to this model. Repeat it for more.",
)
@click.option("--interface", "interfaces", multiple=True, metavar="NAME", help="Open this program's own interface.")
@click.option("--at-once", type=click.IntRange(1, 10**6), metavar="N", help="Refuse its requests beyond N at once.")
@click.option("--expires", metavar="WHEN", help="A time from now, such as 12h or 30d, or a date such as 2030-01-31.")
@parameters.as_json
def add_key(
    name: str,
    admin: bool,
    models: tuple[str, ...],
    interfaces: tuple[str, ...],
    at_once: int | None,
    expires: str | None,
) -> Result[object]:
    """Print a new key, once. Only its hash is kept. From the first key on, the gateway needs one."""
    if admin and models:
        raise InputError("An admin key cannot be limited to some models.", "Leave out --admin or --model.")
    end = None if expires is None else _parse_expiry(expires)
    key = Key(
        name=name, admin=admin, models=models, interfaces=interfaces, at_once=at_once, expires=end, created=time.time()
    )
    findings = _check_names([*models, *interfaces])
    secret = gateway_keys.add_key(key)
    note = Finding("note", "shown-once", f"This is the key of {name}. It cannot be shown again.")
    return Result(
        _Secret(secret, _describe_key(key)), [secret], findings if output.wants_json() else (), aside=[*findings, note]
    )


@command.command("list")
@parameters.as_json
def list_keys() -> Result[object]:
    """List the keys and their limits."""
    keys = gateway_keys.read_keys() or []
    table = output.format_table(("NAME", "ROLE", "MODELS", "INTERFACES", "AT ONCE", "EXPIRES"), map(_format_row, keys))
    lines = table if keys else ["There is no key. Make one with: sparkserve key add NAME"]
    return Result(_Keys([*map(_describe_key, keys)]), lines)


@command.command("rm")
@click.argument("name")
@parameters.as_json
def remove_key(name: str) -> Result[object]:
    """Revoke a key. Its usage is kept. Removing the last one does not open the gateway."""
    left = gateway_keys.remove_key(name)
    fix = f"To open it, delete {gateway_keys.locate_file()} and restart it."
    closed = (
        [] if left else [Finding("note", "still-closed", "That was the last key. The gateway still needs one.", fix)]
    )
    return Result(_Keys([*map(_describe_key, left)]), [f"Removed the key {name}."], closed)


@command.command("agent")
@parameters.as_json
def print_agent_key() -> Result[object]:
    """Print a key for an agent, which may use models but not manage them.

    It stands for SPARKSERVE_API_KEY if that is set, and otherwise for the owner, on this machine only.
    """
    secret = gateway_keys.derive_agent_key(api_key.read_from_environment() or gateway_keys.derive_owner_key())
    return Result(_Secret(secret), [secret])


def _parse_expiry(text: str) -> float:
    try:
        unit = _UNIT_SECONDS.get(text[-1:])
        end = time.time() + float(text[:-1]) * unit if unit else datetime.fromisoformat(text).timestamp()
        if datetime.fromtimestamp(end) > datetime.now():
            return end
    except (ValueError, OverflowError, OSError):
        pass
    fix = "Give a number with s, m, h, d or w, such as 30d, or a date such as 2030-01-31."
    raise InputError(f"--expires {text[:80]!r} is not a time in the future.", fix)


def _check_names(names: Sequence[str]) -> list[Finding]:
    """Warn of each name that the config lacks. The gateway may have another config, so none is refused."""
    if not names:
        return []
    found = config.load(parameters.find_project())
    known = [name for key in found.models for name in (key, *found.list_names(key), *found.models[key].get("lora", ()))]
    known += found.presets
    return [
        Finding("warning", "unknown-model", f"sparkserve.toml has nothing called {name}.", suggest(name, known))
        for name in names
        if name not in known
    ]


def _describe_key(key: Key) -> _Key:
    return _Key(*(getattr(key, name) for name in _Key.__struct_fields__))


def _format_row(key: Key) -> tuple[object, ...]:
    end = f"{datetime.fromtimestamp(key.expires):%F %R}" if key.expires else "never"
    return (
        key.name,
        "admin" if key.admin else "user",
        ", ".join(key.models) or "all",
        "all" if key.admin else ", ".join(key.interfaces) or "none",
        key.at_once or "any",
        f"{end} (expired)" if key.expires and key.expires <= time.time() else end,
    )
