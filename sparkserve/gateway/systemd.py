"""Tells systemd that the gateway has started, so that its unit need not know the address."""

import os
import socket


def notify_ready() -> None:
    """Send READY=1 to the socket that systemd named. The variable is removed, since engines must not inherit it."""
    if address := os.environ.pop("NOTIFY_SOCKET", None):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as connection:
            connection.sendto(b"READY=1", "\0" + address[1:] if address.startswith("@") else address)
