"""Runs a gateway apart from the command that opened it, and holds a model in one for llama-swap."""

import contextlib
import os
import signal
import sys
import traceback
from collections.abc import Callable

from sparkserve.core.errors import SparkserveError
from sparkserve.core.events import Reporter
from sparkserve.gateway.server import Gateway
from sparkserve.runtime import orders
from sparkserve.store import servers


def run_detached(gateway: Gateway) -> None:
    """The port is already open, so requests can be sent as soon as this returns."""
    sys.stdout.flush()
    sys.stderr.flush()
    if os.fork():
        gateway.let_go()
        return
    try:
        os.setsid()
        nothing = os.open(os.devnull, os.O_RDWR)
        for descriptor in range(3):
            os.dup2(nothing, descriptor)
        gateway.run(Reporter())
    except BaseException:
        with gateway.record.log.open("a") as log:
            traceback.print_exc(file=log)
    finally:
        os._exit(0)


def hold_model(name: str, open_gateway: Callable[[], Gateway]) -> None:
    """Load a model, and unload it when this process is told to stop. A gateway is started if none runs."""
    try:
        gateway = open_gateway()
        run_detached(gateway)
        record = gateway.record
    except SparkserveError:
        if not (running := servers.find_gateway()):
            raise
        record = running
    # Each signal leaves a byte here. pause() would miss one that came just before it, or that a destructor swallowed.
    signalled, signalling = os.pipe()
    os.set_blocking(signalling, False)
    signal.set_wakeup_fd(signalling)
    with contextlib.suppress(KeyboardInterrupt):
        orders.send_order(record, orders.LOAD, name)
        os.read(signalled, 1)
    orders.send_order(record, orders.UNLOAD, name)
