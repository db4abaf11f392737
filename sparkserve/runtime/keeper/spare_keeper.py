"""The keeper of a spare. It starts the spare and waits, and is an engine's keeper once the spare is put to use.

Like engine_keeper.py, it runs as a script on the standard library alone. Its first line of input is a SpareJob. Then
its owner either closes the socket, which ends the spare, or sends the server's pipe and log over it, with the files to
remove. From there on, all is as for any keeper.

    spare_keeper.py SOCKET_DESCRIPTOR DESCRIPTOR_FOR_THE_SPARE
"""

import functools
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[3]))

from sparkserve.runtime.keeper import engine_keeper
from sparkserve.runtime.keeper.engine_keeper import ProcessGroup
from sparkserve.runtime.keeper.messages import KeeperJob, SpareJob

# A spare's own command line lacks the engine's flags, so this shows them to `ps`, and to `prune`.
_SIGNBOARD = ["/bin/sh", "-c", "read _"]


class SpareKeeper(engine_keeper.Keeper):
    def __init__(self, group: ProcessGroup, spare: "subprocess.Popen[bytes]", job: KeeperJob, pipe: int) -> None:
        super().__init__(job, pipe, group)
        self.spare = spare

    def start_engine(self) -> "subprocess.Popen[bytes]":
        assert self.spare.stdin
        try:
            with self.spare.stdin as command:
                command.write(json.dumps(self.job["argv"]).encode() + b"\n")
        except BrokenPipeError:  # it died while it waited
            return super().start_engine()
        self.signboard = self.group.start([*_SIGNBOARD, *self.job["argv"]], self.job["env"], subprocess.PIPE)
        return self.spare


def main(descriptor: str, for_spare: str) -> None:
    channel = socket.socket(fileno=int(descriptor))
    if not (line := engine_keeper.read_line()):
        return
    job: SpareJob = json.loads(line)
    group = ProcessGroup()
    spare = group.start(job["argv"], job["env"], subprocess.PIPE, [int(for_spare)])
    os.close(int(for_spare))
    try:
        leftovers, descriptors, *_ = socket.recv_fds(channel, 2**16, 2)
        if descriptors:
            pipe, log = descriptors
            os.dup2(log, sys.stderr.fileno())
            os.close(log)
            engine_keeper.main(str(pipe), *json.loads(leftovers), kind=functools.partial(SpareKeeper, group, spare))
    finally:
        if spare.poll() is None:
            os.killpg(group.sentinel.pid, signal.SIGKILL)
            spare.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
