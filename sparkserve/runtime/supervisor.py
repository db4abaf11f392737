"""Starts an engine under a keeper, waits until it answers, and stops it."""

import contextlib
import functools
import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from dataclasses import replace
from pathlib import Path
from typing import NoReturn, TypeVar

from sparkserve import disk
from sparkserve.core import background
from sparkserve.core.errors import InputError, SparkserveError
from sparkserve.core.planned import Node, PlannedModel
from sparkserve.core.project import Project
from sparkserve.engines import log_lines
from sparkserve.placement import nodes
from sparkserve.runtime import exits, kept_kv, launch, log_reader, start_clock
from sparkserve.runtime.cluster import ranks
from sparkserve.runtime.keeper.messages import Ending, KeeperJob
from sparkserve.runtime.kept_process import KeptProcess, spawn_keeper
from sparkserve.runtime.launch import Launch
from sparkserve.runtime.probe import client, tasks
from sparkserve.runtime.spare import Spare
from sparkserve.store import servers
from sparkserve.store.servers import ServerRecord

T = TypeVar("T")

_POLL_SECONDS = 0.1
_HEALTH_SECONDS = 25  # SGLang's check generates a token, with a limit of 20
_STOP_SECONDS = 120  # a killed process can take long to give back unified memory


class EngineProcess(KeptProcess):
    """An engine that we started. Leaving `run_engine`'s block stops it, unless it was detached."""

    def __init__(self, launch: Launch, server: ServerRecord, keeper: "subprocess.Popen[bytes]") -> None:
        super().__init__(server, keeper)
        self.launch = launch
        self._engine = launch.plan.facts.engine
        self.log = log_reader.LogReader(server.log, self._engine)
        self.client = client.Client(launch.url, launch.key)
        self._clock = start_clock.StartClock(
            launch.start_seconds, keeper.pid, self.log, in_container=bool(launch.image)
        )
        self.was_spare = False

    def wait_until_answering(self, on_phase: Callable[[str], None], timeout: float | None = None) -> None:
        """Wait until the engine is healthy and has answered one real request."""
        self._clock.limit = timeout or self._clock.limit
        while not self.client.is_healthy(min(self._check_time(on_phase), _HEALTH_SECONDS)):
            self.require_alive(after_seconds=_POLL_SECONDS)
        kept_kv.remove_shared_memory(self.launch)
        kept_kv.require_same_weights(self.launch)
        ask = functools.partial(tasks.ask_first, self.client, self.launch.plan, self.server.served_name)
        try:
            self.wait_for_request(ask, on_phase, "answering a first request")
        except SparkserveError as error:
            if error.code != "no-answer":
                raise
            self.require_alive(after_seconds=2)
            raise exits.add_logged_cause(error, self.server, self._engine) from None
        self.require_alive()  # or else it was something else that answered

    def wait_for_request(self, request: Callable[[float], T], on_phase: Callable[[str], None], phase: str) -> T:
        """Make a request that may set off a compile, within the start's time. It is called with its own timeout."""
        on_phase(phase)
        outcome = background.start_call(request, self._clock.limit + start_clock.LONGEST_COMPILE_SECONDS)
        while not futures.wait([outcome], _POLL_SECONDS).done:
            self.require_alive()
            self._check_time(on_phase, phase)
        return outcome.result()

    def require_alive(self, after_seconds: float = 0) -> None:
        """Raise an error with the cause if the engine has ended, or ends within `after_seconds`."""
        if ending := self._wait_for_ending(after_seconds):
            raise self._explain_ending(ending)
        self.log.catch_up()

    def close(self) -> None:
        self.client.close()
        super().close()

    def _check_time(self, on_phase: Callable[[str], None], phase: str | None = None) -> float:
        """Report the phase and return the seconds left for the start. Raise if there are none."""
        on_phase(doing := self._clock.describe_phase(phase))
        if (left := self._clock.seconds_left) > 0:
            return left
        message = f"{self.server.name} was not ready within {self._clock.limit:.0f} s; it was still {doing}."
        error = SparkserveError(message, f"Allow longer with --timeout, or read {self.server.log}", code="timeout")
        raise exits.add_logged_cause(error, self.server, self._engine)

    def _explain_ending(self, ending: Ending) -> SparkserveError:
        self.log.catch_up()
        return exits.explain_ending(self.server, self._engine, ending, self.log.phase)


