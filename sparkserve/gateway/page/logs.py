"""The answer of /logs: a piece of a log. A reader follows it by asking again, and holds no connection meanwhile."""

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from aiohttp import web

from sparkserve.core.units import MIB
from sparkserve.gateway.errors import Refusal
from sparkserve.gateway.history import History
from sparkserve.store import servers

LOGS = "/logs"


def read_piece(name: str | None, query: Mapping[str, str], history: History) -> web.Response:
    """Return up to a MiB of an entry's log, or with no name of the gateway's.

    `run` is latest, previous or failed. `after` is the X-Log-Next of the last answer. X-Log-Start is 0 if the
    piece begins the log, as it does when another run has begun since.
    """
    run, after = query.get("run", "latest"), re.fullmatch("([0-9]{1,20})-([0-9]{1,15})", query.get("after", "0-0"))
    if run not in ("latest", "previous", "failed") or not after:
        raise Refusal(400, "bad-request", "`run` must be latest, previous or failed, and `after` an X-Log-Next.")
    with _open_log(name, run, history) as log:
        found = os.fstat(log.fileno())
        start = int(after[2]) if int(after[1]) == found.st_ino and int(after[2]) <= found.st_size else 0
        piece = os.pread(log.fileno(), MIB, start)
    headers = {
        "X-Log-Start": str(start),
        "X-Log-Next": f"{found.st_ino}-{start + len(piece)}",
        "X-Log-Left": str(max(found.st_size - start - len(piece), 0)),
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-store",
    }
    return web.Response(body=piece, content_type="text/plain", charset="utf-8", headers=headers)


def _open_log(name: str | None, run: str, history: History) -> contextlib.AbstractContextManager[BinaryIO]:
    if run != "failed":
        path = servers.locate_log(name) if name else history.log_path
        with contextlib.suppress(OSError):
            return (path if run == "latest" else Path(f"{path}.1")).open("rb")
    elif (failure := history.failures.get(name or "")) and failure.log:
        return contextlib.nullcontext(failure.log)
    raise Refusal(404, "no-log", f"{name or 'The gateway'} has no log of such a run.")
