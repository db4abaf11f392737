"""A hundred starts and stops, with a signal to any of the processes at any point."""

import contextlib
import os
import random
import signal
import socket
import time

import psutil
import pytest

from sparkserve import disk
from sparkserve.store import servers
from support.commands import spawn
from support.engines import free_port, wait_for

pytestmark = pytest.mark.full

CYCLES = 100
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL)
PHASES = ("planning", "spawning", "loading", "checking", "serving", "stopping")


def marked(mark):
    """Every process of a cycle inherits its mark, whoever its parent has become."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("SOAK_MARK") == mark:
                found.append(process)
    return found


def has_reached(phase):
    running = servers.list_running()
    text = running[0].log.read_text() if running and running[0].log.exists() else ""
    ready = bool(running) and running[0].state == "ready"
    signs = {"planning": True, "spawning": running, "loading": "Starting to load" in text, "checking": "POST" in text}
    return signs.get(phase, ready)


def cycle(chance, words, mark, cli):
    phase, detach = chance.choice(PHASES), chance.random() < 0.3
    env = os.environ | {"SOAK_MARK": mark, "CHILD_DELAY": "0.1", "SPARKSERVE_API_KEY": "soak-key"}
    env |= {"CHILD_PACE": "0.01"} | chance.choice([{}, {}, {}, {"CHILD_ORPHAN": "group"}])
    up = spawn(*words, *["-d"] * detach, env=env)
    wait_for(lambda: has_reached(phase) or up.poll() is not None)
    time.sleep(chance.uniform(0, 0.3 if phase == "planning" else 0.02))
    if phase == "stopping":
        servers.tell_keeper(servers.list_running()[0].pipe, b"stop\n")
    target = chance.choice(["-m sparkserve", "-m sparkserve", "keeper.py", "vllm serve"])
    number = chance.choice(SIGNALS)
    for process in marked(mark):
        with contextlib.suppress(psutil.Error):
            if target in " ".join(process.cmdline()):
                process.send_signal(number)
                break
    else:
        up.send_signal(number)
    _, errors = up.communicate(timeout=60)
    if detach:  # it may have been handed over before the signal came
        cli("down")
    wait_for(lambda: not marked(mark), seconds=20)
    if number == signal.SIGKILL:  # a killed keeper cannot remove its record; the next command does
        cli("down")
    return phase, errors


def test_nothing_is_left_behind(cli, model, child_engine):
    # A background job has SIGINT ignored, and one under nohup SIGHUP. Children would inherit that.
    for ignored in (signal.SIGINT, signal.SIGHUP):
        signal.signal(ignored, signal.default_int_handler)
    chance, port, phases = random.Random(6), free_port(), set()
    words = ("up", model(), "--engine-path", child_engine, "--port", port, "--min-free", "1MiB")
    for number in range(CYCLES):
        phase, errors = cycle(chance, words, f"{os.getpid()}-{number}", cli)
        phases.add(phase)
        assert phase == "planning" or "\nTraceback" not in f"\n{errors}"  # Python itself may still be starting
        assert list(disk.locate_state_folder().glob("servers/*")) == []
        socket.create_server(("127.0.0.1", port)).close()
    assert phases == set(PHASES)
