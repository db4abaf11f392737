"""The keeper of a cluster's first rank. It also holds an ssh link to each follower, and ends all when one ends.

Like engine_keeper.py, it runs as a script on the standard library alone, with the same arguments.
"""

import contextlib
import json
import os
import re
import select
import subprocess
import sys
import threading
import time
from pathlib import Path

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[3]))

from sparkserve.runtime.keeper import engine_keeper, log_writer
from sparkserve.runtime.keeper.follower import BEAT_SECONDS
from sparkserve.runtime.keeper.messages import Ending, KeeperJob, Peer

_TAIL_BYTES = 2**18
_BEAT = b"beat\n"
_LAG_SECONDS = 4  # a follower gets the same grace, and then needs time to clear up


class Link:
    """The ssh connection to one follower. It writes to `bell` once it knows how the follower ended."""

    def __init__(self, peer: Peer, bell: int) -> None:
        self.host: str = peer["host"]
        self.word = _BEAT  # what it keeps saying
        self.ending: Ending | None = None
        self._bell = bell
        pipe = subprocess.PIPE
        self.ssh = subprocess.Popen(peer["argv"], stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0)
        assert self.ssh.stderr
        log = log_writer.LogWriter(Path(peer["log"]), log_writer.begin_log(Path(peer["log"])))
        # The follower has masked the secrets.
        self.copier = threading.Thread(
            target=log.copy, args=(self.ssh.stderr.fileno(), log_writer.Mask([])), daemon=True
        )
        self.copier.start()
        threading.Thread(target=self._talk, args=(peer["input"].encode(), peer["silence"]), daemon=True).start()

    def _talk(self, unsent: bytes, silence: float) -> None:
        """Send the job and then heartbeats, and read the follower's reports until the link closes or falls silent."""
        assert self.ssh.stdin
        assert self.ssh.stdout
        os.set_blocking(self.ssh.stdin.fileno(), False)
        heard, unread = time.monotonic(), b""
        while time.monotonic() - heard < silence:
            with contextlib.suppress(OSError):
                unsent = unsent or self.word
                unsent = unsent[os.write(self.ssh.stdin.fileno(), unsent) :]
            if not select.select([self.ssh.stdout], [], [], BEAT_SECONDS)[0]:
                continue
            if not (piece := self.ssh.stdout.read(4096)):
                return self._end({"ended": "unlinked", "reason": "its ssh connection closed"})
            heard = time.monotonic()
            *lines, unread = (unread + piece).split(b"\n")
            for line in lines:
                if line.startswith(b'{"ended": '):  # a login script may print other things
                    self._end(json.loads(line))
        return self._end({"ended": "unlinked", "reason": f"it was silent for {silence:.0f} s"})

    def _end(self, ending: Ending) -> None:
        if ending["ended"] == "stopped" and self.word == _BEAT:  # we did not ask it to
            ending = Ending(ended="unlinked", reason="it was stopped there")
        ending["node"] = self.host
        self.ending = self.ending or ending
        os.write(self._bell, b"!")


class Leader(engine_keeper.Keeper):
    def __init__(self, job: KeeperJob, pipe: int) -> None:
        super().__init__(job, pipe)
        self.bell, ringer = os.pipe()
        self.inputs.insert(0, self.bell)
        self.links = [Link(peer, ringer) for peer in job["peers"]]

    def stop(self, grace: float, ending: Ending) -> None:
        for link in self.links:
            link.word = b"stop\n" if grace > engine_keeper.STRAGGLER_SECONDS else b"quit\n"
        super().stop(grace + _LAG_SECONDS, ending)

    def report_ending(self) -> None:
        for link in self.links:
            link.copier.join(1)
        if self.ending and self.ending.get("code", -1) >= 0:
            self.ending = self._find_first_failure(self.ending)
        super().report_ending()

    def describe_ending(self, ending: Ending) -> str:
        if not (node := ending.get("node")):
            return super().describe_ending(ending)
        own = {"unlinked": ending.get("reason"), "failed": "its rank failed"}
        return f"lost the node {node}: {own.get(ending['ended']) or super().describe_ending(ending)}"

    def _find_first_failure(self, ending: Ending) -> Ending:
        """Return the ending of the rank at fault: the only one whose log shows no lost peer.

        The rank that exits first may only have lost its peer.
        """
        logs = {None: self.job["log"]} | {peer["host"]: peer["log"] for peer in self.job["peers"]}
        tails = {node: log_writer.read_tail(Path(log), _TAIL_BYTES) for node, log in logs.items()}
        quiet = [node for node, tail in tails.items() if not re.search(self.job["peer_lost"].encode(), tail)]
        is_other = len(quiet) == 1 and quiet != [ending.get("node")]
        return Ending(ended="failed", node=quiet[0]) if is_other else ending

    def _handle_message(self, source: int, message: bytes) -> None:
        if source != self.bell:
            super()._handle_message(source, message)
            return
        for link in self.links:
            if link.ending and link.ending["ended"] == "unlinked":
                link.ssh.kill()
            if link.ending and self.deadline is None:
                self.stop(engine_keeper.STRAGGLER_SECONDS, link.ending)


if __name__ == "__main__":
    engine_keeper.main(*sys.argv[1:], kind=Leader)
