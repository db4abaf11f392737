"""The keeper: a small process that starts an engine, and stops it and all its children before it exits.

It runs as a script on the standard library alone. Its first line of input is the job, as JSON. After that, `stop` on
its input or its named pipe ends the engine, as does the end of its input, unless `detach` came first. It reports in
lines of JSON on its output; its standard error is the engine's log. The memory guard lives here, since the keeper is
all that stays of a detached server.

    engine_keeper.py PIPE_DESCRIPTOR FILE_TO_REMOVE...
"""

import contextlib
import ctypes
import json
import os
import re
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[3]))

from sparkserve.runtime.keeper import log_writer, memory_guard
from sparkserve.runtime.keeper.messages import ENDING_VERSION, STOP_QUICKLY, Ending, Heartbeat, KeeperJob, Started

_PR_SET_CHILD_SUBREAPER = 36
_MCL_CURRENT_ON_FAULT = 1 | 4
STRAGGLER_SECONDS = 1.0
_HURRIED_SECONDS = 0.2
_NAMED_MEMORY = re.compile(rb"(?m) /dev/shm/\S+$")  # one that has been unlinked ends in "(deleted)"
_STOP_COMMAND_SECONDS = 60
_STOPPING_POLL_SECONDS = 0.05
# Leads the engine's process group, and kills it if the keeper itself is killed.
_SENTINEL = ["/bin/sh", "-c", "trap '' TERM INT HUP; echo; read _; kill -KILL 0"]
# Runs the job's stop command once its input closes, which the keeper's death does too.
_CLEANER = ["/bin/sh", "-c", "trap '' TERM INT HUP; read _; exec \"$@\" >/dev/null 2>&1", "sh"]


class ProcessGroup:
    """The process group that an engine runs in, and the pipe that it writes to."""

    def __init__(self) -> None:
        # An engine keeps the sockets of its queues in /tmp, and whoever may write to one can connect to it.
        os.umask(os.umask(0o077) | 0o022)
        self.sentinel = subprocess.Popen(_SENTINEL, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0)
        assert self.sentinel.stdout
        self.sentinel.stdout.readline()  # its trap is set
        self.reader, self.output = os.pipe()

    def start(
        self, argv: Sequence[str], env: dict[str, str], stdin: int = subprocess.DEVNULL, pass_fds: Sequence[int] = ()
    ) -> "subprocess.Popen[bytes]":
        output, group = self.output, self.sentinel.pid
        return subprocess.Popen(
            argv, env=env, stdin=stdin, stdout=output, stderr=output, pass_fds=pass_fds, process_group=group
        )


