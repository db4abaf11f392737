"""Explains how a server ended, from its keeper's report and its logs.

The report is also kept in a file beside the log, since nobody is there to be told when a detached server dies.
"""

import contextlib
import shlex
import signal
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from sparkserve import disk
from sparkserve.core.engine import Engine
from sparkserve.core.errors import SparkserveError
from sparkserve.core.finding import Finding
from sparkserve.core.project import Project
from sparkserve.diagnosis.causes import Cause, Failure, diagnose_file
from sparkserve.diagnosis.search import UNKNOWN
from sparkserve.runtime.keeper.messages import ENDING_VERSION, Ending
from sparkserve.store import servers
from sparkserve.store.servers import ServerRecord

_DAY_SECONDS = 86400
_KEEPER_LOST = Cause(
    "cause",
    "error",
    "keeper-lost",
    "The process that keeps the engine was killed, which ends the engine too; or the machine went down.",
    "`journalctl -k -g oom` shows whether the kernel killed it, and `journalctl -k -b -1` how the last boot ended.",
    "the log ends without the keeper's report",
)


def explain_ending(server: ServerRecord, engine: Engine, ending: Ending, phase: str) -> SparkserveError:
    name, log, title = server.name, server.log, engine.title
    ended, node = ending["ended"], ending.get("node")
    if server.hosts:
        title += f" on the node {node or server.hosts[0]}"
        log = servers.locate_node_log(log, node) if node else log
    if ended == "stopped":
        return SparkserveError(f"{name} was stopped before it was ready.", "Start it again.", code="stopped")
    if ended == "unlinked":
        message = f"{name} lost the node {node}: {ending['reason']}. Every rank stops."
        fix = f"Check the cable, and: ssh {node} true. That node's log is {log}"
        return SparkserveError(message, fix, code="node-lost")
    causes = diagnose_file(log, engine, died=True)
    has_started = server.state != "starting"
    if ended == "guard":
        doing = "serving" if has_started else phase
        causes.sort(key=lambda cause: cause.code != "memory-guard")
        headline = f"{title} was killed while {doing}, to keep the host from freezing:"
        return Failure(headline, causes, log, code="memory-guard")
    what = "failed" if ended == "failed" else describe_exit(ending.get("code"), causes)
    doing = "serving" if has_started else "starting"
    error = Failure(f"{title} {what} while {doing} {name}:", causes, log, code="engine-died")
    was_killed = ending.get("code", 0) < 0  # then no other rank is to blame
    return error if was_killed else _add_other_logs(error, server, engine, log)


def add_logged_cause(error: SparkserveError, server: ServerRecord, engine: Engine) -> SparkserveError:
    """Return the error of a live but unusable engine with its cause added, if the log holds a known one."""
    causes = diagnose_file(server.log, engine)
    known = [cause for cause in causes if cause.level == "error" and cause.kind not in (UNKNOWN, "guess")]
    error = Failure(error.message, known, server.log, code=error.code) if known else error
    return _add_other_logs(error, server, engine, server.log)


def _add_other_logs(error: SparkserveError, server: ServerRecord, engine: Engine, read: Path) -> SparkserveError:
    """Add the other nodes' logged errors to an error, since the first rank to fail is not always at fault."""
    for rank, host in enumerate(server.hosts):
        log = servers.locate_node_log(server.log, host) if rank else server.log
        causes = diagnose_file(log, engine) if log != read and log.exists() else []
        if cause := next((each for each in causes if each.level == "error"), None):
            error.message += f"\nThe node {host} logged, in {log}:\n  {cause.evidence}"
    return error


def presume_lost(log: Path) -> None:
    """Record the ending as "lost" until the keeper writes the real one, since a killed keeper writes nothing."""
    disk.write(servers.locate_ending(log), msgspec.json.encode({"version": ENDING_VERSION, "ended": "lost"}), 0o600)


def list_recent_deaths(running: Sequence[ServerRecord]) -> Iterator[Finding]:
    """Yield a finding for each server that died in the last day.

    When a lost keeper died is not known, so that is reported until it is dismissed.
    """
    for log, ending in _list_deaths(running):
        with contextlib.suppress(OSError):
            if ending["ended"] == "lost" or time.time() - servers.locate_ending(log).stat().st_mtime < _DAY_SECONDS:
                yield _describe_death(log, ending)


def dismiss_deaths(names: Sequence[str] | None, project: Project | None) -> list[str]:
    """Stop reporting the deaths of the named servers, or of all. Return the names of those that had died."""
    dead = {log for log, _ in _list_deaths(servers.list_running())}
    found = {log.stem: log for log in dead}
    if names is not None:
        ended = (name for name in names if not servers.find_running(name, project))
        found = {name: log for name in ended for log in servers.list_possible_logs(name, project) if log in dead}
    for log in found.values():
        with contextlib.suppress(OSError):
            servers.locate_ending(log).unlink()
    return list(found)


def diagnose_ended(log: Path) -> list[Cause]:
    """Return the causes of failure of a server that has ended, from its log and its recorded ending."""
    ending = _read_ending(log) or Ending(ended="stopped")
    causes = diagnose_file(log, died=ending["ended"] == "exited" and not ending.get("node"))
    return [_KEEPER_LOST, *causes] if ending["ended"] == "lost" else causes


def describe_exit(code: int | None, causes: Sequence[Cause]) -> str:
    if code is None:
        return "lost its keeper"
    if code == -signal.SIGKILL and all(cause.code != "killed" for cause in causes):
        return "failed"  # the signal is only how it cleaned up after its error
    return f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"


def _list_deaths(running: Sequence[ServerRecord]) -> Iterator[tuple[Path, Ending]]:
    live = {server.log for server in running}
    for log in servers.list_logs():
        if log not in live and (ending := _read_ending(log)) and ending["ended"] != "stopped":
            yield log, ending


def _read_ending(log: Path) -> Ending | None:
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(servers.locate_ending(log).read_bytes(), type=Ending)
    return None


def _describe_death(log: Path, ending: Ending) -> Finding:
    name = shlex.quote(log.stem)
    if node := ending.get("node"):
        message = f"{log.stem} lost the node {node}: {ending.get('reason') or 'its rank failed'}."
        return Finding("warning", "node-lost", message, f"See: sparkserve logs {name} --node {node}")
    if ending["ended"] == "guard":
        message = f"The memory guard stopped {log.stem}: {ending['reason']}."
        return Finding("warning", "memory-guard", message, f"See: sparkserve diagnose {name}")
    causes = diagnose_ended(log)
    what = "failed" if ending["ended"] == "failed" else describe_exit(ending.get("code"), causes)
    why = next((f" {cause.finding.message}" for cause in causes if cause.level == "error"), "")
    fix = (
        f"See `sparkserve diagnose {name}`; then `sparkserve restart {name}`, or `sparkserve down {name}` to let it be."
    )
    return Finding("warning", "engine-died", f"{log.stem} is not running: it {what}.{why}", fix)
