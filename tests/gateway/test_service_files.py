"""The llama-swap config and the systemd unit that run the gateway."""

import shlex
import signal
import subprocess
import sys

import yaml

from support.engines import free_port, wait_for
from support.gateways import Gateway


def test_llama_swaps_commands_swap_by_sleep(cli, configure, events):
    configure(a={}, b={})
    entries = yaml.safe_load(cli("emit", "llama-swap", "--sleep", "--port", free_port()).out)["models"]
    gateway = Gateway.at(entries["a"]["proxy"])
    for name in "aba":
        with subprocess.Popen(shlex.split(entries[name]["cmd"], comments=True), cwd="/") as command:
            wait_for(lambda name=name: events(name)[-1:] in (["started"], ["/wake_up"]))
            assert gateway.ask(name).json()["engine"] == name
            command.send_signal(signal.SIGTERM)
        assert (command.returncode, gateway.read_states()[name]) == (0, "asleep")
    assert events("a") == ["started", "/sleep?level=1", "/wake_up", "/sleep?level=1"]


def test_a_hold_ends_even_if_its_interrupt_is_swallowed():
    script = """import contextlib, signal, types
from sparkserve.gateway import detach
def send_order(record, order, name):
    print(order == detach.orders.UNLOAD)
    with contextlib.suppress(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
signal.signal(signal.SIGINT, signal.default_int_handler)
detach.orders.send_order, detach.run_detached = send_order, lambda _: None
detach.hold_model("a", lambda: types.SimpleNamespace(record=None))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60).split() == ["False", "True"]


def test_one_unit_runs_the_gateway(cli, configure, tmp_path):
    configure(a={}, b={})
    (unit,) = cli("emit", "systemd", "--serve", "--host", "0.0.0.0", "--json").json["files"]
    command = shlex.split(unit["text"].replace("\\\n", " ").split("ExecStart=")[1].splitlines()[0])
    assert (unit["name"], command[:3]) == ("sparkserve-gateway.service", ["/usr/bin/env", "-C", str(tmp_path)])
    assert command[-4:] == ["serve", "--host", "0.0.0.0", "--systemd"]
    assert "\nRestart=on-failure\n" in unit["text"]
