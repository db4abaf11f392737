"""Finds out, before anything is loaded, whether a server can listen."""

import contextlib
import errno
import random
import socket

from sparkserve.core.command import DEFAULT_PORT
from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.store import servers

_PRIVATE_PORTS = range(20000, 29000)  # below those that the kernel hands to outgoing connections, and torch's 29500


def choose_port(host: str, wanted: int | None, *, shuns_closing: bool = False) -> int:
    """Return the port that was asked for, or else the first free one.

    Raise if it is busy. The port of a server that is loading counts as busy, though it does not listen yet.
    `shuns_closing` is for a server that cannot take a port while another program's connections to it are closing.
    """
    claimed = {server.port: server.name for server in servers.list_running()}
    for port in [wanted] if wanted else range(DEFAULT_PORT, DEFAULT_PORT + 200):
        if port not in claimed and _is_free(host, port) and not (shuns_closing and _is_closing(host, port)):
            return port
    port = wanted or DEFAULT_PORT
    if port not in claimed and _is_free(host, port):
        message = f"Port {port} was in use a moment ago, and this build of the engine cannot take it yet."
        raise SparkserveError(message, "Wait a minute, or give another --port.", code="port-busy")
    holder = f"the server {claimed[port]}" if port in claimed else _name_holder(port)
    fix = "Give another --port, or leave it out to take a free one."
    raise SparkserveError(f"Port {port} is busy: it is in use by {holder}.", fix, code="port-busy")


def choose_private_port(host: str) -> int:
    """Return a random free port for an engine that only the gateway talks to.

    Another program could take a usual port while the engine loads.
    """
    claimed = {server.port for server in servers.list_running()}
    offered = random.sample(_PRIVATE_PORTS, 200)
    return next((port for port in offered if port not in claimed and _is_free(host, port)), offered[0])


def _is_free(host: str, port: int) -> bool:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except (OSError, UnicodeError, TypeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            return False
        fix = "Give --host an address of this machine, such as 127.0.0.1, and a --port above 1023."
        raise InputError(f"Cannot listen on {host}:{port}: {error}.", fix, code="cannot-listen") from None
    return True


def _is_closing(host: str, port: int) -> bool:
    """Bind as such a server does, with SO_REUSEPORT alone, so that its own last run does not count."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        try:
            probe.bind((host, port))
        except OSError:
            return True
    return False


def _name_holder(port: int) -> str:
    import psutil

    with contextlib.suppress(psutil.Error, OSError):
        for each in psutil.net_connections("tcp"):
            if each.status == psutil.CONN_LISTEN and each.laddr and each.laddr.port == port and each.pid:
                return f"{psutil.Process(each.pid).name()} (pid {each.pid})"
    return "another program"
