"""The keeper: a small process that owns an engine and outlives nothing of it.

It runs as a script on the standard library alone. Its first line of input is the job, as JSON. After that, `stop` on
its input or its named pipe ends the engine, as does the end of its input, unless `detach` came first. It reports in
lines of JSON on its output; its standard error is the engine's log.

    keeper.py PIPE_DESCRIPTOR FILE_TO_REMOVE...
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

_PR_SET_CHILD_SUBREAPER = 36
_STRAGGLER_SECONDS = 1.0
# Leads the engine's process group, and kills it if the keeper itself is killed.
_SENTINEL = ["/bin/sh", "-c", "trap '' TERM INT HUP; echo; read _; kill -KILL 0"]


class Keeper:
    def __init__(self, job: dict[str, Any], pipe: int) -> None:
        self.job = job
        self.inputs = [sys.stdin.fileno(), pipe, _signals_as_bytes()]
        self.detached = False
        self.deadline: float | None = None  # for SIGKILL, once stopping
        self.outcome: dict[str, Any] = {}
        self.sentinel = subprocess.Popen(_SENTINEL, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0)
        assert self.sentinel.stdout
        self.sentinel.stdout.readline()  # its trap is set

    def run(self) -> None:
        try:
            engine = subprocess.Popen(
                self.job["argv"],
                env=self.job["env"],
                stdin=subprocess.DEVNULL,
                stdout=sys.stderr,
                process_group=self.sentinel.pid,
            )
        except (OSError, ValueError) as error:
            _log(f"{type(error).__name__}: {error}")
            self.outcome = {"ended": "exited", "code": 127}
            return
        _report({"pid": engine.pid})
        while self.deadline is None or (time.monotonic() < self.deadline and self._others()):
            for ready in select.select(self.inputs, [], [], None if self.deadline is None else 0.05)[0]:
                self._hear(ready, os.read(ready, 4096))
            self._reap(engine.pid)

    def stop(self, grace: float, **outcome: Any) -> None:
        """Ask everything to end. The first cause is the one that is reported."""
        if self.deadline is None:
            self.outcome = outcome
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.sentinel.pid, signal.SIGTERM)
        self.deadline = min(self.deadline or float("inf"), time.monotonic() + grace)

    def kill(self) -> None:
        """Orphans become our children, even those that left the group, and a child's pid is ours until we reap it."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.sentinel.pid, signal.SIGKILL)
        while children := _children():
            for pid in children:
                os.kill(pid, signal.SIGKILL)
            for pid in children:
                os.waitpid(pid, 0)

    def _hear(self, source: int, message: bytes) -> None:
        self.detached |= b"detach" in message
        if source == self.inputs[-1]:
            if set(message) - {signal.SIGCHLD}:
                self.stop(self.job["grace"], ended="stopped")
        elif b"stop" in message:
            self.stop(self.job["grace"], ended="stopped")
        elif not message:
            self.inputs.remove(source)
            if not self.detached:
                self.stop(_STRAGGLER_SECONDS, ended="stopped")

    def _reap(self, engine: int) -> None:
        # The sentinel stays unreaped to the end, so that its group's id cannot be reused.
        for pid in self._others():
            reaped, status = os.waitpid(pid, os.WNOHANG)
            if reaped == engine:
                self.stop(_STRAGGLER_SECONDS, ended="exited", code=os.waitstatus_to_exitcode(status))

    def _others(self) -> list[int]:
        return [pid for pid in _children() if pid != self.sentinel.pid]


def _children() -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            if int((stat / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(stat.name))
    return found


def _signals_as_bytes() -> int:
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    return reader


def _report(fields: dict[str, Any]) -> None:
    with contextlib.suppress(OSError):  # nobody listens to a detached keeper
        os.write(sys.stdout.fileno(), json.dumps(fields).encode() + b"\n")


def _log(line: str) -> None:
    with contextlib.suppress(OSError):
        os.write(sys.stderr.fileno(), f"sparkserve: {line}\n".encode(errors="replace"))


def main(pipe: str, *leftovers: str) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    keeper = None
    try:
        # Unbuffered, so that a message after the job is not swallowed with it.
        line = os.fdopen(sys.stdin.fileno(), "rb", buffering=0, closefd=False).readline()
        if line.endswith(b"\n"):
            keeper = Keeper(json.loads(line), int(pipe))
            keeper.run()
    finally:
        if keeper:
            keeper.kill()
            code = keeper.outcome.get("code")
            _log("the engine was stopped" if code is None else f"the engine exited with code {code}")
            _report(keeper.outcome)
        for path in leftovers:
            Path(path).unlink(missing_ok=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
