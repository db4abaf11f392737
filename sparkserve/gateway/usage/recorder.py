"""Takes each finished request's row, and stores the rows in batches off the loop. No fault of the file's stops it."""

import asyncio
import contextlib
from collections import defaultdict, deque
from collections.abc import Callable, Sequence

from sparkserve.core.background import run_in_thread
from sparkserve.core.errors import SparkserveError
from sparkserve.gateway.usage.rates import Throughput
from sparkserve.gateway.usage.tallies import Tallies
from sparkserve.store import usage
from sparkserve.store.usage import RequestRow

_PAUSE_SECONDS, _RETRY_SECONDS = 0.2, 5
_BUSY_ROWS, _BUSY_PAUSE_SECONDS = 20, 1  # each batch has a fixed cost, so a busy gateway writes fewer
_WAITING_ROWS = 100_000  # kept while the file cannot be written; older ones are lost


class Recorder:
    def __init__(self, note: Callable[[str], None]) -> None:
        self.tallies = Tallies()
        self.throughputs: defaultdict[str, Throughput] = defaultdict(Throughput)  # by entry
        self._note = note
        self._waiting: deque[RequestRow] = deque(maxlen=_WAITING_ROWS)
        self._has_rows = asyncio.Event()
        self._writing = asyncio.Lock()
        self._fault = ""

    def record(self, row: RequestRow) -> None:
        self.tallies.add(row)
        if row.seconds and (tokens := row.output_tokens or row.input_tokens):
            self.throughputs[row.model].add(tokens, row.seconds)
        self._waiting.append(row)
        self._has_rows.set()

    async def write_forever(self) -> None:
        while True:
            await self._has_rows.wait()
            pause = _BUSY_PAUSE_SECONDS if len(self._waiting) >= _BUSY_ROWS else _PAUSE_SECONDS
            await self.flush()
            await asyncio.sleep(_RETRY_SECONDS if self._fault else pause)

    async def flush(self) -> None:
        """Store the rows that wait. A caller that is cancelled does not lose them."""
        await asyncio.shield(self._write_waiting())

    async def _write_waiting(self) -> None:
        async with self._writing:
            rows, self._waiting = self._waiting, deque(maxlen=_WAITING_ROWS)
            self._has_rows.clear()
            if not rows:
                return
            try:
                if moved := await run_in_thread(lambda: _store(list(rows))):
                    self._note(moved)
                self._fault = ""
            except SparkserveError as error:
                if error.message != self._fault:
                    self._note(f"{error.message} {error.fix} Requests are served, and their rows wait in memory.")
                rows.extend(self._waiting)
                self._waiting, self._fault = rows, error.message
                self._has_rows.set()


def _store(rows: Sequence[RequestRow]) -> str | None:
    """Store rows, in a new file if the old one is damaged. Return a sentence on that, if so."""
    try:
        usage.append_rows(rows)
    except SparkserveError as error:
        if error.code == "usage-damaged":
            with contextlib.suppress(OSError):
                moved = usage.set_aside()
                usage.append_rows(rows)
                return f"The usage file was damaged, and is now {moved}. A new one is begun."
        raise
    return None
