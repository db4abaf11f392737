"""The clients of profiles/clients: what each must be told to use a model, and running one."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from sparkserve import disk
from sparkserve.catalog import folders, profiles
from sparkserve.clients.connection import Connection, advise_change
from sparkserve.core.command import bypass_proxy
from sparkserve.core.errors import InputError, SparkserveError, suggest
from sparkserve.core.finding import Finding
from sparkserve.runtime import api_key, supervisor

KEY = "{key}"
NO_KEY = "none"  # most clients refuse to start with an empty key
_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_PROXY_LINE = re.compile(r"^\s*(?:export\s+)?((?:http|all|no)_proxy)\s*=(.*)", re.IGNORECASE | re.MULTILINE)
_LONGEST_ANSWER = 32768
_ASSUMED_CONTEXT = 32768


class Agent(Struct, frozen=True, kw_only=True):
    name: str
    title: str
    source: str = ""
    command: tuple[str, ...] = ()  # empty for one that is only given settings
    install: str = ""
    note: str = ""
    calls_tools: bool = False
    least_context: int = 0
    env: Mapping[str, Any] = {}
    default_env: Mapping[str, str] = {}  # the user's own values outrank these
    unset: tuple[str, ...] = ()
    file: Mapping[str, Any] | None = None
    more_files: Mapping[str, Any] = {}  # by the placeholder for each one's path
    env_files: tuple[str, ...] = ()  # the user's, which outrank all that the client can be told


@dataclass(frozen=True)
class Setup:
    """A client's settings for one model. They never hold the key."""

    argv: tuple[str, ...]
    env: Mapping[str, str]
    key_variables: tuple[str, ...]
    unset: tuple[str, ...]
    file: Mapping[str, Any] | None
    files: Mapping[Path, Any]  # all that are written, for a client that is run


def list_names() -> list[str]:
    return [path.stem for path in profiles.list_paths("clients")]


def find_client(name: str) -> Agent:
    """Return the client called `name`. Only its own file is read, so that a fault in another's does not matter."""
    if name not in (known := {path.stem: path for path in profiles.list_paths("clients")}):
        own = folders.locate_user_folder("profiles") / "clients"
        fix = f"{suggest(name, known)} To add one, describe it in {own}."
        raise InputError(f"No client is called {name}.", fix, code="no-such-client")
    return msgspec.convert(profiles.read(known[name], "clients") | {"name": name}, Agent)


def require_installed(client: Agent) -> None:
    if not client.command:
        fix = f"See its settings with: sparkserve launch {client.name} --print"
        raise InputError(f"sparkserve does not start {client.title}.", fix, code="not-a-program")
    if not shutil.which(client.command[0]):
        fix = f"Install it with: {client.install}" if client.install else "Install it, or add its folder to PATH."
        raise SparkserveError(f"{client.title} is not on PATH as {client.command[0]}.", fix, code="no-client")


def require_direct_route(client: Agent, url: str) -> None:
    """Refuse a client whose own file of variables would send the requests for `url` to a proxy."""
    host = urlsplit(url).hostname
    for path in filter(Path.is_file, (Path(os.path.expandvars(name)).expanduser() for name in client.env_files)):
        own = dict(_PROXY_LINE.findall(path.read_text(errors="replace")))
        names = {name.lower() for name, value in (os.environ | own).items() if value}
        lists = [re.split(r"[,\s\"']", value) for name, value in own.items() if name.lower() == "no_proxy"]
        if names & {"http_proxy", "all_proxy"} and any(host not in hosts for hosts in lists):
            message = f"{path} would make {client.title} send its prompts through your proxy."
            raise InputError(message, f"Add {host} to no_proxy and NO_PROXY there.", code="proxied")


def check_model(client: Agent, connection: Connection) -> Iterator[Finding]:
    """Warn if the model lacks the tool parser or the context that the client needs."""
    name, context = connection.name, connection.context
    if client.calls_tools and connection.parses_tools is False:
        message = f"{name} has no tool parser, so {client.title} will be refused or unable to read and edit files."
        fix = "Use a model that calls tools, or name the engine's parser in the `args` of its entry."
        yield Finding("warning", "no-tool-parser", message, fix)
    if context and context < client.least_context:
        message = f"{name} has a context of {context:,} tokens, and {client.title} needs {client.least_context:,}."
        advice = advise_change(connection, f"--context {client.least_context}")
        yield Finding("warning", "short-context", message, f"{advice} If the model has less, use another.")


def build_setup(client: Agent, connection: Connection, words: Sequence[str]) -> Setup:
    """Return a client's command, variables and files for one model. `words` are the user's own arguments."""
    context = connection.context or _ASSUMED_CONTEXT
    # A client reserves its longest answer in every request, so that must leave most of the context.
    output = min(context // 4, _LONGEST_ANSWER)
    stamp = disk.digest_key((connection.url, connection.model))[:8]  # two agents may run at once, on two models
    files = {"file": client.file, **client.more_files}
    paths = {name: disk.locate_cache_folder() / "clients" / f"{client.name}-{stamp}-{name}.json" for name in files}
    bypass = bypass_proxy(connection.url, os.environ)  # always, since the client's own config may name a proxy
    values: dict[str, object] = {name: str(path) for name, path in paths.items()}
    values |= {"url": connection.url, "host": urlsplit(connection.url).hostname, "no_proxy": bypass["no_proxy"]}
    values |= {"model": connection.model, "context": context, "output": output, "input": context - output}

    def spell(template: object) -> str:
        value = _fill(template, values, client)
        return value if isinstance(value, str) else json.dumps(value)

    variables = {name: os.environ.get(name, value) for name, value in client.default_env.items()}
    variables |= {name: spell(value) for name, value in client.env.items() if value != KEY}
    return Setup(
        argv=(*map(spell, client.command), *words) if client.command else (),
        env=variables | (bypass if variables or client.command else {}),
        key_variables=tuple(name for name, value in client.env.items() if value == KEY),
        unset=client.unset,
        file=_fill(client.file, values, client),
        files={paths[name]: _fill(each, values, client) for name, each in files.items() if each and client.command},
    )


def write_files(setup: Setup) -> None:
    for path, content in setup.files.items():
        disk.write(path, json.dumps(content, indent=2))


def exec_client(setup: Setup, key: str | None) -> NoReturn:
    """Replace this process with the client, so that the terminal, the signals and the exit code are its own."""
    write_files(setup)
    inherited = {name: value for name, value in os.environ.items() if name not in (*setup.unset, api_key.KEY_VARIABLE)}
    supervisor.exec_program(setup.argv, {**inherited, **setup.env, **dict.fromkeys(setup.key_variables, key or NO_KEY)})


def _fill(template: Any, values: Mapping[str, object], client: Agent) -> Any:
    """Fill the placeholders in a client's nested settings.

    Text that is one placeholder and nothing else takes its type, so that a number stays one in JSON.
    """

    def look_up(match: re.Match[str]) -> object:
        if match[1] not in values:
            only = f"{KEY} may only be the whole value of a variable in [env]."
            message = f"The client {client.name}.toml cannot use {match[0]} there."
            raise InputError(message, only if match[0] == KEY else suggest(match[1], values), code="bad-client")
        return values[match[1]]

    if isinstance(template, Mapping):
        return {str(_fill(name, values, client)): _fill(value, values, client) for name, value in template.items()}
    if isinstance(template, list):
        return [_fill(each, values, client) for each in template]
    if not isinstance(template, str):
        return template
    whole = _PLACEHOLDER.fullmatch(template)
    return look_up(whole) if whole else _PLACEHOLDER.sub(lambda match: str(look_up(match)), template)
