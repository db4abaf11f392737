"""What is left to do once a pin has moved."""

import shlex
from collections.abc import Iterator

from sparkserve.checkpoint import files
from sparkserve.core.checkpoint import Snapshot
from sparkserve.core.finding import Finding
from sparkserve.store import ledger


def list_next_steps(name: str, old: Snapshot, new: Snapshot) -> Iterator[Finding]:
    if files.list_missing(new):
        fix = f"The next start downloads it. To do that now, run: {shlex.join(['sparkserve', 'pull', name])}"
        yield Finding("note", "not-downloaded", f"{new.label} is not downloaded yet.", fix)
    if stale := [*map(str, ledger.list_emitted_with(old.commit or ""))]:
        message = f"{old.label} is still what {', '.join(stale)} would serve."
        yield Finding("warning", "stale-output", message, "Pull the new revision, then run the same emit again.")
    else:
        message = f"Any unit or config that emit wrote for {old.label} still serves that revision."
        yield Finding("note", "stale-output", message, "Pull the new revision, then run the same emit again.")
