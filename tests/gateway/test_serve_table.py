"""The [serve] table of sparkserve.toml."""

import os
import shlex
import socket
import subprocess
from pathlib import Path

import pytest

from sparkserve.core.options import Options
from sparkserve.core.serving import ServeSettings
from sparkserve.gateway.server import ServeOptions
from support import commands
from support.engines import free_port
from support.gateways import Gateway
from support.projects import here

CONFIG = Path("sparkserve.toml")


def set_table(text):
    CONFIG.write_text(CONFIG.read_text().partition("\n[serve]")[0] + f"\n[serve]\n{text}\n")


def test_the_command_line_outranks_the_table(configure):
    configure(a={})
    set_table('host = "::1"\nport = 9001\nqueue = 3\nhang-timeout = 7\ndrain_timeout = 0.5')
    settled = ServeOptions(queue_limit=9, default_port=8000).settle(Options.parse({"port": 9002}, here()))
    assert settled == ServeSettings(host="::1", port=9002, queue=9, hang_timeout=7, drain_timeout=0.5)


@pytest.mark.parametrize(
    "line",
    ["port = 0", 'port = "80"', "queue = 0", "hang_timeout = nan", "drain_timeout = inf", "hots = 1", "host = 1"],
)
def test_a_bad_value_is_refused(cli, configure, line):
    configure(a={})
    set_table(line)
    result = cli("plan", "a")
    assert result.code == 2
    assert line.split()[0] in result.err


def test_edits_leave_the_table_whole(cli, model):
    table = "[serve]  # for the office\nport = 9001\nhang-timeout = 7\n"
    CONFIG.write_text(f'version = 1\n\n[models.a]\nmodel = "{model()}"\n\n{table}')
    Path("run.sh").write_text(f"vllm serve {model()} --served-model-name c\n")
    for words in (("add", model(), "--name", "b"), ("add", "--defaults", "--users", 2), ("import", "run.sh")):
        assert cli(*words).code == 0
    assert cli("rm", "a", "--yes").code == 0
    assert table in CONFIG.read_text()


def test_a_restart_moves_to_the_tables_port_once_that_is_free(configure):
    configure(a={})
    set_table(f"port = {(first := free_port())}")
    assert commands.run("serve", "-d", "--json").json["port"] == first
    with socket.create_server(("127.0.0.1", 0)) as taken:
        set_table(f"port = {(second := taken.getsockname()[1])}")
        assert "is busy" in commands.run("restart", "gateway").err
    assert Gateway.at(f"http://127.0.0.1:{first}").read_states() == {"a": "stopped"}
    assert commands.run("restart", "gateway").code == 0
    assert Gateway.at(f"http://127.0.0.1:{second}").read_states() == {"a": "stopped"}


def test_the_unit_follows_a_later_table(cli, configure):
    configure(a={})
    unit = cli("emit", "systemd", "--serve").out
    assert "\nType=notify\n" in unit
    set_table(f"port = {(port := free_port())}")
    command = shlex.split(unit.replace("\\\n", " ").split("ExecStart=")[1].splitlines()[0])
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(f"\0sparkserve-test-{port}")
        manager.settimeout(60)
        with subprocess.Popen(command, env=os.environ | {"NOTIFY_SOCKET": f"@sparkserve-test-{port}"}) as process:
            try:
                assert manager.recv(100) == b"READY=1"
                assert Gateway.at(f"http://127.0.0.1:{port}").read_states() == {"a": "stopped"}
            finally:
                process.terminate()


def test_emit_warns_of_the_tables_host(cli, configure):
    configure(a={})
    set_table('host = "0.0.0.0"')
    assert "0.0.0.0" in cli("emit", "systemd", "--serve").err
