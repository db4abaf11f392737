"""Makes an API key guard all of a server's routes, and judges the address that the server listens on."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from sparkserve.core.command import Command, Site, is_loopback
from sparkserve.core.engine import list_key_variables
from sparkserve.core.errors import SparkserveError
from sparkserve.core.finding import Finding
from sparkserve.core.plan import Plan
from sparkserve.engines import middleware
from sparkserve.engines.installed import images

KEY_VARIABLE = "SPARKSERVE_API_KEY"


def takes_key(plan: Plan) -> bool:
    return bool(list_key_variables(plan.facts.engine)) or plan.flags.api_key in plan.facts.release.table.flags


def takes_middleware(plan: Plan) -> bool:
    return bool(plan.facts.engine.traits.keys.middleware_flag) and not _find_bypass(plan)


def close_routes(plan: Plan, site: Site, command: Command, image: str | None, path: str = "") -> Command:
    """Return the command of a server that has a key, with the middleware if the engine takes one.

    The middleware is written to disk. `path` is the PYTHONPATH that the engine would inherit outside an image.
    """
    if not takes_middleware(plan):
        return command
    traits, release = plan.facts.engine.traits.keys, plan.facts.release
    env, secret_env = dict(command.env), dict(command.secret_env)
    if site.rank or release.may_predate(traits.recorded_before):
        # The engine may write its own variables to disk, so the key goes in one that only the middleware reads.
        for name in list_key_variables(plan.facts.engine):
            env[name] = ""
            if (key := secret_env.pop(name, None)) is not None and not site.rank:
                secret_env[KEY_VARIABLE] = key
    command = replace(command, env=env, secret_env=secret_env)
    if site.rank:  # it serves no API
        return command
    middleware.install()
    command = extend_python_path(command, middleware.locate_folder(), image, path)
    # The last middleware is the first to see a request.
    return replace(command, argv=(*command.argv, traits.middleware_flag, middleware.NAME))


def extend_python_path(command: Command, folder: Path, image: str | None, path: str) -> Command:
    """Return the command with a folder first on its PYTHONPATH. Outside an image it would inherit `path`."""
    inherited = images.read_variable(image, middleware.PATH_VARIABLE) if image else path
    folders = (str(folder), command.env.get(middleware.PATH_VARIABLE, inherited))
    return replace(command, env={**command.env, middleware.PATH_VARIABLE: os.pathsep.join(filter(None, folders))})


def check_address(name: str, host: str, fix: str) -> list[Finding]:
    """Return a warning if a server that has no key listens beyond this machine."""
    message = f"{name} listens on {host} with no API key: anyone who can reach this machine can use it."
    return [] if is_loopback(host) else [Finding("warning", "open-to-network", message, fix)]


def check_routes(plan: Plan, host: str) -> Iterator[Finding]:
    """Yield findings on the routes that an API key leaves open.

    Raise if the model could be run without the key from another machine. For a container, `host` is the published
    address.
    """
    engine, gap = plan.facts.engine, find_gap(plan)
    fix = "For other machines, put the gateway in front, which checks the key itself: sparkserve serve --host ADDRESS"
    if gap and not is_loopback(host):
        message = f"{gap}, so anyone who can reach {host} could run the model."
        raise SparkserveError(message, f"Leave out --host. {fix}", code="open-routes")
    if gap:
        yield Finding("warning", "key-ignored", f"{gap}, so any user of this machine can run the model.", fix)
    elif engine.traits.open_routes and not is_loopback(host):
        message = f"The server listens on {host}, and {engine.title} asks for no key on {engine.traits.open_routes}."
        yield Finding(engine.traits.open_routes_level, "open-routes", message, fix)


def find_gap(plan: Plan) -> str | None:
    """Return the way to run the model without the key, in words, if there is one."""
    facts, traits = plan.facts, plan.facts.engine.traits.keys
    if not takes_key(plan):
        return f"{facts.engine.title} takes no API key"
    if bypass := _find_bypass(plan):
        return f"With {bypass}, {facts.engine.title} does not ask for the API key on every route"
    if facts.checkpoint.task == "transcribe" and facts.release.base < traits.realtime_open_before:
        return f"{facts.engine_label} asks for no API key on /v1/realtime"
    return None


def _find_bypass(plan: Plan) -> str | None:
    """Return the flag or variable that starts another server than the one that checks the key."""
    env = {**os.environ, **plan.env}
    used = {argument.flag for argument in plan.given.arguments} | {name for name in env if env[name] not in ("", "0")}
    return next((name for name in plan.facts.engine.traits.keys.bypasses if name in used), None)
