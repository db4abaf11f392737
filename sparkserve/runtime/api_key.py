"""Finds the API key, and hands it to an engine that is about to start."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from sparkserve import disk
from sparkserve.core.command import LOOPBACK, Command
from sparkserve.core.engine import list_key_variables
from sparkserve.core.errors import InputError
from sparkserve.core.finding import Finding
from sparkserve.core.plan import Plan
from sparkserve.placement import keys
from sparkserve.store import gateway_keys, servers
from sparkserve.store.servers import ServerRecord

KEY_VARIABLE = keys.KEY_VARIABLE


def read_from_environment() -> str | None:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{KEY_VARIABLE} cannot go in an HTTP header.", "Use only printable ASCII characters.")
    return key or None


def find_server_key(server: ServerRecord) -> str | None:
    """Return the key with which the owner's commands reach one of our servers."""
    return gateway_keys.derive_owner_key() if server.is_gateway else server.secret or read_from_environment()


def find_url_key(url: str) -> tuple[str | None, bool]:
    """Return the key for a server at any URL, and whether that is our own gateway's."""
    if (gateway := servers.find_gateway()) and gateway.url == url.replace("//localhost:", f"//{LOOPBACK}:"):
        return read_from_environment() or find_server_key(gateway), True
    return read_from_environment(), False


def find_own_key(plan: Plan) -> str | None:
    """Return the key that the engine gets through its own flag or variable, if any. Of several, it is the first."""
    return _take_first(plan, _read_own_keys(plan))


def _take_first(plan: Plan, text: str | None) -> str | None:
    separator = plan.facts.engine.traits.keys.separator
    return next(filter(None, text.split(separator)), None) if text and separator else text


def _read_own_keys(plan: Plan) -> str | None:
    known = {**os.environ, **plan.env}
    found = [plan.given.value(plan.flags.api_key), *map(known.get, list_key_variables(plan.facts.engine))]
    return next(filter(None, found), None)


def name_variable(key: str | None) -> str:
    """Return the name of the variable that stands for a key in a command that is shown."""
    return KEY_VARIABLE if key == read_from_environment() else "API_KEY"


def build_headers(key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


def can_hide_key(plan: Plan) -> bool:
    """Return True if the engine takes a key from a variable or a file, where the process list does not show it."""
    return bool(list_key_variables(plan.facts.engine)) or _can_hide(plan, plan.flags.api_key)


def pass_key(plan: Plan, command: Command, secret: str | None = None) -> tuple[Command, str | None, dict[str, str]]:
    """Return the command with the key kept out of its argv, the key in force, and the flags left to `hide_flags`.

    A `secret` takes the place of a key from the environment.
    """
    names = plan.flags
    if typed := plan.given.value(names.api_key):
        return command, _take_first(plan, typed), {}
    ours, engine = secret or read_from_environment(), plan.facts.engine
    if ours != _take_first(plan, ours):
        separator = engine.traits.keys.separator
        message = f"{engine.title} would split {KEY_VARIABLE} at {separator!r}, and take each part as a key."
        raise InputError(message, f"Use a key without {separator!r}.")
    if not (key := ours or _read_own_keys(plan)):
        return command, None, {}
    if variables := list_key_variables(engine):
        keyed = replace(command, secret_env={**command.secret_env, **dict.fromkeys(variables, key)})
        return keyed, _take_first(plan, key), {}
    return (command, key, {names.api_key: key}) if _can_hide(plan, names.api_key) else (command, None, {})


def choose_admin_key(plan: Plan) -> tuple[str | None, dict[str, str]]:
    """Return the key for sleep and wake, if the engine has one for them, and the flags left to `hide_flags`."""
    traits = plan.facts.engine.traits.keys
    if not _can_hide(plan, traits.admin_flag):
        return None, {}
    if typed := plan.given.value(traits.admin_flag):
        return typed, {}
    key = {**os.environ, **plan.env}.get(traits.admin_variable) or f"admin-{os.urandom(24).hex()}"
    return key, {traits.admin_flag: key}


def hide_flags(plan: Plan, command: Command, values: Mapping[str, str], file: Path) -> tuple[Command, dict[Path, str]]:
    """Return the command with a config file that holds these flags, where `ps` cannot show them, and that file."""
    if not values:
        return command, {}
    import yaml

    # The engine takes one config file, so the user's own goes into ours.
    config_flag = plan.flags.config_file
    own = next((argument for argument in plan.given.arguments if argument.flag == config_flag), None)
    settings = (yaml.safe_load(disk.read_text(Path(own.value))) or {}) if own else {}
    argv = list(command.argv)
    if own:
        start = argv.index(own.words[0])
        del argv[start : start + len(own.words)]
    text = yaml.dump(settings | {flag.removeprefix("--"): value for flag, value in values.items()})
    return replace(command, argv=(*argv, config_flag, str(file))), {file: text}


def _can_hide(plan: Plan, flag: str) -> bool:
    return {flag, plan.flags.config_file} <= plan.facts.release.table.flags.keys()


def check_exposure(plan: Plan, host: str, key: str | None) -> list[Finding]:
    """Return findings on who can use a server without its key. Raise if the key would not protect it."""
    if key or (read_from_environment() and not keys.takes_key(plan)):
        return list(keys.check_routes(plan, host))
    return keys.check_address("The server", host, f"Set {KEY_VARIABLE}, or leave out --host and use ssh -L.")
