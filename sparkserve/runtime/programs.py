"""Runs the program of a `command` entry under a keeper, with no shell and with none of our keys."""

import contextlib
import json
import os
import shlex
import subprocess
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import httpx

from sparkserve.core import secrets
from sparkserve.core.command import LOOPBACK, format_url
from sparkserve.core.entry_kinds import PORT, ProgramEntry
from sparkserve.core.errors import SparkserveError
from sparkserve.core.machine import Machine
from sparkserve.engines import routes
from sparkserve.runtime import exits, launch, ports
from sparkserve.runtime.keeper.messages import Ending, KeeperJob
from sparkserve.runtime.kept_process import KeptProcess, spawn_keeper
from sparkserve.runtime.probe.client import Client
from sparkserve.store import servers
from sparkserve.store.servers import ServerRecord

_GRACE_SECONDS = 10
_POLL_SECONDS = 0.1
_HEALTH_SECONDS = 5


class ProgramProcess(KeptProcess):
    def __init__(self, entry: ProgramEntry, server: ServerRecord, keeper: "subprocess.Popen[bytes]") -> None:
        super().__init__(server, keeper)
        self._entry = entry

    def wait_until_healthy(self, seconds: float, between_tries: Callable[[], None]) -> None:
        deadline, path = time.monotonic() + seconds, self._entry.health or routes.HEALTH
        with contextlib.closing(Client(self.server.url)) as client:
            while time.monotonic() < deadline:
                between_tries()
                if ending := self._wait_for_ending(_POLL_SECONDS):
                    raise self._explain_ending(ending)
                with contextlib.suppress(httpx.HTTPError):
                    if self._entry.is_healthy(client.send(path, _HEALTH_SECONDS).status_code):
                        return
        message = f"{self.server.name} did not answer at {self.server.url}{path} within {seconds:.0f} s."
        raise SparkserveError(message, f"Check its `health` and its port. {self._point_to_log()}", code="timeout")

    def _explain_ending(self, ending: Ending) -> SparkserveError:
        name = self.server.name
        if ending["ended"] == "stopped":
            return SparkserveError(f"{name} was stopped before it was ready.", "Start it again.", code="stopped")
        if ending["ended"] == "guard":
            message = f"{name} was killed, to keep the host from freezing: {ending['reason']}."
            return SparkserveError(message, "Raise its `memory`, so that more is freed for it.", code="memory-guard")
        code = ending.get("code")
        what = f"was killed by signal {-code}" if code and code < 0 else exits.describe_exit(code, ())
        hint = f"Is {self._entry.command[0]} installed, and on the gateway's PATH? " if code == 127 else ""
        return SparkserveError(f"{name} {what}.", hint + self._point_to_log(), code="engine-died")

    def _point_to_log(self) -> str:
        return f"See: sparkserve logs {shlex.quote(self.server.name)}"


@contextlib.contextmanager
def run_program(
    entry: ProgramEntry, machine: Machine, gateway_url: str, key_variables: Collection[str]
) -> Iterator[ProgramProcess]:
    """Start a program in its config's folder, and stop it when the block ends. It never sees `key_variables`."""
    options = entry.options
    with servers.hold_lock():
        if twin := next((server for server in servers.list_running() if server.name == entry.name), None):
            raise launch.explain_twin(twin)
        port = ports.choose_port(LOOPBACK, options.port) if options.port else ports.choose_private_port(LOOPBACK)
        server = ServerRecord(
            name=entry.name,
            served_name=entry.remote_name or entry.name,
            url=format_url(LOOPBACK, port),
            port=port,
            model=entry.command[0],
            engine=Path(entry.command[0]).name,
            engine_version="",
            started=time.time(),
            gateway=gateway_url,
            aliases=options.aliases,
            measured_on="gpu" if machine.gpus else "host",
            paths=tuple(word for word in entry.command if word.startswith("/")),
        )
        process = ProgramProcess(entry, server, spawn_keeper(server, options.project.config.parent)[0])

    def fill(word: str) -> str:
        return word.replace(PORT, str(port))

    with contextlib.closing(process):
        env = _inherit_variables(entry, key_variables) | {name: fill(value) for name, value in options.env.items()}
        passed = (env.get(name, "") for name in entry.pass_env)
        job = KeeperJob(
            argv=[*map(fill, entry.command)],
            env=env,
            grace=_GRACE_SECONDS,
            floor=options.min_free or (machine.host_floor_bytes if machine.unified else None),
            stop_command=[*map(fill, entry.stop_command)],
            secrets=[*secrets.find_in_program(entry.command, options.env), *passed],
            log=str(server.log),
            ending_file=str(servers.locate_ending(server.log)),
        )
        process.tell(json.dumps(job).encode() + b"\n")
        yield process


def _inherit_variables(entry: ProgramEntry, key_variables: Collection[str]) -> dict[str, str]:
    def is_withheld(name: str) -> bool:
        return secrets.is_secret_variable(name) or name in key_variables or name == "NOTIFY_SOCKET"

    kept = {name: value for name, value in os.environ.items() if name in entry.pass_env or not is_withheld(name)}
    return {"PYTHONUNBUFFERED": "1", **kept}