@contextlib.contextmanager
def run_engine(model: PlannedModel, spare: Spare | None = None) -> Iterator[EngineProcess]:
    """Start a model's engine under a keeper, and stop it when the block ends unless it was detached."""
    nodes.require_placed(model)
    cluster = model.inputs.cluster
    with servers.hold_lock():
        prepared = kept_kv.add_connector(launch.prepare_launch(model))
        server = replace(_build_record(prepared), hosts=tuple(node.host for node in cluster))
        take_spare = functools.partial(spare.take, prepared) if spare and not cluster else None
        keeper, is_spare = spawn_keeper(server, prepared.plan.facts.project.folder, prepared.private_files, take_spare)
    process = EngineProcess(prepared, server, keeper)
    process.was_spare = is_spare
    try:
        _write_private_files(prepared)
        process.tell(json.dumps(_build_job(prepared, server.log, cluster)).encode() + b"\n")
        yield process
    finally:
        process.close()


def wait_for_engines(engines: Sequence[EngineProcess]) -> None:
    """Wait until all the engines have been stopped. Raise if one fails."""
    while engines := [each for each in engines if not each.is_over()]:
        select.select(engines, [], [])


def exec_engine(prepared: Launch) -> NoReturn:
    """Replace this process with the engine."""
    _write_private_files(prepared)
    exec_program(prepared.command.argv, prepared.environment)


def exec_program(argv: tuple[str, ...], env: dict[str, str]) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would pass that on
    os.execvpe(argv[0], argv, env)


def stop_servers(targets: list[ServerRecord], order: bytes = b"stop\n") -> None:
    """Stop servers that any sparkserve process started, and wait until all of their processes are gone."""
    for server in sorted(targets, key=lambda each: not each.is_gateway):  # or it would start its models again
        servers.tell_keeper(server.pipe, order)
    deadline = time.monotonic() + _STOP_SECONDS
    while left := [server.name for server in targets if servers.is_running(server)]:
        if time.monotonic() > deadline:
            fix = "It is probably stuck in the GPU driver: see nvidia-smi and dmesg."
            raise SparkserveError(f"{left[0]} was killed, but has not ended.", fix, code="stuck")
        time.sleep(_POLL_SECONDS / 2)


def stop_named(
    names: Sequence[str], project: Project | None, *, everything: bool, order: bytes = b"stop\n"
) -> tuple[list[ServerRecord], list[str]]:
    """Stop the named servers, and return them with the names of those that had already died.

    With no names, stop the only server that is running; with `everything`, all. One that died is only dismissed.
    """
    with contextlib.suppress(OSError), servers.hold_lock():  # a read-only folder must not keep a server running
        servers.sweep()
    running = servers.list_running()
    dead = exits.dismiss_deaths(None if everything or not (names or running) else names, project)
    targets = [servers.require_running(name, project) for name in names if name not in dead] if names else running
    separate = [server.name for server in targets if not server.gateway]
    if len(separate) > 1 and not names and not everything:
        raise InputError(f"{len(separate)} servers are running.", f"Name one ({', '.join(separate)}), or pass --all.")
    gateways = {server.url for server in targets if server.is_gateway}
    targets += [server for server in running if server.gateway in gateways and server not in targets]
    stop_servers(targets, order)
    return targets, dead


def _build_job(prepared: Launch, log: Path, cluster: Sequence[Node]) -> KeeperJob:
    job = KeeperJob(
        argv=prepared.command.argv,
        env=prepared.environment,
        grace=prepared.grace_seconds,
        floor=prepared.floor_bytes,
        stop_command=prepared.stop_command,
        cleaner=prepared.cleaner,
        secrets=prepared.secrets,
        log=str(log),
        ending_file=str(servers.locate_ending(log)),
    )
    return {**job, "peers": list(ranks.list_peers(prepared, job, cluster)), "peer_lost": log_lines.PEER_LOST}


def _build_record(prepared: Launch) -> ServerRecord:
    plan, facts = prepared.plan, prepared.plan.facts
    snapshot = facts.checkpoint.snapshot
    paths = [*(each.path for each in plan.snapshots), *([prepared.install.executable] if prepared.install else [])]
    secret = prepared.key if prepared.is_private and not prepared.socket else None
    return ServerRecord(
        name=prepared.name,
        served_name=prepared.site.served_name,
        url=prepared.url,
        port=0 if prepared.socket else int(prepared.site.port),
        model=snapshot.source,
        commit=snapshot.commit,
        engine=facts.engine.name,
        engine_version=facts.release.version,
        started=time.time(),
        aliases=prepared.site.aliases,
        task=facts.checkpoint.task,
        context=plan.effective.context,
        memory_bytes=plan.memory.used_bytes,
        parses_tools=plan.parses_tools,
        has_key=bool(prepared.key and not secret),
        secret=secret,
        measured_on="gpu" if facts.machine.gpus else None if prepared.image else "host",
        paths=tuple(map(str, paths)),
    )


def _write_private_files(prepared: Launch) -> None:
    for path, text in prepared.private_files.items():
        disk.write(path, text, 0o600)
