"""Builds the error for an engine that ended, from its keeper's report and the logs of its nodes."""

from pathlib import Path

from sparkserve.core.engine import Engine
from sparkserve.core.errors import SparkserveError
from sparkserve.diagnosis.causes import Failure, diagnose_file
from sparkserve.diagnosis.search import UNKNOWN
from sparkserve.runtime import endings
from sparkserve.runtime.keeper.messages import Ending
from sparkserve.store import servers
from sparkserve.store.servers import ServerRecord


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
    what = "failed" if ended == "failed" else endings.describe_exit(ending.get("code"), causes)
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
