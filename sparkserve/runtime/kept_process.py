"""Starts a keeper, and talks to it about the program that it keeps."""

import abc
import contextlib
import json
import os
import select
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sparkserve.core.errors import SparkserveError
from sparkserve.runtime import exits
from sparkserve.runtime.keeper import leader, log_writer
from sparkserve.runtime.keeper.messages import Ending
from sparkserve.store import servers
from sparkserve.store.servers import ServerRecord

# From the descriptors of the pipe and the log, and the files to remove at the end.
TakeSpare = Callable[[int, int, Sequence[Path]], "subprocess.Popen[bytes] | None"]


class KeptProcess(abc.ABC):
    """A server that runs under a keeper of ours."""

    def __init__(self, server: ServerRecord, keeper: "subprocess.Popen[bytes]") -> None:
        self.server = server
        self._keeper = keeper
        self._pid: int | None = None
        self._ending: Ending | None = None
        self._detached = False

    def mark_ready(self) -> None:
        self.amend_record(state="ready", pid=self._pid)

    def amend_record(self, **changes: Any) -> None:
        self.server = replace(self.server, **changes)
        servers.update(self.server)

    def fileno(self) -> int:
        """Return a descriptor that is readable when the keeper has a report."""
        assert self._keeper.stdout
        return self._keeper.stdout.fileno()

    def is_over(self) -> bool:
        """Return True if the engine was stopped and False if it still runs. Raise if it ended in any other way."""
        ending = self._wait_for_ending(0)
        if ending and ending["ended"] != "stopped":
            raise self._explain_ending(ending)
        return ending is not None

    @property
    def exit_code(self) -> int | None:
        """The engine's exit code, once `is_over` has seen it end by itself."""
        return self._ending.get("code") if self._ending and self._ending["ended"] == "exited" else None

    def detach(self) -> None:
        """Tell the keeper to keep the engine running after this process exits."""
        self.tell(b"detach\n")
        self._detached = True

    def close(self) -> None:
        """Stop the engine, unless it was detached, and wait until all its processes are gone.

        It may be called again.
        """
        assert self._keeper.stdin
        assert self._keeper.stdout
        if self._keeper.stdout.closed:
            return
        try:
            if not self._detached:
                self.tell(b"stop\n")
                self._keeper.wait()
        finally:
            self._keeper.stdin.close()  # after a second Ctrl-C, this cuts the grace short
            if not self._detached:
                self._keeper.wait()
                with servers.hold_lock():
                    servers.sweep()
            self._keeper.stdout.close()

    def tell(self, message: bytes) -> None:
        """Send a message to the keeper."""
        assert self._keeper.stdin
        with contextlib.suppress(BrokenPipeError):
            while message:
                message = message[self._keeper.stdin.write(message) :]

    def _wait_for_ending(self, timeout: float) -> Ending | None:
        assert self._keeper.stdout
        while not self._ending and select.select([self._keeper.stdout], [], [], timeout)[0]:
            line = self._keeper.stdout.readline()
            report: Any = json.loads(line) if line else Ending(ended="lost")
            if "pid" in report:
                self._pid = report["pid"]
            else:
                self._ending = report
        return self._ending

    @abc.abstractmethod
    def _explain_ending(self, ending: Ending) -> SparkserveError: ...


def spawn_keeper(
    server: ServerRecord, folder: Path, private_files: Iterable[Path] = (), take_spare: TakeSpare | None = None
) -> "tuple[subprocess.Popen[bytes], bool]":
    """Record a server, and return a keeper that waits for its job, with True if it is a spare's.

    Call it under `servers.hold_lock`.
    """
    server.log.parent.mkdir(0o700, parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        log = log_writer.begin_log(server.log)
        stack.callback(os.close, log)
        pipe = servers.register(server)
        stack.callback(os.close, pipe)
        exits.presume_lost(server.log)
        leftovers = [*private_files, server.pipe, server.record]
        if take_spare and (keeper := take_spare(pipe, log, leftovers)):
            return keeper, True
        script = leader.__file__ if server.hosts else Path(leader.__file__).with_name("engine_keeper.py")
        keeper = subprocess.Popen(
            [sys.executable, "-I", "-S", script, str(pipe), *leftovers],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            bufsize=0,
            cwd=folder if os.path.isdir(folder) else "/",  # a gateway may outlive its folder
            pass_fds=[pipe],
            start_new_session=True,  # out of reach of the terminal's signals
        )
        return keeper, False
