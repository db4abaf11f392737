"""Chooses an imported entry's host and port. It is never open to more machines than the file's server was."""

import re
from collections.abc import Iterator
from typing import Any

from sparkserve.core import secrets
from sparkserve.core.command import DEFAULT_PORT, LOOPBACK
from sparkserve.core.settings import Given
from sparkserve.engines import middleware
from sparkserve.launchfiles.formats import llama_swap
from sparkserve.launchfiles.formats.source import Source
from sparkserve.launchfiles.launch import ParsedLaunch
from sparkserve.launchfiles.shell import containers
from sparkserve.launchfiles.shell.unknowns import is_known

_OWN_MACHINE = re.compile(r"127(\.\d+){3}|localhost|::1")
_ADDRESS = re.compile(r"[\w.:-]+", re.ASCII)
_KEY_VARIABLE = re.compile(r"(?:(?:VLLM|SGLANG|LLAMA|SPARKSERVE)_(?:\w+_)?)?API_?KEYS?", re.IGNORECASE)


def carry_address(launch: ParsedLaunch, given: Given, source: Source) -> tuple[dict[str, Any], list[str]]:
    """Return the `host` and `port` of an entry, and what of the file's address is left out."""
    traits, container = launch.engine.traits, launch.call.container
    host = given.value(traits.flags.host) or ""
    port = given.value(traits.flags.port) or traits.default_port or str(DEFAULT_PORT)
    if host.endswith(".sock"):
        return {}, [f"the socket {host}"]
    start = containers.find_start(launch.image or "", ())
    is_open = not _OWN_MACHINE.fullmatch(host or (start and start.host) or traits.default_host or LOOPBACK)
    lost, obstacle = [], None
    if container and not container.has_host_network:
        published = [value.partition("/")[0] for name, value in container.options if name == "--publish"]
        own = next((each for each in published if each.endswith(f":{port}")), None)
        lost = [f"the published port {each}" for each in published if each != own]
        if own:
            address, _, port = own.rpartition(":")[0].rpartition(":")
            host = address.strip("[]") or "0.0.0.0"
            is_open = is_open and not _OWN_MACHINE.fullmatch(host)
        else:
            obstacle = "the file does not publish its port"
    values: dict[str, Any] = {}
    if port == llama_swap.PORT:  # only its proxy needs to reach the server
        return values, lost
    if re.fullmatch(r"[0-9]{1,9}", port):
        values["port"] = int(port) if int(port) != DEFAULT_PORT else None
    elif port:
        lost.append(f"the port {port}, which is not known without running it")
    if is_open:
        obstacle = obstacle or next(list_reasons_to_close(host, launch, source), None)
        if obstacle:
            lost.append(describe_closing(host, obstacle))
        else:
            values["host"] = host
    return values, lost


def list_reasons_to_close(host: str, launch: ParsedLaunch, source: Source) -> Iterator[str]:
    """Yield each reason why an entry must not listen on `host`, which other machines can reach."""
    if has_key(launch) or source.has_key:
        yield "it has an API key"
    if source.is_fenced:
        yield "the file limits who reaches it"
    if source.published:
        yield "a recipe does not decide that"
    has_secret = launch.call.container and "--secret" in dict(launch.call.container.options)
    if has_secret or any(caveat.is_missing for caveat in launch.call.caveats):
        yield "a part that was not read may hold a key"
    if not host:
        yield "that was only the engine's default"
    if not (is_known(host) and _ADDRESS.fullmatch(host)):
        yield "that is not known without running it"


def describe_closing(host: str, reason: str) -> str:
    """Return the text that says why the file's `host` was not imported."""
    where = f"--host {host}" if host else "access from other machines"
    return f"{where}, since {reason} (to serve other machines, set `host` in the entry)"


def has_key(launch: ParsedLaunch) -> bool:
    """Return True if the server may ask for an API key, even one whose value is not known or not set here."""
    if any(each.value == middleware.NAME for each in launch.typed):
        return True
    flags = (each for each in launch.arguments if secrets.is_secret_flag(each) or each.flag.endswith("key-file"))
    variables = [*launch.call.env, *(each.text for each in launch.call.caveats if each.kind == "unset")]
    return any(re.search("api.?key", each.flag) for each in flags) or any(map(_KEY_VARIABLE.fullmatch, variables))
