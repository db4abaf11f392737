"""The keeper of a rank on another node. It is sent over ssh, so it uses the standard library alone.

Its input and output are the link to the leader. Each end speaks several times a second, since a cut cable gives no
end of input: silence is the only sign.
"""

import os
import signal
import sys
import threading
import time

from sparkserve.runtime.keeper import engine_keeper
from sparkserve.runtime.keeper.messages import Ending, Heartbeat, KeeperJob

BEAT_SECONDS = 0.25
_LAST_REPORT_SECONDS = 10


class Follower(engine_keeper.Keeper):
    largest_log = sys.maxsize  # it goes to the leader, which keeps the file

    def __init__(self, job: KeeperJob, pipe: int) -> None:
        env = {"PYTHONUNBUFFERED": "1", **os.environ, **job["env"]}
        env["PATH"] = os.pathsep.join([*job["path"], *os.get_exec_path(env)])
        reader, writer = os.pipe()
        job["env"] = env
        super().__init__(job, reader)
        self.heard = time.monotonic()
        threading.Thread(target=self._beat, args=(writer,), daemon=True).start()

    def conclude(self, ending: Ending) -> None:
        """Record the ending and tell the leader at once.

        Otherwise the leader's own rank fails first, for lack of this one, and is blamed.
        """
        super().conclude(ending)
        engine_keeper.send_report(self.ending or ending)

    def report_ending(self) -> None:
        signal.alarm(_LAST_REPORT_SECONDS)  # over a cut link, the last report may block for ever
        super().report_ending()

    def _handle_message(self, source: int, message: bytes) -> None:
        if source == self.inputs[0]:
            self.heard = time.monotonic()
        if b"quit" in message:
            self.stop(engine_keeper.STRAGGLER_SECONDS, Ending(ended="stopped"))
        super()._handle_message(source, message)

    def _beat(self, alarm: int) -> None:
        """Send heartbeats until the leader falls silent, and then stop the engine."""
        while time.monotonic() - self.heard < self.job["silence"]:
            engine_keeper.send_report(Heartbeat())
            time.sleep(BEAT_SECONDS)
        os.write(alarm, b"quit\n")


def main() -> None:
    engine_keeper.main("-1", kind=Follower)
