"""How far a download or a start has come."""

import threading
import time
from typing import Any

from sparkserve.core import events


class Progress:
    def __init__(self) -> None:
        self.began = time.time()
        self._done_bytes = self._total_bytes = 0
        self._expected = ""
        self._counting = threading.Lock()

    def follow(self, event: events.Event) -> None:
        """Take an event of the work, from any thread."""
        with self._counting:
            match event:
                case events.TransferBegan(total_bytes=total):
                    self._done_bytes, self._total_bytes = 0, total
                case events.Transferred(count):
                    self._done_bytes += count
                case events.Finished():
                    self._done_bytes = self._total_bytes = 0
                case events.Expected(sentence):
                    self._expected = sentence

    def describe(self) -> dict[str, Any]:
        return {
            "seconds": round(time.time() - self.began),
            "done_bytes": min(self._done_bytes, self._total_bytes),
            "total_bytes": self._total_bytes,
            "expected": self._expected,
        }
