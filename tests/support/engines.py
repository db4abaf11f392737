"""Environments that look like an installed engine, and run child_server.py."""

import json
import socket
import time
import venv
from pathlib import Path

import psutil

CHILD = Path(__file__).with_name("child_server.py")


def environment(folder, engine="vllm", version="0.32.0+cpu", packages=()):
    venv.create(folder, symlinks=True)
    site = next(folder.glob("lib/python*/site-packages"))
    (site / engine).mkdir()
    (site / engine / "__init__.py").write_text("")
    (site / engine / "launch_server.py").write_text(CHILD.read_text())
    for name in (f"{engine}-{version}", *packages):
        (site / f"{name}.dist-info").mkdir()
    script = folder / "bin" / engine
    script.write_text(f"#!{folder}/bin/python\n{CHILD.read_text()}")
    script.chmod(0o755)
    return folder


def reports(path):
    """What each child said about itself. A line that is still being written has no end yet, and is left out."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def free_port():
    """One that the kernel offers nobody else for a minute, though a server that asks for it by number gets it."""
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()  # the end that closes first stays in TIME_WAIT, which is what holds the port
        return listener.getsockname()[1]


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value
