"""Who can reach a server: its API key, and what stays open to the network."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from sparkserve import disk
from sparkserve.core.command import Command, is_loopback
from sparkserve.core.engine import list_key_variables
from sparkserve.core.errors import InputError
from sparkserve.core.finding import Finding
from sparkserve.core.plan import Plan

KEY_VARIABLE = "SPARKSERVE_API_KEY"


def read_from_environment() -> str | None:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{KEY_VARIABLE} cannot go in an HTTP header.", "Use only printable ASCII characters.")
    return key or None


def find_own_key(plan: Plan) -> str | None:
    """A key that the engine is given in its own terms: by its flag, or by its variable."""
    known = {**os.environ, **plan.env}
    keys = [plan.given.value(plan.flags.api_key), *map(known.get, list_key_variables(plan.facts.engine))]
    return next(filter(None, keys), None)


def name_variable(key: str | None) -> str:
    """What stands for a key in a command that is shown."""
    return KEY_VARIABLE if key == read_from_environment() else "API_KEY"


def build_headers(key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


def pass_key(plan: Plan, command: Command, file: Path) -> tuple[Command, str | None, dict[Path, str]]:
    """The command with the key kept out of its argv, the key in force, and the files that the command then needs."""
    names = plan.flags
    if typed := plan.given.value(names.api_key):
        return command, typed, {}
    key, flags = read_from_environment(), plan.facts.release.table.flags
    variables = list_key_variables(plan.facts.engine)
    if not key:
        return command, find_own_key(plan), {}
    if variables:
        return replace(command, secret_env={**command.secret_env, **dict.fromkeys(variables, key)}), key, {}
    if names.api_key not in flags or names.config_file not in flags:
        return command, None, {}
    import yaml

    # The engine takes one config file, so the user's own goes into ours.
    own = next((argument for argument in plan.given.arguments if argument.flag == names.config_file), None)
    settings = (yaml.safe_load(disk.read_text(Path(own.value))) or {}) if own else {}
    argv = list(command.argv)
    if own:
        start = argv.index(own.words[0])
        del argv[start : start + len(own.words)]
    text = yaml.dump(settings | {names.api_key.removeprefix("--"): key})
    return replace(command, argv=(*argv, names.config_file, str(file))), key, {file: text}


def check_exposure(plan: Plan, host: str, key: str | None) -> Iterator[Finding]:
    engine = plan.facts.engine
    if read_from_environment() and not key:
        message = f"{engine.title} takes no API key, so {KEY_VARIABLE} protects nothing."
        yield Finding("warning", "key-ignored", message, "Keep it on 127.0.0.1, or behind a proxy that checks the key.")
    if is_loopback(host):
        return
    if not key:
        message = f"The server listens on {host} with no API key: anyone who can reach this machine can use it."
        yield Finding("warning", "open-to-network", message, f"Set {KEY_VARIABLE}, or leave out --host and use ssh -L.")
    elif routes := engine.traits.open_routes:
        level = engine.traits.open_routes_level
        message = f"The server listens on {host}, and {engine.title} asks for no key on {routes}."
        yield Finding(level, "open-routes", message, "On a network that you do not trust, pass only /v1 by a proxy.")
