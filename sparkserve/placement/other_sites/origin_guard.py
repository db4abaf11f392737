"""Keeps other sites' pages from an engine that would answer any of them.

It runs as a script on the standard library alone. It takes the engine's port, and leaves a child there that passes
each connection on to the engine's abstract unix socket. Then it becomes the engine, and the child ends when that does.

    origin_guard.py ENGINE ... --host HOST --port PORT ...
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import socket
import sys
import threading
import time

_LONGEST_HEAD_BYTES = 2**16
_HEAD_SECONDS = 60
_PIECE_BYTES = 2**16
_BLANK_LINE = b"\r\n\r\n"
_CONNECTION = re.compile(rb"(?i)\r\nconnection:[^\r]*")
_LOOPBACK = re.compile(rb"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?")
# A site can point its own name at this machine, and without TLS its page then passes for the server's.
_NO_SITES_NAME = re.compile(rb"([\d.]+|\[[\da-f:]+\]|[\w-]+(\.local)?)(:\d+)?")
_MESSAGE = "Another site's page needs a key to use this server. Export SPARKSERVE_API_KEY, and start or emit it again."
ERROR = json.dumps({"error": {"message": _MESSAGE, "type": "permission_error", "code": "cross-site"}}).encode()
_REFUSAL = b"HTTP/1.1 403 Forbidden\r\nContent-Type: application/json\r\nConnection: close\r\nContent-Length: %d"


def is_foreign(origin: bytes, host: bytes) -> bool:
    """Return True if these headers are from a web page that is neither on loopback nor the server's own."""
    scheme, _, address = origin.partition(b"://")
    if scheme not in (b"http", b"https", b"null"):  # apps and extensions have other schemes, and programs no origin
        return False
    is_own = address == host and (scheme == b"https" or _NO_SITES_NAME.fullmatch(address))
    return not (is_own or _LOOPBACK.fullmatch(address))


def read_header(head: bytes, name: bytes) -> bytes:
    found = re.search(rb"(?i)\r\n%b:[ \t]*(\S*)" % name, head)
    return found[1] if found else b""


def relay(client: socket.socket, path: str) -> None:
    """Pass on one request and its answer. The engine is asked to hang up after it, so that each request is judged."""
    with contextlib.suppress(OSError), client, socket.socket(socket.AF_UNIX) as engine:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client.settimeout(_HEAD_SECONDS)
        received = b""
        while _BLANK_LINE not in received:
            if len(received) > _LONGEST_HEAD_BYTES or not (piece := client.recv(_PIECE_BYTES)):
                return
            received += piece
        head, _, body = received.partition(_BLANK_LINE)
        if is_foreign(read_header(head, b"origin"), read_header(head, b"host")):
            client.sendall(_REFUSAL % len(ERROR) + _BLANK_LINE + ERROR)
            while client.recv(_PIECE_BYTES):  # closing with bytes unread would reset the connection, refusal and all
                pass
            return
        client.settimeout(None)
        engine.connect(path)
        engine.sendall(_CONNECTION.sub(b"", head) + b"\r\nConnection: close" + _BLANK_LINE + body)
        sending = threading.Thread(target=copy, args=(client, engine), daemon=True)
        sending.start()
        copy(engine, client)
        sending.join()


def copy(source: socket.socket, target: socket.socket) -> None:
    """Copy until either side ends, and then hang up on the target. That is how the engine learns to stop writing."""
    with contextlib.suppress(OSError):
        while piece := source.recv(_PIECE_BYTES):
            target.sendall(piece)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


def accept_forever(listener: socket.socket, path: str) -> None:
    while True:
        try:
            threading.Thread(target=relay, args=(listener.accept()[0], path), daemon=True).start()
        except (OSError, RuntimeError):  # out of descriptors or threads, for now
            time.sleep(0.1)


def main(argv: list[str]) -> None:
    host_position = argv.index("--host") + 1
    host, port = argv[host_position], argv[argv.index("--port") + 1]
    name = f"@sparkserve-{os.urandom(8).hex()}.sock"
    argv[host_position] = name
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, int(port)), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        sys.exit(f"Cannot listen on {host}:{port}: {error}")
    watched, held = os.pipe()
    if os.fork():
        os.set_inheritable(held, True)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would pass that on
        try:
            os.execvp(argv[0], argv)
        except OSError as error:
            sys.exit(f"Cannot run {argv[0]}: {error.strerror}")
    os.close(held)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # the engine may still finish its answers
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=accept_forever, args=(listener, name.replace("@", "\0")), daemon=True).start()
    os.read(watched, 1)


if __name__ == "__main__":
    main(sys.argv[1:])