class Keeper:
    largest_log = log_writer.LARGEST_BYTES

    def __init__(self, job: KeeperJob, pipe: int, group: ProcessGroup | None = None) -> None:
        self.job = job
        self.signals = _pipe_signals()
        self.inputs = [sys.stdin.fileno(), pipe, self.signals]
        self.detached = False
        self.deadline: float | None = None  # for SIGKILL, once stopping
        self.ending: Ending | None = None
        self.guard = memory_guard.Guard(job["floor"]) if job["floor"] else None
        self.log = log_writer.LogWriter(Path(job["log"]), sys.stderr.fileno(), self.largest_log)
        cleaner = job.get("cleaner") or [*_CLEANER, *job["stop_command"]]
        self.cleaner = subprocess.Popen(cleaner, env=job["env"], stdin=subprocess.PIPE, process_group=0)
        self.group = group or ProcessGroup()
        self.sentinel = self.group.sentinel
        # A thread, so that a slow disk never holds up the guard.
        self.copier = threading.Thread(
            target=self.log.copy, args=(self.group.reader, log_writer.Mask(job["secrets"])), daemon=True
        )
        self.copier.start()

    def start_engine(self) -> "subprocess.Popen[bytes]":
        return self.group.start(self.job["argv"], self.job["env"])

    def run(self) -> None:
        """Start the engine, and watch it, the inputs and the host's memory until it has to end."""
        try:
            engine = self.start_engine()
        except (OSError, ValueError) as error:
            self.log.say(f"{type(error).__name__}: {error}")
            self.conclude(Ending(ended="exited", code=127))
            return
        send_report(Started(pid=engine.pid))
        if self.guard:
            _prepare_for_oom(engine.pid)
        while self.deadline is None or (time.monotonic() < self.deadline and self._list_children()):
            if self.guard and (reason := self.guard.look(time.monotonic(), *memory_guard.measure_memory())):
                self.conclude(Ending(ended="guard", reason=reason))
                return
            pause = self.guard.pause if self.guard else None
            heard = select.select(self.inputs, [], [], _STOPPING_POLL_SECONDS if self.deadline else pause)[0]
            for source in heard:
                self._handle_message(source, os.read(source, 4096))
            if heard or self.deadline:
                self._reap(engine.pid)

    def conclude(self, ending: Ending) -> None:
        """Record how the engine ended, unless an earlier cause is recorded."""
        self.ending = self.ending or ending

    def stop(self, grace: float, ending: Ending) -> None:
        """Send SIGTERM to the engine's process group, and set the deadline for SIGKILL."""
        if self.deadline is None:
            self.conclude(ending)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.sentinel.pid, signal.SIGTERM)
        self.deadline = min(self.deadline or float("inf"), time.monotonic() + grace)

    def kill(self) -> None:
        """Kill every descendant, and run the job's stop command.

        Orphans become our children, even those that left the group, so none can be missed.
        """
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.sentinel.pid, signal.SIGKILL)
        assert self.cleaner.stdin
        self.cleaner.stdin.close()
        self._kill_all_but(self.cleaner.pid)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.cleaner.wait(_STOP_COMMAND_SECONDS)
        self._kill_all_but()

    def report_ending(self) -> None:
        """Write how the engine ended to the log and the ending file, and report it."""
        os.close(self.group.output)
        self.copier.join(5)
        ending = self.ending or Ending(ended="lost")
        self.log.say(self.describe_ending(ending))
        if path := self.job["ending_file"]:
            with contextlib.suppress(OSError):  # a full disk must not keep the report back
                Path(path).touch(0o600)
                Path(path).write_text(json.dumps({"version": ENDING_VERSION, **ending}))
        send_report(ending)

    def describe_ending(self, ending: Ending) -> str:
        if reason := ending.get("reason"):
            return f"the memory guard stopped the engine: {reason}."
        code = ending.get("code")
        return "the engine was stopped" if code is None else f"the engine exited with code {code}"

    def _kill_all_but(self, spared: int = 0) -> None:
        while children := set((family := _map_children()).get(os.getpid(), [])) - {spared}:
            # Every generation at once: a parent takes seconds to die when it has much memory to give back.
            doomed = list(children)
            for pid in doomed:  # the list grows as it is read
                doomed += family.pop(pid, [])
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL)
            for pid in children:
                os.waitpid(pid, 0)

    def _handle_message(self, source: int, message: bytes) -> None:
        """Act on a signal or a message: stop, detach, or the end of the input."""
        self.detached |= b"detach" in message
        if source == self.signals:
            if set(message) - {signal.SIGCHLD}:
                self.stop(self.job["grace"], Ending(ended="stopped"))
        elif b"stop" in message:
            is_hurried = STOP_QUICKLY in message and self._leaves_nothing_if_killed()
            self.stop(_HURRIED_SECONDS if is_hurried else self.job["grace"], Ending(ended="stopped"))
        elif not message:
            self.inputs.remove(source)
            if not self.detached:
                self.stop(STRAGGLER_SECONDS, Ending(ended="stopped"))

    def _leaves_nothing_if_killed(self) -> bool:
        """Return True if the engine is all on this machine, in no container, and maps no named shared memory."""
        family = _map_children()
        pids = family.pop(os.getpid())
        for pid in pids:  # the list grows as it is read
            pids += family.pop(pid, [])
            with contextlib.suppress(OSError):
                if _NAMED_MEMORY.search(Path(f"/proc/{pid}/maps").read_bytes()):
                    return False
        return not (self.job["stop_command"] or self.job.get("peers"))

    def _reap(self, engine: int) -> None:
        # The sentinel stays unreaped to the end, so that its group's id cannot be reused.
        for pid in self._list_children():
            reaped, status = os.waitpid(pid, os.WNOHANG)
            if reaped == engine:
                self.stop(STRAGGLER_SECONDS, Ending(ended="exited", code=os.waitstatus_to_exitcode(status)))

    def _list_children(self) -> list[int]:
        return [pid for pid in _map_children()[os.getpid()] if pid not in (self.sentinel.pid, self.cleaner.pid)]


def _map_children() -> dict[int, list[int]]:
    """Return the pids of each process's children, by its pid."""
    found: dict[int, list[int]] = {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            parent = int((process / "stat").read_bytes().rpartition(b")")[2].split()[1])
            found.setdefault(parent, []).append(int(process.name))
    return found


def _prepare_for_oom(engine: int) -> None:
    """Lock the guard in memory, and make the OOM killer pick the engine first, where the system allows."""
    ctypes.CDLL(None).mlockall(_MCL_CURRENT_ON_FAULT)
    with contextlib.suppress(OSError):
        Path(f"/proc/{engine}/oom_score_adj").write_text("1000")


def _pipe_signals() -> int:
    """Return a descriptor from which the signals that arrive can be read."""
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    return reader


def send_report(fields: Started | Ending | Heartbeat) -> None:
    with contextlib.suppress(OSError):  # nobody listens to a detached keeper
        os.write(sys.stdout.fileno(), json.dumps(fields).encode() + b"\n")


def read_line() -> bytes:
    """Return the next line of the input, or nothing if the input ends first."""
    # Unbuffered, so that a message after the job is not swallowed with it.
    line = os.fdopen(sys.stdin.fileno(), "rb", buffering=0, closefd=False).readline()
    return line if line.endswith(b"\n") else b""


def main(pipe: str, *leftovers: str, kind: Callable[[KeeperJob, int], Keeper] = Keeper) -> None:
    """Read the job, keep its engine until it ends, and then remove the `leftovers` files."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    keeper = None
    try:
        if line := read_line():
            keeper = kind(json.loads(line), int(pipe))
            keeper.run()
    finally:
        if keeper:
            keeper.kill()
            keeper.report_ending()
        for path in leftovers:
            with contextlib.suppress(OSError):
                Path(path).unlink()


if __name__ == "__main__":
    main(*sys.argv[1:])
